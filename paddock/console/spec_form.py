"""A spec as the fields of a form, and back."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from domain.chat.formatter import PRESETS, Formatter
from domain.chat.params import GenerationParams
from domain.submission.spec import Spec

Fields = Mapping[str, str]

PLAIN = ("model_repo", "model_name", "revision", "base_repo", "quantization", "gpu", "reward_repo")
NUMBERS = tuple(name for name in GenerationParams.model_fields if name != "stopping_words")
TEMPLATES = tuple(name for name in Formatter.model_fields if name.endswith("_template"))
CUSTOM = "custom"
SAMPLING = {
    "Balanced": GenerationParams(),
    "Creative": GenerationParams(temperature=1.2, min_p=0.05, top_k=80, presence_penalty=0.3),
    "Focused": GenerationParams(temperature=0.7, top_p=0.9),
    "Quick": GenerationParams(best_of=2, max_input_tokens=512),
}
_ESCAPES = {"\\": "\\\\", "\n": "\\n", "\t": "\\t", "\r": "\\r"}


def escaped(text: str) -> str:
    """A browser would hide a template's line breaks, or change them."""
    return text.translate(str.maketrans(_ESCAPES))


def unescaped(text: str) -> str:
    plain = {escape: character for character, escape in _ESCAPES.items()}
    return re.sub(r"\\.", lambda found: plain.get(found[0], found[0]), text)


def fields_of(spec: Spec | None) -> dict[str, str]:
    spec = spec or Spec.model_construct(model_repo="")
    choice = spec.formatter
    named = (name for name, preset in PRESETS.items() if preset == choice)
    return {
        **{name: getattr(spec, name) or "" for name in PLAIN},
        **sampling_fields(spec.generation_params),
        "stopping_words": "\n".join(map(escaped, spec.generation_params.stopping_words)),
        **template_fields(PRESETS.get(choice, Formatter()) if isinstance(choice, str) else choice),
        "gpu": spec.gpu_class or "",
        "formatter": choice if isinstance(choice, str) else next(named, CUSTOM),
    }


def sampling_fields(params: GenerationParams) -> dict[str, str]:
    return {name: str(getattr(params, name)) for name in NUMBERS}


def template_fields(formatter: Formatter) -> dict[str, str]:
    by_message = {"truncate_by_message": "on" * formatter.truncate_by_message}
    return {name: escaped(getattr(formatter, name)) for name in TEMPLATES} | by_message


def overrides_of(fields: Fields) -> dict[str, Any]:
    """As `Spec.with_overrides` takes them: a blank field goes back to its default."""
    params: dict[str, Any] = {name: fields.get(name, "").strip() or None for name in NUMBERS}
    words = fields.get("stopping_words", "").split("\n")
    params["stopping_words"] = [unescaped(word) for word in words if word]
    formatter: Any = fields.get("formatter")
    typed = {name: fields[name] for name in TEMPLATES if name in fields}.items()
    # Without the script, the menu does not notice that a template was edited.
    if formatter == CUSTOM or not any(
        typed <= template_fields(p).items() for p in PRESETS.values()
    ):
        formatter = {name: unescaped(fields.get(name, "")) for name in TEMPLATES}
        formatter["truncate_by_message"] = bool(fields.get("truncate_by_message"))
    overrides = {name: fields.get(name, "").strip() or None for name in PLAIN}
    token = {"hf_auth_token": fields["hf_auth_token"]} if fields.get("hf_auth_token") else {}
    return overrides | token | {"generation_params": params, "formatter": formatter}


def read(fields: Fields) -> tuple[Spec | None, dict[str, str]]:
    """The spec, or else what is wrong with each field."""
    data = overrides_of(fields)
    data["generation_params"] = {
        k: v for k, v in data["generation_params"].items() if v is not None
    }
    try:
        return Spec.model_validate(data), {}
    except ValidationError as error:
        problems = {}
        for problem in error.errors():
            names = [str(part) for part in problem["loc"] if part in (*fields, "model_repo")]
            said = problem["msg"].removeprefix("Value error, ").replace("Input should", "Should")
            said = "Name a model" if problem["type"] == "missing" else said
            problems[names[-1] if names else ""] = f"{said[0].upper()}{said[1:]}."
        return None, problems


def changes(old: Spec, new: Spec) -> dict[str, tuple[str, str]]:
    before, after = fields_of(old), fields_of(new)
    hidden = (*TEMPLATES, "truncate_by_message") if after["formatter"] != CUSTOM else ()
    differing = (name for name in before if before[name] != after[name] and name not in hidden)
    return {name: (before[name], after[name]) for name in differing}
