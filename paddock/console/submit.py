"""The form that submits a model, or resubmits one with changes."""

import json

from fastapi import APIRouter, Response

from domain.chat.formatter import PRESETS, Formatter
from domain.chat.prompt import render
from domain.errors import Conflict, Forbidden, InvalidInput
from domain.submission.spec import Spec
from domain.submission.submission import Submission
from paddock.console import spec_form
from paddock.console.characters import CHARACTERS
from paddock.console.pages import page, see
from paddock.console.spec_form import Fields
from paddock.console.visitor import Form, Guest, Visitor
from services.submissions import actions

router = APIRouter(prefix="/submit")

_SAMPLE = next(iter(CHARACTERS.values())).opening.followed_by("user", "What is it like out here?")


@router.get("")
def form_page(visitor: Guest, again: str = "") -> Response:
    return _page(visitor, again, spec_form.fields_of(_old_spec(visitor, again)), {})


@router.post("/preview")
def preview(visitor: Guest, form: Form, again: str = "") -> Response:
    """The page as it would be after submitting, of which the script takes the parts that change."""
    _, problems = spec_form.read(form)
    if not form.get("model_repo"):  # Not yet.
        problems.pop("model_repo", None)
    return _page(visitor, again, form, problems)


@router.post("")
def submit(visitor: Guest, form: Form, again: str = "") -> Response:
    context, developer, old = visitor.context, visitor.member, _old(visitor, again)
    form = _unpinned(form, _old_spec(visitor, again))
    spec, problems = spec_form.read(form)
    try:
        if spec and old:
            overrides = spec_form.overrides_of(form)
            overrides["revision"] = spec.revision  # A pasted address may name it.
            if overrides["base_repo"] == getattr(old.spec, "base_repo", None):
                del overrides["base_repo"]  # It keeps its revision.
            return see(f"/s/{actions.resubmit(context, old, overrides, developer).id}")
        if spec:
            return see(f"/s/{actions.submit(context, spec, developer).id}")
    except (InvalidInput, Forbidden) as error:
        path, _, said = str(error).partition(": ")
        field = path.rpartition(".")[2]
        problems = {field: said[0].upper() + said[1:]} if field in form else {"": str(error)}
    return _page(visitor, again, form, problems, 422)


def _old(visitor: Visitor, again: str) -> Submission | None:
    developer = visitor.member
    if not again:
        return None
    developer.require_access(old := visitor.context.ledger.submissions.get(again))
    return old


def _old_spec(visitor: Visitor, again: str) -> Spec | None:
    old = _old(visitor, again)
    if old and not isinstance(old.spec, Spec):
        raise Conflict(f"{old.id} is a blend.", "Resubmit it from its page.")
    return old.spec if old and isinstance(old.spec, Spec) else None


def _unpinned(fields: Fields, old: Spec | None) -> dict[str, str]:
    """Another repo does not keep the old one's revision."""
    moved = old and fields.get("model_repo", "").strip() != old.model_repo
    kept = old and fields.get("revision") == old.revision
    return {**fields, "revision": ""} if moved and kept else dict(fields)


def _page(
    visitor: Visitor, again: str, fields: Fields, problems: dict[str, str], status: int = 200
) -> Response:
    old = _old_spec(visitor, again)
    spec, _ = spec_form.read(
        {**_unpinned(fields, old), "model_repo": fields.get("model_repo") or "any/model"}
    )
    choice = spec.formatter if spec else None
    formatter = PRESETS.get(choice) if isinstance(choice, str) else choice
    gpus = {name: each.name for name, each in visitor.context.settings.gpu_classes.items()}
    return page(
        visitor,
        "submit",
        status,
        again=again,
        values=fields,
        problems=problems,
        prompt=render(formatter, _SAMPLE) if isinstance(formatter, Formatter) else None,
        warnings=spec.generation_params.warnings() if spec else [],
        changes=spec_form.changes(old, spec) if old and spec else {},
        valid=spec is not None,
        gpus={"": "Automatic"} | gpus if visitor.context.on_cluster or fields.get("gpu") else {},
        sampling={
            k: json.dumps(spec_form.sampling_fields(v)) for k, v in spec_form.SAMPLING.items()
        },
        formats={k: json.dumps(spec_form.template_fields(v)) for k, v in PRESETS.items()},
    )
