"""Admins' routes for voter screening, voiding a voter and undoing an import."""

from fastapi import APIRouter, Depends

from domain.arena.sources import DecidedSource, DecisionRequest, ScreeningReport
from domain.arena.votes import VoteImport
from paddock.api.auth import ContextDep, CurrentDeveloper, require_admin

router = APIRouter(prefix="/votes", tags=["voters"], dependencies=[Depends(require_admin)])


@router.get("/screening")
def screening(context: ContextDep) -> ScreeningReport:
    """List the flagged voters and groups with the reasons, and admins' decisions. Admins only."""
    return context.ledger.voters.report(context.settings.leaves_out_flagged)


@router.post("/decisions")
def decide(body: DecisionRequest, context: ContextDep, caller: CurrentDeveloper) -> DecidedSource:
    """Void or clear a voter or a group, or take that back. No vote is deleted. Admins only."""
    voters = context.ledger.voters
    return voters.decide(voters.find(body.source), body.decision, caller.uid)


@router.get("/imports")
def list_imports(context: ContextDep) -> list[VoteImport]:
    """List the imports of vote files, newest first. Admins only."""
    return context.ledger.imports.all()


@router.post("/imports/{import_id}/undo")
def undo_import(import_id: str, context: ContextDep) -> VoteImport:
    """Stop counting an import's votes. They stay stored. Admins only."""
    return context.ledger.imports.undo(import_id)


@router.post("/imports/{import_id}/restore")
def restore_import(import_id: str, context: ContextDep) -> VoteImport:
    """Count an undone import's votes again. Admins only."""
    return context.ledger.imports.restore(import_id)
