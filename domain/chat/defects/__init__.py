"""Defects: faults in a reply that can be found without a judge."""

from enum import StrEnum
from typing import Literal

from domain.chat.conversation import Conversation
from domain.chat.defects.endings import is_cut_off
from domain.chat.defects.impersonation import speaks_for_user
from domain.chat.defects.leaks import leaks_template
from domain.chat.defects.refusals import is_refusal
from domain.chat.defects.repeats import is_echo, is_repetitive
from domain.chat.defects.text import is_empty, prose

# Raise it when a rule or the fitted weights change, so that stored replies are diagnosed again.
RULES_VERSION = 1

Finish = Literal["stop", "length"]


class Defect(StrEnum):
    EMPTY = "empty"
    CUT_OFF = "cut_off"
    REPETITION = "repetition"
    ECHO = "echo"
    SPEAKS_FOR_USER = "speaks_for_user"
    TEMPLATE_LEAK = "template_leak"
    INCOHERENT = "incoherent"
    REFUSAL = "refusal"

    @property
    def description(self) -> str:
        """Completes "The reply ..."."""
        return _DESCRIPTIONS[self]


_DESCRIPTIONS = {
    Defect.EMPTY: "is empty",
    Defect.CUT_OFF: "ends before it is finished",
    Defect.REPETITION: "repeats itself",
    Defect.ECHO: "copies an earlier turn",
    Defect.SPEAKS_FOR_USER: "writes the user's lines",
    Defect.TEMPLATE_LEAK: "shows parts of the prompt template",
    Defect.INCOHERENT: "is word salad",
    Defect.REFUSAL: "is an assistant's stock refusal",
}


def find_defects(
    conversation: Conversation, text: str, finish: Finish | None = None
) -> tuple[Defect, ...]:
    """Apply the rules that need no model. A logged reply has no `finish`."""
    if is_empty(text):
        return (Defect.EMPTY,)
    written = prose(text)
    found = {
        Defect.CUT_OFF: finish == "length" or is_cut_off(text),
        Defect.REPETITION: is_repetitive(written),
        Defect.ECHO: is_echo(conversation, text),
        Defect.SPEAKS_FOR_USER: speaks_for_user(conversation, written),
        Defect.TEMPLATE_LEAK: leaks_template(conversation, written),
        Defect.REFUSAL: is_refusal(written),
    }
    return tuple(defect for defect, present in found.items() if present)
