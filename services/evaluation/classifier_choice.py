"""The classifier that scores are measured with, and bringing old scores up to date."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from blocks import own_models
from blocks.downloads import Report
from blocks.hub import Hub
from blocks.hub_errors import blame_setting
from domain.deployment.own_models import OwnModel
from domain.deployment.source import Access
from domain.errors import Cancelled, PaddockError, Unavailable, explain
from domain.submission.friendliness import method
from domain.submission.lifecycle import Status
from domain.submission.submission import ADMIN
from domain.values import Value
from gpu.scoring.classifier_config import CLASSIFIERS, ClassifierConfig
from services.context import Context
from services.submissions import actions

if TYPE_CHECKING:
    from gpu.scoring.classifier import Classifier

T = TypeVar("T")

log = logging.getLogger(__name__)


class Chosen(NamedTuple):
    """A classifier, pinned. Only `load` needs torch."""

    version: str
    load: Callable[[Report], "Classifier"]
    note: str = ""  # why it is not the first choice


class Rescoring(Value):
    method: str
    started: tuple[str, ...]
    left: tuple[str, ...]  # They need new replies, and are not deployed.


def classifier_of(context: Context, report: Report) -> Chosen:
    """A built-in one that is in use stays, so that scores remain comparable."""
    settings = context.settings
    if settings.classifier_repo is None:
        return built_in(context.hub, report, _design_in_use(context))
    with blame_setting("classifier_repo"):
        return named(context.hub, settings.classifier_repo, settings.classifier_labels)


def best_version(context: Context, in_use: ClassifierConfig | None = None) -> str:
    """That of the classifier that scores should be by. It downloads nothing."""
    if context.settings.classifier_repo:
        return classifier_of(context, lambda _: None).version

    def check(model: OwnModel) -> None:
        if not own_models.cached(model, verify=False):
            own_models.check_served(model, context.hub.endpoint)

    return _first_available(CLASSIFIERS, in_use, check)[0].version


def named(hub: Hub, repo: str, labels: Sequence[str]) -> Chosen:
    source = hub.resolve(repo, None, Access(admin=True))
    content = source.key.partition("-")[2][:12]  # A commit to its README changes nothing.

    def load(report: Report) -> "Classifier":
        from gpu.scoring.classifier import FromHub

        return FromHub(hub.download_model(repo, report, source.revision), labels)

    return Chosen(f"{repo}@{content}:{'+'.join(sorted(labels))}", load)


def built_in(hub: Hub, report: Report, in_use: ClassifierConfig | None = None) -> Chosen:
    designs = sorted(CLASSIFIERS, key=lambda design: design is not in_use)
    fetch = partial(own_models.fetch, endpoint=hub.endpoint, report=report)
    design, folders, failure = _first_available(designs, in_use, fetch)

    def load(_: Report) -> "Classifier":
        from gpu.scoring.classifier import BuiltIn

        return BuiltIn(design, folders)

    note = f"{failure.cause} Using {design.version} instead." if failure else ""
    return Chosen(design.version, load, note)


def prefetch_classifier(context: Context) -> None:
    """For a start, so that the download overlaps the first submission's build."""
    design = _design_in_use(context) or CLASSIFIERS[0]
    at_hand = all(own_models.cached(each.model, verify=False) for each in design.encoders)
    if context.settings.classifier_repo or at_hand:
        return
    try:
        log.warning("Fetched the classifier %s.", classifier_of(context, lambda _: None).version)
    except Exception as error:  # `score` tries again, and tells the submitter.
        log.warning("%s", explain(error))


def _first_available(
    designs: Sequence[ClassifierConfig],
    in_use: ClassifierConfig | None,
    get: Callable[[OwnModel], T],
) -> tuple[ClassifierConfig, list[T], PaddockError | None]:
    """With its encoders, and why it is not the first. An outage never displaces `in_use`."""
    failures: list[PaddockError] = []
    for design in designs:
        try:
            return design, [get(each.model) for each in design.encoders], next(iter(failures), None)
        except Cancelled:
            raise
        except PaddockError as error:
            if design is in_use and isinstance(error, Unavailable):
                raise
            failures.append(error)
    raise next((each for each in failures if isinstance(each, Unavailable)), failures[0])


def _design_in_use(context: Context) -> ClassifierConfig | None:
    version = (context.ledger.scoring.method() or "").partition("/")[2]
    return next((design for design in CLASSIFIERS if design.version == version), None)


def rescore(context: Context) -> Rescoring:
    """With the same probes, the stored replies are read again, and no replica is needed."""
    probes = context.ledger.scoring.probe_set().version
    wanted, started, left = method(probes, best_version(context, _design_in_use(context))), [], []
    context.ledger.scoring.use_method(wanted)
    for each in context.ledger.submissions.visible_to(ADMIN):
        if each.score is None or each.score.method == wanted or each.status is Status.PENDING:
            continue
        if each.status is Status.DEPLOYED or each.score.probe_set == probes:
            actions.start_again(context, each, ["score"], after_running=True)
            started.append(each.id)
        else:
            left.append(each.id)
    return Rescoring(method=wanted, started=tuple(started), left=tuple(left))
