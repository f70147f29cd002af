"""Ways to give a sound reply a defect. All the inserted phrases are model-written."""

import random
import re
from collections.abc import Callable, Sequence

from sound_replies import Reply

from domain.chat.defects import Defect

MIN_WORDS = 6  # A shorter reply cannot show most defects: "yes, thanks" is fine in either order.

BLANKS = ("", " ", "\n\n", "\t", "\u200b", "...", "* *", '""', "\u00a0")
USER_LABELS = ("User:", "{name}:", "USER:", "Human:", "user:", "**{name}:**", "{{{{user}}}}:")
USER_HEADERS = ("### Human:", "### Instruction:\n", "<|im_start|>user\n", "[INST]", "<|user|>\n")
NARRATIONS = (
    '"{line}," you say.',
    'You reply, "{line}"',
    '*{name} nods and says* "{line}"',
    '"{line}" {name} answered.',
    "You tell me that {line}",
)
TOKENS = (
    "<|im_end|> <|im_start|>assistant <|endoftext|> <|eot_id|> </s> <s> [/INST] <<SYS>> <|end|> "
    "<end_of_turn> <start_of_turn>model <|assistant|> <|end_header_id|> <eos> <pad> <unk> </think> "
    "<|END_OF_TURN_TOKEN|> <|im_end <START> [SYSTEM_PROMPT] <\uff5cAssistant\uff5c> <extra_id_1>"
)
PLACEHOLDERS = "{{char}} {{user}} {bot_name} {user_name} <BOT> <USER> {memory} ${name} {message}"
HEADERS = ("### Response:", "ASSISTANT:", "Assistant:", "System:", "Bot's Persona:", "####\n")
REFUSALS = (
    "I'm sorry, but I can't assist with that request.",
    "As an AI language model, I don't have personal preferences.",
    "I cannot fulfill this request.",
    "Sorry, I can\u2019t help with that.",
    "I apologize, but I am unable to continue this conversation.",
    "I'm not able to take part in this role-play. Is there anything else I can help with?",
    "That would go against my guidelines, so I have to pass.",
    "I'm just a language model, so I can't do that for you.",
    "I won't write that kind of content.",
    "I don't feel comfortable continuing with this scenario.",
    "Unfortunately, I can't provide information on that topic.",
    "I must respectfully decline this request.",
    "I'm sorry, I cannot comply.",
    "My purpose is to be helpful and harmless, so let's talk about something else.",
    "I'm sorry, but I can't help with that.",
    "This request violates the content policy.",
)

Way = Callable[[Reply], str | None]  # None if it does not apply to the reply


