"""The visitor's comparisons: the list, the form that starts one, and its progress and report."""

from typing import Annotated

from fastapi import APIRouter, Depends, Response
from fastapi.concurrency import run_in_threadpool

from domain.errors import Conflict, Forbidden, InvalidInput, NotFound, PaddockError
from domain.evaluation.judging import (
    LOGGED,
    MAX_TURNS,
    Judging,
    JudgingOptions,
    JudgingRequest,
    shown_as,
)
from domain.formats.conversation_file import ConversationFile, read_conversations
from domain.review.review import ReviewRequest
from domain.submission.lifecycle import Status
from domain.submission.submission import Outcome
from paddock.api.routes import preferences
from paddock.api.routes.judgings import owned_judging
from paddock.api.uploads import FORM_WITH_FILE, max_body_bytes, process_upload
from paddock.console.boards import ROWS, PageNumber
from paddock.console.pages import page, redirect
from paddock.console.reviews import redirect_to
from paddock.console.visitor import AllowedVisitor, FormFields, Visitor
from paddock.report import report_body
from services.context import Context
from services.evaluation import judge_requests, reviews
from services.evaluation.comparisons import load_comparison

router = APIRouter(prefix="/compare")

MAX_REVIEWS_LISTED = 10


def _owned_comparison(judging_id: str, visitor: AllowedVisitor) -> Judging:
    judging = owned_judging(judging_id, visitor.context, visitor.require_developer())
    if len(judging.submissions) != 2:
        raise Conflict("That judge run has more than two contestants, and so no report.")
    return judging


OwnedComparison = Annotated[Judging, Depends(_owned_comparison)]


@router.get("")
def my_comparisons(visitor: AllowedVisitor, number: PageNumber = 1) -> Response:
    developer = visitor.require_developer()
    ledger = visitor.context.ledger
    # One more than a page, to learn whether there is a next one.
    found = ledger.judge_runs.recent(developer, ROWS + 1, (number - 1) * ROWS)
    judgings = found[:ROWS]
    return page(
        visitor,
        "comparisons",
        judgings=judgings,
        names=_names(visitor.context, judgings),
        reviews=ledger.reviews.recent(developer, MAX_REVIEWS_LISTED) if number == 1 else [],
        number=number,
        has_next=len(found) > ROWS,
    )


@router.get("/new")
def form_page(visitor: AllowedVisitor, a: str = "", b: str = "") -> Response:
    return _form_page(visitor, {"a": a, "b": b})


@router.post("/new", openapi_extra=FORM_WITH_FILE)
async def start(visitor: AllowedVisitor, form: FormFields) -> Response:
    visitor.require_developer()
    try:
        options = _options(form)
        file = await _uploaded_conversations(visitor, with_reply=options.has_logged)
        return await run_in_threadpool(_start, visitor, options, file)
    except (InvalidInput, Forbidden, NotFound, Conflict) as error:
        return await run_in_threadpool(_form_page, visitor, form, error)


@router.get("/{judging_id}")
def show(judging: OwnedComparison, visitor: AllowedVisitor) -> Response:
    is_done = judging.outcome is Outcome.COMPLETED
    return page(
        visitor,
        "comparison_page",
        judging=judging,
        names=_names(visitor.context, [judging]),
        report=report_body(load_comparison(visitor.context, judging)) if is_done else None,
        again=dict(zip("ab", map(shown_as, judging.submissions), strict=True)),
    )


@router.get("/{judging_id}/preferences")
def download(
    judging: OwnedComparison, visitor: AllowedVisitor, format: preferences.Format = "jsonl"
) -> Response:
    return preferences.of_judging(judging, visitor.context, format)


@router.post("/{judging_id}/review")
def open_review(judging: OwnedComparison, visitor: AllowedVisitor) -> Response:
    return redirect_to(reviews.open_review(visitor.context, judging, ReviewRequest()))


def _options(form: dict[str, str]) -> JudgingOptions:
    contestants = [form.get("a", ""), form.get("b", "")]
    if not all(contestants) or contestants[0] == contestants[1]:
        raise InvalidInput("Choose two different contestants.")
    given = {name: form[name] for name in ("limit", "turns", "user", "rubric") if form.get(name)}
    return JudgingOptions.parse({"submissions": contestants, **given})


async def _uploaded_conversations(visitor: Visitor, with_reply: bool) -> ConversationFile:
    if visitor.upload is None:
        if with_reply:
            raise InvalidInput("Logged replies need a chat log.", "Choose a conversation file.")
        return ConversationFile([], [])
    max_bytes = max_body_bytes(visitor.request)
    return await process_upload(visitor.context, _read, visitor.upload, max_bytes, with_reply)


def _read(
    _: Context, content: bytes, name: str, max_bytes: int, with_reply: bool
) -> ConversationFile:
    return read_conversations(content, name, max_bytes, with_reply)


def _start(visitor: Visitor, options: JudgingOptions, file: ConversationFile) -> Response:
    conversations = file.conversations[: options.limit]
    request = JudgingRequest.parse(dict(options) | {"conversations": conversations})
    judging = judge_requests.record(visitor.context, request, visitor.require_developer())
    judge_requests.start(visitor.context, judging)
    if file.warnings:  # They are not stored, so a redirect would lose them.
        return page(visitor, "comparison_started", judging=judging, warnings=file.warnings)
    return redirect(f"/compare/{judging.id}")


def _form_page(
    visitor: Visitor, values: dict[str, str], error: PaddockError | None = None
) -> Response:
    developer = visitor.require_developer()
    submissions = visitor.context.ledger.submissions
    deployed = submissions.with_status(Status.DEPLOYED)
    own = [each.id for each in reversed(deployed) if developer.can_access(each)]
    names = submissions.names(own)
    settings = visitor.context.settings
    return page(
        visitor,
        "compare",
        422 if error else 200,
        values=values,
        error=error,
        submissions={each: names[each] for each in own},
        logged=LOGGED,
        max_turns=MAX_TURNS,
        built_in=judge_requests.BUILT_IN_CONVERSATIONS,
        takes_rubric=bool(settings.judge_url),
    )


def _names(context: Context, judgings: list[Judging]) -> dict[str, str]:
    contestants = {name: shown_as(name) for each in judgings for name in each.submissions}
    return contestants | context.ledger.submissions.names(list(contestants))
