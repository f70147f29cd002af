"""What tells apart the submissions of one model in a list, such as the points of a grid."""

import json
from collections import defaultdict
from collections.abc import Iterable

from domain.chat.formatter import PRESETS, Formatter, Preset, uses_chat_template
from domain.submission.record import Record

MAX_VALUE_CHARACTERS = 40


def differences(records: Iterable[Record]) -> dict[str, str]:
    """By id, the settings that vary among the records of the same repo, unless its name says so."""
    by_repo = defaultdict(list)
    for record in records:
        model = record.language_model or record.submission_id
        by_repo[model].append((record, _settings(record)))
    found = {}
    for variants in by_repo.values():
        values = defaultdict(set)
        for _, settings in variants:
            for name, value in settings.items():
                values[name].add(value)
        # What only some endpoints set varies too, since the others leave it to their server.
        endpoints = [each.endpoint.settings.keys() for each, _ in variants if each.endpoint]
        for name in values:
            if 0 < sum(name in names for names in endpoints) < len(endpoints):
                values[name].add("unset")
        for record, settings in variants:
            varying = [f"{k} {_shortened(v)}" for k, v in settings.items() if len(values[k]) > 1]
            named = record.model_name.rpartition("(")[2].removesuffix(")").split(", ")
            found[record.submission_id] = ", ".join(each for each in varying if each not in named)
    return found


def _settings(record: Record) -> dict[str, str]:
    settings: dict[str, object] = {
        "url": record.endpoint and record.endpoint.url,
        "revision": record.revision and record.revision[:8],
        "quantization": None if record.quantization == "auto" else record.quantization,
        "ranker": record.reward_model and record.reward_model.partition("@")[0],
    }
    if record.formatter:
        settings["formatter"] = _preset_name(record.formatter) or "custom"
    shown = {name: str(value) for name, value in settings.items() if value}
    exact = record.endpoint.settings if record.endpoint else dict(record.generation_params or ())
    if isinstance(record.formatter, Formatter) and shown["formatter"] == "custom":
        exact |= dict(record.formatter)
    return shown | {name: _as_text(value) for name, value in exact.items()}


def _preset_name(choice: Formatter | Preset) -> str | None:
    if uses_chat_template(choice):
        return "chat_template"
    return next((name for name, preset in PRESETS.items() if choice in (name, preset)), None)


def _as_text(value: object) -> str:
    """Numbers as a grid names them, and text with its line breaks visible."""
    return str(value) if isinstance(value, int | float) else json.dumps(value, ensure_ascii=False)


def _shortened(text: str) -> str:
    return text if len(text) <= MAX_VALUE_CHARACTERS else f"{text[: MAX_VALUE_CHARACTERS - 1]}…"
