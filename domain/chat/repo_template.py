"""Renders conversations with a repo's own chat template. Its output is never edited."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Literal, Protocol

from domain.chat.adaptations import Adaptation, ChatMessage, Messages, adapted, fewest_first
from domain.chat.conversation import Conversation, Role
from domain.chat.draft import Draft, Line
from domain.errors import InvalidInput

# How a prompt ends: ready for a reply, inside the last message, or after it.
Ending = Literal["reply", "continue", "closed"]

ROLES: dict[str, Role] = {"s": "system", "u": "user", "a": "assistant"}
_REMEDY = "Fix the template, or choose another formatter."


class TemplateRefusal(InvalidInput):
    """The template raised an error. Other messages may work."""


class Jinja(Protocol):
    def __call__(self, messages: list[dict[str, object]], **variables: object) -> str:
        """Run the template, as transformers' `apply_chat_template` does."""


class RepoTemplate:
    def __init__(self, jinja: Jinja, thinking: bool) -> None:
        self._jinja = jinja
        self.thinking = thinking
        self._adaptations = lru_cache(256)(self._find_adaptations)

    def adaptations(self, messages: Messages, ending: Ending) -> tuple[Adaptation, ...]:
        return self._adaptations(_shape(messages), ending)

    def render(self, messages: Messages, ending: Ending) -> str:
        adaptations = self.adaptations(messages, ending)
        try:
            return self._run(adapted(messages, adaptations), ending)
        except TemplateRefusal as refusal:
            if "final message does not appear" not in refusal.cause:  # transformers' words
                raise
            raise InvalidInput(
                "The chat template changes the last message, so it cannot be continued.",
                "If it starts with a thought, remove that.",
            ) from None

    def render_with_thought(self, question: str, thought: str, answer: str) -> str:
        """One exchange, with the thought if the template has a place for it."""
        exchange = [ChatMessage("user", question), ChatMessage("assistant", answer)]
        asked, answered = adapted(exchange, self.adaptations(exchange, "closed"))
        messages = [asked.as_json(), answered.as_json() | {"reasoning_content": thought}]
        return self._jinja(messages, **self._variables("closed"))

    def _find_adaptations(self, shape: str, ending: Ending) -> tuple[Adaptation, ...]:
        """The fewest changes with which every message of this shape appears, in its place."""
        sample = [
            ChatMessage(ROLES[letter.lower()], f"PADDOCK{number}TURN" if letter.islower() else "")
            for number, letter in enumerate(shape)
        ]
        tried: list[Messages] = []
        causes = []
        for adaptations in fewest_first():
            messages = adapted(sample, adaptations)
            if messages in tried:
                continue
            tried.append(messages)
            try:
                self._check(sample, messages, ending)
            except TemplateRefusal as refusal:
                causes.append(refusal.cause)
            else:
                return adaptations
        raise InvalidInput(causes[0], _REMEDY)

    def _check(self, sample: Messages, messages: Messages, ending: Ending) -> None:
        prompt = self._run(messages, ending)
        places = [prompt.rfind(message.content) for message in sample if message.content]
        if -1 in places:
            raise TemplateRefusal("The chat template leaves messages out.")
        # Mistral's templates put the persona before the last message, and mean to.
        has_persona = bool(sample) and sample[0].role == "system" and bool(sample[0].content)
        history = places[1:] if has_persona else places
        if history != sorted(history):
            raise TemplateRefusal("The chat template reorders messages.")
        after_character = bool(messages) and messages[-1].role == "assistant"
        if ending == "reply" and after_character and prompt == self._run(messages, "closed"):
            raise TemplateRefusal("The chat template cannot start a reply after another.")

    def _run(self, messages: Messages, ending: Ending) -> str:
        return self._jinja([message.as_json() for message in messages], **self._variables(ending))

    def _variables(self, ending: Ending) -> dict[str, bool]:
        variables = {
            "add_generation_prompt": ending == "reply",
            "continue_final_message": ending == "continue",
            "enable_thinking": self.thinking,
        }
        if self.thinking:
            variables["thinking"] = True  # DeepSeek's and Granite's name for the switch
        return variables


def _shape(messages: Messages) -> str:
    """A letter for each message's role, in capitals if it is empty, with repeats shortened."""
    letters = (each.role[0] if each.content.strip() else each.role[0].upper() for each in messages)
    return re.sub(r"(.{1,3}?)\1{2,}", r"\1\1", "".join(letters))


class ChatMessages:
    """The persona and the scene are one system message, and the history follows."""

    def __init__(self, conversation: Conversation) -> None:
        self._bot_name = conversation.bot_name
        whole = Draft.of(conversation)
        self._has_system = bool(whole.persona or whole.scene)
        # A template has no place for a name, so where a role is shared, the text carries it.
        speakers = {(line.role, line.speaker) for line in whole.lines}
        speakers.add(("assistant", conversation.bot_name))
        roles = [role for role, _ in speakers]
        self._shared_roles = {role for role in roles if roles.count(role) > 1}

    @property
    def reply_prefix(self) -> str:
        return f"{self._bot_name}:" if "assistant" in self._shared_roles else ""

    def of(self, draft: Draft) -> Messages:
        messages = [self._message(line) for line in draft.lines]
        if self._has_system:  # Even if empty, it keeps the template's default persona out.
            text = "\n".join(filter(None, (draft.persona, draft.scene)))
            messages.insert(0, ChatMessage("system", text))
        return messages

    def _message(self, line: Line) -> ChatMessage:
        text = line.with_name if line.role in self._shared_roles else line.text
        return ChatMessage(line.role, text)


class TemplatePrompt:
    cuts_messages = False

    def __init__(
        self,
        template: RepoTemplate,
        conversation: Conversation,
        ending: Ending,
        escape: Callable[[Role, str], str],
        protect: Callable[[str], str],
    ) -> None:
        self._template = template
        self._ending: Ending = ending
        self._escape = escape
        self._protect = protect
        self._messages = ChatMessages(conversation)

    @property
    def reply_prefix(self) -> str:
        return self._messages.reply_prefix

    def render(self, draft: Draft) -> str:
        messages = [
            ChatMessage(each.role, self._escape(each.role, each.content))
            for each in self._messages.of(draft)
        ]
        ending = self._ending if draft.lines else "reply"
        return self._protect(self._template.render(messages, ending))

    def persona(self, text: str) -> str:
        return text
