"""What tells apart the submissions of one model in a list, such as the points of a grid."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from os.path import commonprefix

from domain.chat.formatter import PRESETS, Formatter, Preset, uses_chat_template
from domain.submission.record import Record

MAX_VALUE_CHARACTERS = 40
_LEAD_IN = 10  # characters shown before the place where long values start to differ


def version_of(submission_id: str) -> str:
    return submission_id.rpartition("_")[2]


def versioned(name: str, submission_id: str) -> str:
    """Such as "Smol v2". A submission without a name goes by its id, which has the version."""
    return name if name == submission_id else f"{name} {version_of(submission_id)}"


def distinct_names(names: Mapping[str, str]) -> dict[str, str]:
    """By id, each name with its version, or with its id if that is not enough."""
    labels = {key: versioned(name, key) for key, name in names.items()}
    uses = Counter(labels.values())
    return {
        key: label if uses[label] == 1 else f"{names[key]} ({key})" for key, label in labels.items()
    }


def differences(records: Iterable[Record]) -> dict[str, str]:
    """By id, the settings that vary among the records of the same repo, unless its name says so."""
    by_repo = defaultdict(list)
    for record in records:
        model = record.language_model or record.submission_type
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
            varying = [
                f"{name} {_shortened(value, values[name])}"
                for name, value in settings.items()
                if len(values[name]) > 1
            ]
            named = record.model_name.rpartition("(")[2].removesuffix(")").split(", ")
            found[record.submission_id] = ", ".join(each for each in varying if each not in named)
    return found


def _settings(record: Record) -> dict[str, str]:
    settings: dict[str, object] = {
        "url": record.endpoint and record.endpoint.url,
        "revision": record.revision and record.revision[:8],
        "quantization": None if record.quantization == "auto" else record.quantization,
        "ranker": (record.reward_model or record.reward_repo or "").partition("@")[0],
        "base": record.base_repo,
        "adapter": record.adapter_mode,
        "gpu": record.gpu_class,
        "members": " + ".join(record.submissions or ()),
        "num_samples": record.num_samples,
        "evaluations": " + ".join(record.evaluations) or "none",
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


def _shortened(text: str, rivals: Collection[str]) -> str:
    """Long values lose their common start, so that what is left of them still differs."""
    start = len(commonprefix(list(rivals))) - _LEAD_IN  # noqa: RUF071  (They are not paths.)
    if start > 0 and max(map(len, rivals)) > MAX_VALUE_CHARACTERS:
        text = f"…{text[start:]}"
    return text if len(text) <= MAX_VALUE_CHARACTERS else f"{text[: MAX_VALUE_CHARACTERS - 1]}…"
