"""`paddock review` and `paddock reviews`"""

from typing import Annotated

import typer

from domain.errors import InvalidInput
from domain.review.link import address_warning
from domain.review.results import Results
from domain.review.review import DEFAULT_VOTES_PER_PAIR, Review, ReviewRequest
from paddock.cli import display
from paddock.cli.judging import (
    ConversationsOption,
    JudgeOption,
    LimitOption,
    RubricOption,
    judging_request,
    run_judging,
)
from paddock.cli.options import JsonFlag, connect
from paddock.client import Client

_FIGURES = {
    "raw": "Same vote",
    "without_ties": "Same side, without ties",
    "chance_corrected": "Beyond chance",
}


def review(
    a: Annotated[str, typer.Argument(metavar="A", help="A submission's id or alias, or `logged`.")],
    b: Annotated[str, typer.Argument(metavar="B", help="A submission's id or alias, or `logged`.")],
    conversations: ConversationsOption = None,
    limit: LimitOption = None,
    judge_repo: JudgeOption = None,
    rubric: RubricOption = None,
    votes: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="How many people should vote on each pair.",
            show_default=str(DEFAULT_VOTES_PER_PAIR),
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Print a link at which colleagues vote blind on A's and B's replies, and the votes so far."""
    options = ReviewRequest.parse({"votes_per_pair": votes})
    request = judging_request([a, b], conversations, limit, judge_repo, rubric)
    client = connect()
    judging = run_judging(client, "/comparisons", request)
    opened = client.call("POST", f"/comparisons/{judging.id}/review", options.model_dump())
    _print_results(client, Results(**opened), as_json)


def reviews(
    review_id: Annotated[
        str | None, typer.Argument(metavar="ID", help="A review id. Omit it to list your reviews.")
    ] = None,
    close: Annotated[
        bool | None,
        typer.Option(
            "--close/--reopen",
            help="Make its link stop working, or give it a new link.",
            show_default=False,
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List your reviews, show the results of one, or close its link."""
    if review_id is None and close is not None:
        raise InvalidInput("Name the review to close or reopen.", "`paddock reviews` lists yours.")
    client = connect()
    if review_id is None:
        _print_list(client, as_json)
        return
    path = review_path(review_id)
    if close is None:
        found = client.call("GET", path)
    else:
        found = client.call("POST", f"{path}/close" if close else f"{path}/reopen")
    _print_results(client, Results(**found), as_json)


def review_path(review_id: str) -> str:
    if not review_id.isalnum():
        raise InvalidInput(f"{review_id!r} is not a review id.", "`paddock reviews` lists yours.")
    return f"/reviews/{review_id}"


def _print_list(client: Client, as_json: bool) -> None:
    found = [Review(**each) for each in client.call("GET", "/reviews")]
    if as_json:
        display.print_json([each.model_dump() | {"url": _url(client, each)} for each in found])
    elif found:
        rows = (
            (each.id, each.a, each.b, each.timestamp.date(), _url(client, each) or "closed")
            for each in found
        )
        display.print_table(("id", "A", "B", "opened", "link"), rows)
    else:
        display.notice("There are no reviews. Open one with `paddock review A B`.")


def _print_results(client: Client, results: Results, as_json: bool) -> None:
    url = _url(client, results)
    if url and (warning := address_warning(url)):
        display.notice(warning, "yellow")
    if as_json:
        display.print_json(results.model_dump() | {"url": url})
        return
    display.print_text(f"Review {results.id}: {results.a} against {results.b}")
    if url:
        display.print_text(f"Colleagues vote at {url}")
    else:
        display.print_text(f"It is closed. For a new link: paddock reviews {results.id} --reopen")
    display.print_text(f"\n{results.verdict}.", "bold")
    if results.win_rate:
        display.print_text(f"By people, {results.a} won {results.win_rate}.")
    if results.judge_win_rate:
        display.print_text(f"By the judge, on the same pairs, it won {results.judge_win_rate}.")
    display.print_text(" ".join(filter(None, (results.progress, results.left_out))))
    if results.win_rate:
        _print_agreement(results)


def _print_agreement(results: Results) -> None:
    rows = (
        (label, results.between_people.describe(figure), results.with_judge.describe(figure))
        for figure, label in _FIGURES.items()
    )
    display.print_text("")
    display.print_table(("Agreement (95% interval)", "Between people", "With the judge"), rows)
    display.print_text(
        "Beyond chance is Krippendorff's alpha between people, and Cohen's kappa with the judge"
        f" ({results.judge}).",
        "dim",
    )


def _url(client: Client, review: Review) -> str | None:
    return review.link and f"{client.url}{review.link}"
