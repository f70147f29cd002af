"""Finds the defects of replies: by rules, and with a small language model."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Self

from blocks import own_models
from blocks.downloads import Report
from blocks.settings import Settings
from domain.chat.conversation import Conversation
from domain.chat.defects import RULES_VERSION, Defect, Finish, find_defects
from domain.chat.defects.fluency import is_incoherent, stops_halfway
from domain.chat.defects.text import prose
from domain.deployment.own_models import OWN_MODELS
from domain.errors import Cancelled, PaddockError

if TYPE_CHECKING:
    from gpu.scoring.fluency import FluencyModel

LANGUAGE_MODEL = OWN_MODELS["HuggingFaceTB/SmolLM2-135M-Instruct"]


class Diagnoser:
    """Needs no platform. The model is fetched and loaded at its first use."""

    def __init__(
        self, settings: Settings, report: Report, why_no_model: str = "", on_cpu: bool = True
    ) -> None:
        """A flow holds no slot for it, so by default it leaves the GPU to the replicas."""
        self._on_cpu = on_cpu
        self._endpoint = settings.hub_endpoint
        self._report = report
        self.version = f"rules-{RULES_VERSION}"
        self.unchecked: dict[Defect, str] = {}  # with the reason
        if not settings.check_coherence:
            why_no_model = "The setting check_coherence is off."
        if why_no_model:
            self.unchecked[Defect.INCOHERENT] = why_no_model
        else:
            self.version += f"+{LANGUAGE_MODEL.repo}@{LANGUAGE_MODEL.revision[:12]}"

    @classmethod
    def best_available(cls, settings: Settings, report: Report) -> Self:
        """Fetch the model now, and do without it if that fails."""
        try:
            if settings.check_coherence:
                own_models.fetch(LANGUAGE_MODEL, settings.hub_endpoint, report)
        except Cancelled:
            raise
        except PaddockError:  # The reason is public, and the error may name a private mirror.
            reason = f"{LANGUAGE_MODEL.repo} could not be fetched; see `paddock doctor`."
            return cls(settings, report, reason)
        return cls(settings, report)

    def defects(
        self, replies: Sequence[tuple[Conversation, str, Finish | None]], report: Report
    ) -> list[tuple[Defect, ...]]:
        """The defects of each reply, which comes with its conversation and finish reason."""
        found = [set(find_defects(*reply)) for reply in replies]
        # A loop reads like word salad, but `repetition` is the better name for it.
        unread = {Defect.EMPTY, Defect.REPETITION}
        to_read = [index for index, defects in enumerate(found) if not defects & unread]
        if to_read and not self.unchecked:
            texts = [prose(replies[index][1]) for index in to_read]
            measured = self._model.measure(texts, report)
            for index, text, fluency in zip(to_read, texts, measured, strict=True):
                conversation, _, finish = replies[index]
                if is_incoherent(text, fluency):
                    found[index].add(Defect.INCOHERENT)
                elif finish is None and stops_halfway(conversation, text, fluency):
                    found[index].add(Defect.CUT_OFF)
        return [tuple(defect for defect in Defect if defect in each) for each in found]

    @cached_property
    def _model(self) -> "FluencyModel":
        folder = own_models.fetch(LANGUAGE_MODEL, self._endpoint, self._report)
        from gpu.scoring.fluency import FluencyModel

        return FluencyModel(folder, self._on_cpu)
