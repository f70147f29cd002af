"""Which ranker a submission gets, and whose access rights it is read with."""

import logging

from blocks import own_models
from domain.chat.replies import LOG_PROBABILITY_RANKER
from domain.deployment.own_models import OWN_MODELS
from domain.deployment.source import Access
from domain.errors import NotFound, PaddockError, explain
from domain.evaluation.default_ranker import ENCODER, NAME, as_part, is_default_ranker
from domain.evaluation.reward_training import TRAINED_PREFIX
from domain.submission.plan import Part
from domain.submission.submission import Submission
from services.context import Context
from services.runs.run import ActiveRun

log = logging.getLogger(__name__)


def default_ranker(context: Context) -> str:
    """The name of the ranker that new submissions get."""
    return _chosen_default(context) or NAME


def default_for(run: ActiveRun) -> str:
    """Like `default_ranker`, but a machine without the Hub can still deploy a folder."""
    if chosen := _chosen_default(run.context):
        return chosen
    if run.context.store.manifest(as_part().artifact):
        return NAME
    try:
        _check_encoder(run.context)
    except PaddockError as error:
        run.log(
            f"{error.cause} This submission ranks by log-probability instead, which picks worse "
            "replies. To change that, resubmit it after the operator has run "
            "`paddock fetch-models`.",
            "WARNING",
        )
        return LOG_PROBABILITY_RANKER
    return NAME


def packaged_ranker(repo: str) -> Part | None:
    """None if `repo` does not name the ranker that ships with Paddock."""
    if not is_default_ranker(repo):
        return None
    if repo != NAME:
        raise NotFound(f"This version of Paddock has no ranker {repo}.", f"Use {NAME}.")
    return as_part()


def prefetch_encoder(context: Context) -> None:
    """Download the default ranker's encoder at start-up, before the first submission needs it."""
    try:
        if default_ranker(context) == NAME:
            context.hub.download_model(ENCODER, lambda _: None)
    except Exception as error:  # `deploy` tries again, and tells the submitter.
        log.warning("%s", explain(error))


def trained_ranker(context: Context, repo: str) -> Part | None:
    """None if `repo` names a model that was not trained here."""
    if not repo.startswith(TRAINED_PREFIX):
        return None
    for training in context.ledger.rankers.all():
        if training.name == repo and training.part:
            return training.part
    raise NotFound(f"{repo} has not been trained.", "`paddock rankers` lists the trained rankers.")


def _chosen_default(context: Context) -> str | None:
    promoted = context.ledger.rankers.promoted()
    return promoted.name if promoted else context.settings.default_reward_repo


def _check_encoder(context: Context) -> None:
    encoder = OWN_MODELS[ENCODER]
    if not own_models.cached(encoder, verify=False):
        own_models.check_available(encoder, context.hub.endpoint)


def setting_name(submission: Submission) -> str | None:
    """The setting that chooses the submission's ranker, or None if its spec does."""
    return None if getattr(submission.spec, "reward_repo", None) else "default_reward_repo"


def access_for(context: Context, submission: Submission) -> Access:
    """The platform's default ranker is read with the admin's Hub access."""
    if setting_name(submission):
        return Access(admin=True)
    return context.ledger.submissions.access(submission)
