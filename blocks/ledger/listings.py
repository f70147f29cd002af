"""Keeps the few columns that the leaderboard filters and sorts by in step with a submission."""

from sqlalchemy import Connection

from blocks.ledger.sql.schema.submissions import listings
from domain.submission.plan import Plan
from domain.submission.search import folded
from domain.submission.submission import Submission


def update_listing(db: Connection, submission: Submission) -> None:
    plan = submission.plan
    profile = submission.profile
    score = submission.score
    names = (
        submission.id,
        submission.spec.model_name,
        getattr(submission.spec, "model_repo", None),
        getattr(submission.spec, "model", None),
        submission.developer.uid,
    )
    db.execute(listings.delete().filter_by(id=submission.id))
    db.execute(
        listings.insert().values(
            **submission.model_dump(include={"id", "timestamp", "status"}),
            developer_uid=submission.developer.uid,
            words=folded(" ".join(filter(None, names))),
            parameters=plan.model.facts.num_parameters if isinstance(plan, Plan) else None,
            throughput=profile and profile.peak_throughput,
            friendly=score and score.overall and score.overall.score,
            method=score and score.method,
        )
    )
