"""The admin's page of screened voters and imports."""

from fastapi import APIRouter, Depends, Response

from domain.arena.sources import DecisionRequest
from domain.errors import InvalidInput, NotFound
from paddock.api.auth import require_admin
from paddock.console.forms.refusals import Fields, Refusal
from paddock.console.pages import page, redirect
from paddock.console.visitor import AllowedVisitor, FormFields, Visitor


def _require_admin(visitor: AllowedVisitor) -> None:
    require_admin(visitor.require_developer())


router = APIRouter(prefix="/voters", dependencies=[Depends(_require_admin)])


@router.get("")
def voters(visitor: AllowedVisitor) -> Response:
    return _page(visitor, {})


@router.post("")
def decide(visitor: AllowedVisitor, form: FormFields) -> Response:
    admin = visitor.require_developer()
    try:
        source = visitor.context.ledger.voters.find(form.get("source", ""))
        request = DecisionRequest.parse({"source": str(source), "decision": form.get("decision")})
        visitor.context.ledger.voters.decide(source, request.decision, admin.uid)
    except (InvalidInput, NotFound) as error:
        return _page(visitor, form, Refusal({"source": str(error)}, error.http_status))
    return redirect("/voters")


@router.post("/imports")
def undo_or_restore(visitor: AllowedVisitor, form: FormFields) -> Response:
    imports = visitor.context.ledger.imports
    if "restore" in form:
        imports.restore(form["restore"])
    else:
        imports.undo(form.get("undo", ""))
    return redirect("/voters#imports")


def _page(visitor: Visitor, fields: Fields, refusal: Refusal | None = None) -> Response:
    context = visitor.context
    return page(
        visitor,
        "voters",
        refusal.status if refusal else 200,
        report=context.ledger.voters.report(context.settings.leaves_out_flagged),
        imports=context.ledger.imports.all(),
        values=fields,
        refusal=refusal,
        problems=refusal.problems if refusal else {},
    )
