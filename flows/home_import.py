"""Moves a one-machine installation's data to PostgreSQL and S3. The old home stays as it is."""

from collections.abc import Callable
from pathlib import Path

from blocks.secret_files import ENCRYPTION_KEY
from domain.errors import Conflict, InvalidInput, UnusableModel
from domain.lifecycle import Status
from domain.plan import BlendPlan, Plan
from domain.submission import ADMIN
from flows.world import World


def import_home(home: Path, new: World, report: Callable[[str], None]) -> int:
    """Gives the number of submissions. After an interruption, it takes up where it was."""
    if not (new.settings.database_url and new.settings.s3_bucket):
        raise InvalidInput("There is nowhere to import to.", "Set database_url and s3_bucket.")
    if not (home / "ledger.db").is_file():
        raise InvalidInput(f"{home} holds no ledger.db.", "Name the home of a Paddock platform.")
    elsewhere = dict.fromkeys(("database_url", "encryption_key", "s3_bucket", "namespace"))
    old = World.configured(new.settings.model_copy(update=elsewhere | {"home": home}))
    if old.ledger.encryption_key != new.ledger.encryption_key:
        raise Conflict(
            "Hub tokens and voters' pseudonyms were stored under another key.",
            f"Set encryption_key to the content of {home / ENCRYPTION_KEY}.",
        )
    for world in (old, new):
        world.ledger.migrate()
    if unfinished := old.ledger.journal.open_runs():
        name, run = unfinished[0]
        raise Conflict(
            f"{name} has an unfinished {run.flow} run.", "Start that platform, and let it finish."
        )
    new.ledger.require_empty()

    submissions = old.ledger.submissions.visible_to(ADMIN)
    plans = {
        each.id: _placed(new, each.id, each.plan)
        for each in submissions
        if new.on_cluster and each.plan and each.status in (Status.DEPLOYED, Status.INACTIVE)
    }
    for key in sorted(old.store.stored()):
        if (manifest := old.store.manifest(key)) and not new.store.manifest(key):
            with old.store.local(old.store.uri(key), report) as folder:
                for name in manifest.files:
                    report(f"uploading {key}/{name}")
                    new.store.put(key, folder / name)
            new.store.commit(key, manifest)
    report("copying the ledger")
    new.ledger.copy_from(old.ledger, plans)
    return len(submissions)


def _placed(world: World, name: str, plan: Plan | BlendPlan) -> Plan | BlendPlan:
    """The plan on the first GPU class that fits it."""
    if isinstance(plan, BlendPlan):
        members = (
            m.model_copy(update={"plan": _placed(world, name, m.plan)}) for m in plan.members
        )
        return plan.model_copy(update={"members": tuple(members)})
    try:
        return plan.model_copy(update={"gpu_class": plan.fit_among(world.settings.gpu_classes)})
    except UnusableModel as error:
        raise Conflict(f"{name} fits no GPU class. {error.cause}", "Tear it down first.") from None
