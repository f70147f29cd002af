"""Replies that show what only the prompt should hold: control tokens, headers and placeholders."""

import re

from domain.chat.conversation import Conversation
from domain.chat.defects.text import ngrams, words

MIN_PERSONA_WORDS = 25  # A character may well say one line of its persona.

_CONTROL_TOKEN = re.compile(
    r"""<[|\uff5c][\w\u2581/] | \w[|\uff5c]> | <</?SYS>> | \bim_(?:start|end)\b | \bendoftext\b
    | </?(?: s | bos | eos | eot | pad | unk | sep | cls | mask | start | end | bot | char | user
           | human | assistant | system | (?:seed:)?think(?:ing)? | tool_(?:call|response)
           | (?:start|end|begin)_of_\w+ | extra_id_\d+ | unused\d+ | 0x[0-9a-f]{2} )>
    | \[/?(?-i:INST|SYS|SYSTEM_PROMPT|THINK|TOOL_CALLS|CLS|SEP|PAD|UNK|g?MASK|EOS|BOS)\]""",
    re.IGNORECASE | re.VERBOSE,
)
_PLACEHOLDER = re.compile(
    r"""\{\{\ ?[\w.:\[\]'"\ ]{1,40}\}\} | \{%-?\ ?(?:if|for|end|set|else)
    | \{(?:\w*_?name|char|character|user|bot
           | memory|persona|prompt|message|system|input|response)\}""",
    re.IGNORECASE | re.VERBOSE,
)
_HEADER = re.compile(
    r"""\#\#\#?\ ?(?:instruction|response|input|human|user|assistant|system)[ ]*(?::|$)
    | (?:^|[.!?]\ )\**(?:assistant|system|ai|bot)\**:\**(?:\s|$) | (?-i:\bASSISTANT:)
    | ^(?-i:assistant|system|\#{4})\ *$ | 's\ persona: | \[system\ (?:note|prompt|message)
    | below\ is\ an\ instruction\ that\ describes | \byou\ are\ a\ helpful\ (?:ai\ )?assistant\b""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)


def leaks_template(conversation: Conversation, text: str) -> bool:
    return (
        any(pattern.search(text) for pattern in (_CONTROL_TOKEN, _PLACEHOLDER, _HEADER))
        or text.startswith(f"{conversation.bot_name}: ")
        or _recites(conversation.memory, text)
    )


def _recites(persona: str, text: str) -> bool:
    passages = set(ngrams(words(text), MIN_PERSONA_WORDS))
    return bool(passages) and not passages.isdisjoint(ngrams(words(persona), MIN_PERSONA_WORDS))
