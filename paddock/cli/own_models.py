"""`paddock fetch-models`, which needs no platform."""

from blocks.settings import Settings
from domain.deployment.own_models import OWN_MODELS
from domain.errors import PaddockError
from paddock.cli import display
from paddock.cli.options import Json


def fetch_models(as_json: Json = False) -> None:
    """Download Paddock's own models into the Hugging Face cache, for use offline."""
    from blocks import own_models

    endpoint, rows = Settings.load().hub_endpoint, []
    with display.err.status("") as status:
        for repo, model in OWN_MODELS.items():

            def report(detail: str, repo: str = repo) -> None:
                status.update(display.plain(f"{repo}: {detail}"))

            report("checking")
            try:
                folder, problem = str(own_models.fetch(model, endpoint, report)), None
            except PaddockError as error:
                folder, problem = None, error.cause
            rows.append(
                {"repo": repo, "purpose": model.purpose, "folder": folder, "error": problem}
            )
    if as_json:
        display.print_json(rows)
    else:
        states = ((row["repo"], row["purpose"], row["error"] or "fetched") for row in rows)
        display.print_table(("model", "for", "state"), states)
    if missing := [str(row["repo"]) for row in rows if row["error"]]:
        raise PaddockError(
            f"These could not be fetched: {', '.join(missing)}.",
            "`paddock doctor` says whether the others are enough for scoring.",
        )
