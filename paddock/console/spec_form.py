"""Converts between a submission spec and the fields of the submit form."""

import json
import re
from typing import Any

from pydantic import ValidationError

from domain.chat.formatter import PRESETS, Formatter, uses_chat_template
from domain.chat.params import GenerationParams
from domain.submission.spec import Spec
from paddock.console.forms.refusals import Fields, Problems, validation_problems

TEXT_FIELDS = (
    "model_repo",
    "model_name",
    "revision",
    "base_repo",
    "adapter_mode",
    "quantization",
    "gpu",
    "reward_repo",
)
SAMPLING_FIELDS = tuple(name for name in GenerationParams.model_fields if name != "stopping_words")
TEMPLATE_FIELDS = tuple(Formatter().templates)
CUSTOM = "custom"
CHAT_TEMPLATE = "chat_template"
NO_EVALUATIONS = "none"
SAMPLING_PRESETS = {
    "Balanced": GenerationParams(),
    "Creative": GenerationParams(temperature=1.2, min_p=0.05, top_k=80, presence_penalty=0.3),
    "Focused": GenerationParams(temperature=0.7, top_p=0.9),
    "Quick": GenerationParams(best_of=2, max_input_tokens=512),
}
_ESCAPES = {"\\": "\\\\", "\n": "\\n", "\t": "\\t", "\r": "\\r"}


def escaped(text: str) -> str:
    """Show line breaks and tabs as backslash escapes: a browser would hide or change them."""
    return text.translate(str.maketrans(_ESCAPES))


def unescaped(text: str) -> str:
    plain = {escape: character for character, escape in _ESCAPES.items()}
    return re.sub(r"\\.", lambda found: plain.get(found[0], found[0]), text)


def fields_of(spec: Spec | None) -> dict[str, str]:
    spec = spec or Spec.model_construct(model_repo="")
    if uses_chat_template(spec.formatter):
        preset_name = CHAT_TEMPLATE
        formatter = Formatter()
    elif isinstance(spec.formatter, str):
        preset_name = spec.formatter
        formatter = PRESETS[preset_name]
    else:
        formatter = spec.formatter
        matching = (name for name, preset in PRESETS.items() if preset == formatter)
        preset_name = next(matching, CUSTOM)
    return {
        **{name: getattr(spec, name) or "" for name in TEXT_FIELDS},
        **sampling_fields(spec.generation_params),
        "stopping_words": "\n".join(map(escaped, spec.generation_params.stopping_words)),
        **template_fields(formatter),
        "gpu": spec.gpu_class or "",
        "formatter": preset_name,
        "evaluations": " and ".join(spec.evaluations) or NO_EVALUATIONS,
    }


def sampling_fields(params: GenerationParams) -> dict[str, str]:
    return {name: json.dumps(getattr(params, name), ensure_ascii=False) for name in SAMPLING_FIELDS}


def template_fields(formatter: Formatter) -> dict[str, str]:
    fields = {name: escaped(getattr(formatter, name)) for name in TEMPLATE_FIELDS}
    fields["truncate_by_message"] = "on" if formatter.truncate_by_message else ""
    return fields


def overrides_of(fields: Fields) -> dict[str, Any]:
    """Convert the form for `Spec.with_overrides`. A blank field resets to its default."""
    params: dict[str, Any] = {
        name: fields.get(name, "").strip() or None for name in SAMPLING_FIELDS
    }
    words = fields.get("stopping_words", "").split("\n")
    params["stopping_words"] = [unescaped(word) for word in words if word]
    overrides: dict[str, Any] = {name: fields.get(name, "").strip() or None for name in TEXT_FIELDS}
    if fields.get("hf_auth_token"):
        overrides["hf_auth_token"] = fields["hf_auth_token"]
    overrides["generation_params"] = params
    overrides["formatter"] = _formatter_of(fields)
    overrides["evaluations"] = _evaluations_of(fields.get("evaluations", ""))
    return overrides


def _evaluations_of(choice: str) -> list[str] | None:
    if choice == NO_EVALUATIONS:
        return []
    return choice.split(" and ") if choice else None


def with_chosen_preset(fields: Fields) -> dict[str, str]:
    """Fill in the templates of a preset that was just chosen, as the script does."""
    choice = fields.get("formatter", "")
    if choice in PRESETS and choice != fields.get("shown_formatter", choice):
        return {**fields, **template_fields(PRESETS[choice])}
    return dict(fields)


def _formatter_of(fields: Fields) -> str | dict[str, Any] | None:
    """The chosen preset's name, or the templates if they are custom."""
    choice = fields.get("formatter")
    # Without JavaScript, the preset menu does not switch to "custom" when a template is edited.
    entered = {name: fields[name] for name in TEMPLATE_FIELDS if name in fields}
    unedited = any(entered.items() <= template_fields(each).items() for each in PRESETS.values())
    if choice == CHAT_TEMPLATE or (unedited and choice != CUSTOM):
        return choice
    custom: dict[str, Any] = {name: unescaped(fields.get(name, "")) for name in TEMPLATE_FIELDS}
    custom["truncate_by_message"] = bool(fields.get("truncate_by_message"))
    return custom


def read(fields: Fields) -> tuple[Spec | None, Problems]:
    """Return the spec, or None and an error message per field ("" for the form as a whole)."""
    data = overrides_of(fields)
    params = data["generation_params"]
    data["generation_params"] = {name: value for name, value in params.items() if value is not None}
    try:
        spec = Spec.model_validate(data)
    except ValidationError as error:
        return None, validation_problems(error.errors(), (*fields, "model_repo"))
    if isinstance(spec.formatter, Formatter) and (broken := spec.formatter.broken_placeholders()):
        return None, broken
    return spec, {}


def changes(old: Spec, new: Spec) -> dict[str, tuple[str, str]]:
    """The old and new value of each field that differs."""
    before = fields_of(old)
    after = fields_of(new)
    hidden = () if after["formatter"] == CUSTOM else (*TEMPLATE_FIELDS, "truncate_by_message")
    return {
        name: (before[name], after[name])
        for name in before
        if before[name] != after[name] and name not in hidden
    }
