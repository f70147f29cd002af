"""Which ranker a submission gets, and whose access rights it is read with."""

from domain.deployment.source import Access
from domain.errors import NotFound
from domain.evaluation.reward_training import TRAINED_PREFIX
from domain.submission.plan import Part
from domain.submission.submission import Submission
from services.context import Context


def default_ranker(context: Context) -> str | None:
    """The default ranker's name, or None for the built-in one."""
    promoted = context.ledger.rankers.promoted()
    return promoted.name if promoted else context.settings.default_reward_repo


def trained_ranker(context: Context, repo: str) -> Part | None:
    """None if `repo` names a model that was not trained here."""
    if not repo.startswith(TRAINED_PREFIX):
        return None
    for training in context.ledger.rankers.all():
        if training.name == repo and training.part:
            return training.part
    raise NotFound(f"{repo} has not been trained.", "`paddock rankers` lists the trained rankers.")


def setting_name(submission: Submission) -> str | None:
    """The setting that chooses the submission's ranker, or None if its spec does."""
    return None if getattr(submission.spec, "reward_repo", None) else "default_reward_repo"


def access_for(context: Context, submission: Submission) -> Access:
    """The platform's default ranker is read with the admin's Hub access."""
    if setting_name(submission):
        return Access(admin=True)
    return context.ledger.submissions.access(submission)
