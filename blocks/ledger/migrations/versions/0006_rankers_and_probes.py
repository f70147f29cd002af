"""Ledger format 6: trained rankers, operators' probes, and the method behind each score."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    document = sa.JSON(none_as_null=True)
    op.create_table(
        "trainings",
        sa.Column("version", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("timestamp", sa.DateTime(timezone=True), nullable=False),
        *(
            sa.Column(name, sa.Text(), nullable=False)
            for name in ("actor", "base", "outcome", "detail")
        ),
        sa.Column("promoted", sa.Boolean(), nullable=False),
        sa.Column("checkpoint", sa.Text()),
        *(sa.Column(name, document) for name in ("failure", "report", "part")),
    )
    op.create_table(
        "training_pairs",
        sa.Column("version", sa.Integer(), sa.ForeignKey("trainings.version"), primary_key=True),
        sa.Column("pairs", document, nullable=False),
    )
    scoring = op.create_table(
        "scoring",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("value", document, nullable=False),
    )
    op.add_column("listings", sa.Column("method", sa.Text()))

    db, method = op.get_bind(), None
    listings = sa.table("listings", sa.column("id"), sa.column("method"))
    submissions = sa.table("submissions", sa.column("id"), sa.column("score", document))
    for name, score in db.execute(sa.select(submissions)).all():
        if score:
            method = f"{score['probe_set']}/{score['classifier']}"
            db.execute(listings.update().where(listings.c.id == name).values(method=method))
    if method:
        db.execute(scoring.insert().values(name="method", value=method))
