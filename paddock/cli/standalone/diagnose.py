"""`paddock diagnose`, which needs no platform."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from blocks.settings import Settings
from domain.chat.defects import Defect
from domain.deployment.own_models import OWN_MODELS
from domain.evaluation.default_ranker import ENCODER
from domain.formats.logged_replies import LoggedReply, read_logged_replies
from domain.ids import content_key
from domain.submission.defect_rates import DefectRates, Diagnosis
from domain.values import Value
from paddock.cli import display
from paddock.cli.defects import print_defects
from paddock.cli.options import JsonFlag, print_warnings, read_input


class DiagnosedReply(Value):
    defects: tuple[Defect, ...]
    reward: float  # from the default ranker


def diagnose(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="Conversations with replies. Use - for stdin.")
    ],
    as_json: JsonFlag = False,
) -> None:
    """Find defects, such as loops and word salad, in the last reply of each logged conversation."""
    replies, warnings = read_logged_replies(read_input(file), str(file))
    print_warnings(warnings)
    settings = Settings.load()
    with display.err.status("Loading the models") as status:
        from services.evaluation.diagnosis import Diagnoser

        def report(detail: str) -> None:
            status.update(display.plain(detail))

        diagnoser = Diagnoser(settings, report, on_cpu=False)
        found = diagnoser.defects([(*each, None) for each in replies], report)
        rewards = _rewards(replies, settings, report) if as_json else []

    if as_json:
        print_warnings(
            f"{name} was not checked. {why}" for name, why in diagnoser.unchecked.items()
        )
        pairs = zip(found, rewards, strict=True)
        display.print_json([DiagnosedReply(defects=each, reward=reward) for each, reward in pairs])
        return
    diagnoses = [
        Diagnosis(_conversation_id(logged), *logged, defects)
        for logged, defects in zip(replies, found, strict=True)
    ]
    print_defects(DefectRates.of(diagnoses, diagnoser.version, diagnoser.unchecked))


def _rewards(
    replies: Sequence[LoggedReply], settings: Settings, report: Callable[[str], None]
) -> list[float]:
    from blocks import own_models
    from gpu.scoring.default_ranker import DefaultRanker

    ranker = DefaultRanker(own_models.fetch(OWN_MODELS[ENCODER], settings.hub_endpoint, report))
    rewards: list[float] = []
    for conversation, text in replies:
        report(f"{len(rewards)} of {len(replies)} rewards")
        rewards += ranker.rewards_for(conversation, [text])
    return rewards


def _conversation_id(logged: LoggedReply) -> str:
    """Replies to the same history are correlated. Those with no history are unrelated."""
    chat = logged.conversation
    return content_key("chat", chat.model_dump() if chat.chat_history else logged.reply)
