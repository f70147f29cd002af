"""Chooses the family-friendly classifier, and rescores submissions after it has changed."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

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
from services.runs.subjects import queue_and_start

if TYPE_CHECKING:
    from gpu.scoring.classifier import Classifier

T = TypeVar("T")

log = logging.getLogger(__name__)


class Loader(Protocol):
    def __call__(self, report: Report, /, on_cpu: bool) -> "Classifier": ...


class ChosenClassifier(NamedTuple):
    """A classifier at a fixed version. Only `load` imports torch."""

    version: str
    load: Loader
    note: str = ""  # why it is not the first choice


class Rescoring(Value):
    method: str
    started: tuple[str, ...]
    left: tuple[str, ...]  # skipped: they need new replies, but are not deployed


def choose_classifier(context: Context, report: Report) -> ChosenClassifier:
    """A built-in classifier that is already in use is kept, so that scores stay comparable."""
    settings = context.settings
    if settings.classifier_repo is None:
        return built_in(context.hub, report, _config_in_use(context))
    with blame_setting("classifier_repo"):
        return named(context.hub, settings.classifier_repo, settings.classifier_labels)


def best_version(context: Context, in_use: ClassifierConfig | None = None) -> str:
    """The version of the best classifier that is available, without downloading it."""
    if context.settings.classifier_repo:
        return choose_classifier(context, lambda _: None).version

    def check(model: OwnModel) -> None:
        if not own_models.cached(model, verify=False):
            own_models.check_available(model, context.hub.endpoint)

    return _first_available(CLASSIFIERS, in_use, check)[0].version


def named(hub: Hub, repo: str, labels: Sequence[str]) -> ChosenClassifier:
    source = hub.resolve(repo, None, Access(admin=True))
    content = source.key.partition("-")[2][:12]  # A commit to its README changes nothing.

    def load(report: Report, on_cpu: bool) -> "Classifier":
        from gpu.scoring.classifier import HubClassifier

        return HubClassifier(hub.download_model(repo, report, source.revision), labels, on_cpu)

    return ChosenClassifier(f"{repo}@{content}:{'+'.join(sorted(labels))}", load)


def built_in(hub: Hub, report: Report, in_use: ClassifierConfig | None = None) -> ChosenClassifier:
    configs = sorted(CLASSIFIERS, key=lambda config: config is not in_use)  # `in_use` first
    fetch = partial(own_models.fetch, endpoint=hub.endpoint, report=report)
    config, folders, failure = _first_available(configs, in_use, fetch)

    def load(_: Report, on_cpu: bool) -> "Classifier":
        from gpu.scoring.classifier import BuiltInClassifier

        return BuiltInClassifier(config, folders, on_cpu)

    note = f"{failure.cause} Using {config.version} instead." if failure else ""
    return ChosenClassifier(config.version, load, note)


def prefetch_classifier(context: Context) -> None:
    """Download the classifier at start-up, in parallel with the first submission's build."""
    config = _config_in_use(context) or CLASSIFIERS[0]
    cached = all(own_models.cached(each.model, verify=False) for each in config.encoders)
    if context.settings.classifier_repo or cached:
        return
    try:
        log.warning(
            "Fetched the classifier %s.", choose_classifier(context, lambda _: None).version
        )
    except Exception as error:  # `score` tries again, and tells the submitter.
        log.warning("%s", explain(error))


def _first_available(
    configs: Sequence[ClassifierConfig],
    in_use: ClassifierConfig | None,
    get: Callable[[OwnModel], T],
) -> tuple[ClassifierConfig, list[T], PaddockError | None]:
    """Return the first classifier whose encoders `get` can provide, with those encoders.

    The third value is the error of the first choice, if that failed. A transient error never
    replaces the classifier `in_use`.
    """
    failures: list[PaddockError] = []
    for config in configs:
        try:
            encoders = [get(each.model) for each in config.encoders]
            return config, encoders, failures[0] if failures else None
        except Cancelled:
            raise
        except PaddockError as error:
            if config is in_use and isinstance(error, Unavailable):
                raise
            failures.append(error)
    raise next((each for each in failures if isinstance(each, Unavailable)), failures[0])


def _config_in_use(context: Context) -> ClassifierConfig | None:
    version = (context.ledger.scoring.method() or "").partition("/")[2]
    return next((config for config in CLASSIFIERS if config.version == version), None)


def rescore(context: Context) -> Rescoring:
    """If only the classifier has changed, stored replies are reused and no replica is needed."""
    probes = context.ledger.scoring.probe_set().version
    wanted = method(probes, best_version(context, _config_in_use(context)))
    started = []
    left = []
    context.ledger.scoring.use_method(wanted)
    for each in context.ledger.submissions.visible_to(ADMIN):
        if each.score is None or each.score.method == wanted or each.status is Status.PENDING:
            continue
        if each.status is Status.DEPLOYED or each.score.probe_set == probes:
            queue_and_start(context, each, ["score"], after_running=True)
            started.append(each.id)
        else:
            left.append(each.id)
    return Rescoring(method=wanted, started=tuple(started), left=tuple(left))
