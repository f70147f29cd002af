"""The admin's page of screened voters and imports."""

from fastapi import APIRouter, Depends, Response

from domain.arena.sources import DecisionRequest, Source
from domain.errors import PaddockError
from paddock.api.auth import require_admin
from paddock.console.pages import page, redirect
from paddock.console.visitor import AllowedVisitor, FormFields, Visitor


def _require_admin(visitor: AllowedVisitor) -> None:
    require_admin(visitor.require_developer())


router = APIRouter(prefix="/voters", dependencies=[Depends(_require_admin)])


@router.get("")
def voters(visitor: AllowedVisitor) -> Response:
    return _voters_page(visitor)


@router.post("")
def change(visitor: AllowedVisitor, form: FormFields) -> Response:
    """Each button names what it does. A refusal is shown on the page itself."""
    ledger = visitor.context.ledger
    try:
        if "undo" in form:
            ledger.imports.undo(form["undo"])
        elif "restore" in form:
            ledger.imports.restore(form["restore"])
        else:
            request = DecisionRequest.parse(form)
            admin = visitor.require_developer()
            ledger.voters.decide(Source.parse(request.source), request.decision, admin.uid)
    except PaddockError as error:
        return _voters_page(visitor, error, typed=form.get("source", ""))
    return redirect("/voters")


def _voters_page(visitor: Visitor, error: PaddockError | None = None, typed: str = "") -> Response:
    context = visitor.context
    return page(
        visitor,
        "voters",
        error.http_status if error else 200,
        report=context.ledger.voters.report(context.settings.leaves_out_flagged),
        imports=context.ledger.imports.all(),
        error=error,
        typed=typed,
    )
