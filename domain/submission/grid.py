"""Expands a spec with lists of parameter values into one spec per combination."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from domain.errors import InvalidInput

MAX_POINTS = 32


def expand(fields: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Only per-request settings may vary, so that the whole grid shares one replica."""
    params = fields.get("generation_params")
    params = params if isinstance(params, dict) else {}
    axes = {name: values for name, values in params.items() if _is_axis(name, values)}
    if isinstance(fields.get("formatter"), list):
        axes["formatter"] = fields["formatter"]
    if not axes:
        return [dict(fields)]
    for name, values in axes.items():
        if not values or any(values.count(value) > 1 for value in values[:MAX_POINTS]):
            raise InvalidInput(f"{name}: list at least one value, with no duplicates.")
    size = math.prod(map(len, axes.values()))
    if size > MAX_POINTS:
        raise InvalidInput(
            f"The grid has {size} points, and the maximum is {MAX_POINTS}.", "List fewer values."
        )

    specs = []
    for values in itertools.product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        label = ", ".join(f"{name} {_label(value, axes[name])}" for name, value in point.items())
        name = f"{fields['model_name']} ({label})" if fields.get("model_name") else label
        spec = {**fields, "model_name": name[:200]}
        if isinstance(fields.get("formatter"), list):
            spec["formatter"] = point.pop("formatter")
        if params:
            spec["generation_params"] = params | point
        specs.append(spec)
    return specs


def _is_axis(name: str, value: object) -> bool:
    if name in ("stopping_words", "dry_sequence_breakers"):
        return isinstance(value, list) and any(isinstance(item, list) for item in value)
    return isinstance(value, list)


def _label(value: object, among: list[object]) -> str:
    return f"#{among.index(value) + 1}" if isinstance(value, (dict, list)) else str(value)