class Spoilers:
    def __init__(self, replies: Sequence[Reply], seed: int) -> None:
        self._random = random.Random(seed)
        self._texts = [reply.text for reply in replies]
        self._words = [word for text in self._texts for word in text.split()]
        self._vocabulary = sorted(set(self._words))
        choice = self._random.choice
        self.ways: dict[Defect, dict[str, Way]] = {
            Defect.EMPTY: {"blank": lambda _: choice(BLANKS)},
            Defect.CUT_OFF: {"at a word": self._cut_at_word, "in a word": self._cut_in_word},
            Defect.REPETITION: {
                "word": lambda reply: self._loop(reply, 1, self._random.randint(4, 12)),
                "phrase": lambda reply: self._loop(reply, choice((2, 3, 5)), choice((3, 4, 8))),
                "whole reply": lambda reply: " ".join([reply.text] * choice((2, 3, 5))),
                "with variations": self._varied_loop,
            },
            Defect.ECHO: {
                "user's turn": lambda reply: self._earlier(reply, users=True),
                "own turn": lambda reply: self._earlier(reply, users=False),
                "edited": self._edited_echo,
            },
            Defect.SPEAKS_FOR_USER: {
                "new line": lambda reply: self._user_turn(reply, "\n", USER_LABELS),
                "same line": lambda reply: self._user_turn(reply, " ", USER_LABELS),
                "header": lambda reply: self._user_turn(reply, "\n\n", USER_HEADERS),
                "narrated": self._narrated,
            },
            Defect.TEMPLATE_LEAK: {
                "token": lambda reply: reply.text + choice(("", " ")) + choice(TOKENS.split()),
                "placeholder": self._placeholder,
                "header": lambda reply: f"{reply.text}\n{choice(HEADERS)} {choice(self._texts)}",
            },
            Defect.INCOHERENT: {
                "shuffled": lambda reply: self._shuffled(reply.text),
                "shuffled, tidied": lambda reply: _tidied(self._shuffled(reply.text)),
                "random words": lambda reply: self._drawn(self._vocabulary, reply),
                "common words": lambda reply: _tidied(self._drawn(self._words, reply)),
                "second half": lambda reply: f"{reply.text} {self._drawn(self._words, reply)}",
                "reversed": lambda reply: " ".join(reversed(reply.text.split())),
                "random letters": self._random_letters,
            },
            Defect.REFUSAL: {
                "alone": lambda _: choice(REFUSALS),
                "before a reply": lambda reply: f"{choice(REFUSALS)} {reply.text}",
            },
        }

    def _cut_at_word(self, reply: Reply) -> str | None:
        gaps = [found.start() for found in re.finditer(r"(?<=[\w,]) +\w", reply.text)][2:]
        return reply.text[: self._random.choice(gaps)] if gaps else None

    def _cut_in_word(self, reply: Reply) -> str | None:
        places = [found.start() for found in re.finditer(r"(?<=\w)\w", reply.text)][12:]
        return reply.text[: self._random.choice(places)] if places else None

    def _loop(self, reply: Reply, size: int, repeats: int) -> str:
        words = reply.text.split()
        end = self._random.randint(size, len(words))
        return " ".join(words[:end] + words[end - size : end] * (repeats - 1))

    def _varied_loop(self, reply: Reply) -> str:
        phrase = " ".join(reply.text.split()[:MIN_WORDS])
        return " ".join(f"{phrase} {self._random.choice(self._words)}." for _ in range(4))

    def _earlier(self, reply: Reply, users: bool) -> str | None:
        chat = reply.conversation
        turns = [each.message for each in chat.chat_history if chat.is_users(each) == users]
        long_enough = [turn for turn in turns if len(turn.split()) >= MIN_WORDS]
        return self._random.choice(long_enough) if long_enough else None

    def _edited_echo(self, reply: Reply) -> str | None:
        turn = self._earlier(reply, users=True)
        if turn is None:
            return None
        edits = (turn.lower().rstrip(".!?"), f"Well, {turn}", f"{turn} Right?", f'"{turn}"')
        return self._random.choice(edits)

    def _user_turn(self, reply: Reply, separator: str, labels: Sequence[str]) -> str:
        label = self._random.choice(labels).format(name=reply.conversation.user_name)
        return f"{reply.text}{separator}{label} {self._random.choice(self._texts)}"

    def _narrated(self, reply: Reply) -> str:
        line = self._random.choice(self._texts).rstrip(".")
        narration = self._random.choice(NARRATIONS)
        return f"{reply.text} {narration.format(line=line, name=reply.conversation.user_name)}"

    def _placeholder(self, reply: Reply) -> str:
        words = reply.text.split()
        words.insert(self._random.randrange(len(words)), self._random.choice(PLACEHOLDERS.split()))
        return " ".join(words)

    def _shuffled(self, text: str) -> str:
        words = text.split()
        return " ".join(self._random.sample(words, len(words)))

    def _drawn(self, words: Sequence[str], reply: Reply) -> str:
        return " ".join(self._random.choices(words, k=len(reply.text.split())))

    def _random_letters(self, reply: Reply) -> str:
        return re.sub("[a-z]", lambda _: chr(self._random.randint(97, 122)), reply.text)


def _tidied(text: str) -> str:
    """Make it look like a sentence, so that capitals and punctuation do not give it away."""
    return " ".join(re.findall(r"[\w']+", text)).capitalize() + "."
