"""The form for submitting a model. With `?again=ID`, it resubmits that submission with changes."""

import json
from typing import Any

from fastapi import APIRouter, Response

from domain.chat.formatter import PRESETS, Formatter
from domain.chat.prompt import render
from domain.errors import Conflict, Forbidden, InvalidInput, PaddockError, Unavailable
from domain.submission.spec import Spec
from domain.submission.submission import Submission
from paddock.api.auth import require_admin
from paddock.console import spec_form
from paddock.console.characters import CHARACTERS
from paddock.console.forms import endpoint
from paddock.console.forms.hub_check import hub_problem
from paddock.console.forms.refusals import (
    Fields,
    Problems,
    Refusal,
    kept_by,
    lacks_secret,
    problems_of,
)
from paddock.console.pages import page, redirect
from paddock.console.visitor import AllowedVisitor, FormFields, Visitor
from services.submissions import actions

router = APIRouter(prefix="/submit")

_SAMPLE_CHARACTER = next(iter(CHARACTERS.values()))
_SAMPLE_CHAT = _SAMPLE_CHARACTER.opening.followed_by("user", "What is it like out here?")
_HUB_FIELDS = ("model_repo", "revision", "hf_auth_token")
_HUB_DOWN_ADVICE = "Try again in a moment, or press “Submit anyway” to let the deployment retry."


def _refused(visitor: Visitor, fields: Fields, refusal: Refusal) -> Response:
    again = visitor.request.query_params.get("again", "")
    return _page(visitor, again, spec_form.with_chosen_preset(fields), refusal.problems, refusal)


@router.get("")
def form_page(visitor: AllowedVisitor, again: str = "") -> Response:
    return _page(visitor, again, spec_form.fields_of(_old_spec(visitor, again)), {})


@router.post("/preview", dependencies=[kept_by(_refused)])
def preview(
    visitor: AllowedVisitor, form: FormFields, again: str = "", ask_hub: bool = False
) -> Response:
    """Validate the form and render the page. The script swaps in the parts that changed."""
    chosen = _drop_stale_revision(form, _old_spec(visitor, again))
    _, problems = spec_form.read(form)
    if not form.get("model_repo"):  # The user has not filled it in yet.
        problems.pop("model_repo", None)
    repo, _ = spec_form.read({name: chosen.get(name, "") for name in _HUB_FIELDS})
    from_hub = hub_problem(visitor, repo) if ask_hub and repo else None
    return _page(visitor, again, form, problems, from_hub=from_hub)


@router.post("", dependencies=[kept_by(_refused)])
def submit(visitor: AllowedVisitor, form: FormFields, again: str = "") -> Response:
    developer = visitor.require_developer()
    old = _old_submission(visitor, again)
    form = _drop_stale_revision(spec_form.with_chosen_preset(form), _old_spec(visitor, again))
    spec, problems = spec_form.read(form)
    if spec is None:
        return _refused(visitor, form, Refusal(problems))
    # A repo that the Hub refuses is submitted, since some mirrors refuse only this request.
    if "anyway" not in form and isinstance(outage := hub_problem(visitor, spec), Unavailable):
        problems = {"": f"{outage} {_HUB_DOWN_ADVICE}"}
        refusal = Refusal(problems, outage.http_status)
        return _page(visitor, again, form, problems, refusal, offer_anyway=True)
    try:
        if old:
            new = actions.resubmit(visitor.context, old, _overrides(form, spec, old), developer)
        else:
            new = actions.submit(visitor.context, spec, developer)
    except (InvalidInput, Forbidden) as error:
        return _refused(visitor, form, Refusal(problems_of(error, form)))
    return redirect(f"/s/{new.id}")


@router.get("/endpoint")
def endpoint_page(visitor: AllowedVisitor) -> Response:
    require_admin(visitor.require_developer())
    return endpoint.show(visitor, {})


@router.post("/endpoint", dependencies=[kept_by(endpoint.show)])
def submit_endpoint(visitor: AllowedVisitor, form: FormFields) -> Response:
    require_admin(visitor.require_developer())
    return endpoint.send(visitor, form)


def _overrides(form: Fields, spec: Spec, old: Submission) -> dict[str, Any]:
    overrides = spec_form.overrides_of(form)
    overrides["revision"] = spec.revision  # A pasted Hub URL may contain the revision.
    if overrides["base_repo"] == getattr(old.spec, "base_repo", None):
        del overrides["base_repo"]  # An unchanged base keeps its pinned revision.
    return overrides


def _old_submission(visitor: Visitor, again: str) -> Submission | None:
    developer = visitor.require_developer()
    if not again:
        return None
    old = visitor.context.ledger.submissions.get(again)
    developer.require_access(old)
    return old


def _old_spec(visitor: Visitor, again: str) -> Spec | None:
    old = _old_submission(visitor, again)
    if old is None:
        return None
    if old.is_endpoint:
        raise Conflict(f"{old.id} is an endpoint.", f"Run `paddock resubmit {old.id}`.")
    if not isinstance(old.spec, Spec):
        raise Conflict(f"{old.id} is a blend.", "Resubmit it from its page.")
    return old.spec


def _drop_stale_revision(fields: Fields, old: Spec | None) -> dict[str, str]:
    """Clear the revision if the repo was changed but the old repo's revision was left in."""
    repo_changed = old and fields.get("model_repo", "").strip() != old.model_repo
    revision_kept = old and fields.get("revision") == old.revision
    if repo_changed and revision_kept:
        return {**fields, "revision": ""}
    return dict(fields)


def _gpu_choices(visitor: Visitor, chosen: str | None) -> dict[str, str]:
    if visitor.developer is None:
        return {chosen: chosen} if chosen else {}
    if not visitor.context.on_cluster and not chosen:
        return {}
    classes = visitor.context.settings.gpu_classes
    return {"": "Automatic"} | {name: gpu.name for name, gpu in classes.items()}


def _page(
    visitor: Visitor,
    again: str,
    fields: Fields,
    problems: Problems,
    refusal: Refusal | None = None,
    *,
    from_hub: PaddockError | None = None,
    offer_anyway: bool = False,
) -> Response:
    old = _old_spec(visitor, again) if visitor.developer else None
    preview_fields = _drop_stale_revision(fields, old)
    preview_fields["model_repo"] = fields.get("model_repo") or "any/model"
    spec, _ = spec_form.read(preview_fields)
    choice = spec.formatter if spec else None
    formatter = PRESETS.get(choice) if isinstance(choice, str) else choice

    sampling_presets = {
        name: json.dumps(spec_form.sampling_fields(params))
        for name, params in spec_form.SAMPLING_PRESETS.items()
    }
    format_presets = {
        name: json.dumps(spec_form.template_fields(preset)) for name, preset in PRESETS.items()
    }
    return page(
        visitor,
        "submit",
        refusal.status if refusal else 200,
        again=again,
        values=fields,
        problems=problems,
        refusal=refusal,
        from_hub=from_hub,
        offer_anyway=offer_anyway,
        lacks_token=lacks_secret(fields, "hf_auth_token"),
        prompt=render(formatter, _SAMPLE_CHAT) if isinstance(formatter, Formatter) else None,
        warnings=spec.generation_params.warnings() if spec else [],
        changes=spec_form.changes(old, spec) if old and spec else {},
        valid=spec is not None,
        gpus=_gpu_choices(visitor, fields.get("gpu")),
        sampling_presets=sampling_presets,
        format_presets=format_presets,
    )
