"""`paddock fetch-models`, which needs no platform."""

from blocks.settings import Settings
from domain.deployment.own_models import OWN_MODELS
from domain.errors import PaddockError
from paddock.cli import display
from paddock.cli.options import JsonFlag


def fetch_models(as_json: JsonFlag = False) -> None:
    """Download the models that Paddock itself uses into the Hugging Face cache, for offline use."""
    from blocks import own_models

    endpoint = Settings.load().hub_endpoint
    rows = []
    with display.err.status("") as status:
        for repo, model in OWN_MODELS.items():

            def report(detail: str, repo: str = repo) -> None:
                status.update(display.plain(f"{repo}: {detail}"))

            report("checking")
            row = {"repo": repo, "purpose": model.purpose, "folder": None, "error": None}
            try:
                row["folder"] = str(own_models.fetch(model, endpoint, report))
            except PaddockError as error:
                row["error"] = error.cause
            rows.append(row)
    if as_json:
        display.print_json(rows)
    else:
        states = ((row["repo"], row["purpose"], row["error"] or "fetched") for row in rows)
        display.print_table(("model", "purpose", "state"), states)
    if missing := [str(row["repo"]) for row in rows if row["error"]]:
        raise PaddockError(
            f"Could not fetch: {', '.join(missing)}.",
            "Run `paddock doctor` to check whether the others are enough for scoring.",
        )
