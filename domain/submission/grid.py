"""A spec that lists several values for a parameter stands for every combination of them."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from domain.errors import InvalidInput

MOST = 32


def expand(fields: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Only what travels with a request may vary, so that all share one replica."""
    params = fields.get("generation_params")
    params = params if isinstance(params, dict) else {}
    axes = {name: values for name, values in params.items() if _several(name, values)}
    if isinstance(fields.get("formatter"), list):
        axes["formatter"] = fields["formatter"]
    if not axes:
        return [dict(fields)]
    for name, values in axes.items():
        if not values or any(values.count(value) > 1 for value in values[:MOST]):
            raise InvalidInput(f"{name}: list at least one value, and none twice.")
    if (size := math.prod(map(len, axes.values()))) > MOST:
        raise InvalidInput(f"The grid has {size} points, and the most is {MOST}.", "List fewer.")

    specs = []
    for values in itertools.product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        label = ", ".join(f"{name} {_show(value, axes[name])}" for name, value in point.items())
        name = f"{fields['model_name']} ({label})" if fields.get("model_name") else label
        spec = {**fields, "model_name": name[:200]}
        if isinstance(fields.get("formatter"), list):
            spec["formatter"] = point.pop("formatter")
        specs.append(spec | ({"generation_params": params | point} if params else {}))
    return specs


def _several(name: str, value: object) -> bool:
    if name == "stopping_words":
        return isinstance(value, list) and any(isinstance(item, list) for item in value)
    return isinstance(value, list)


def _show(value: object, among: list[object]) -> str:
    return f"#{among.index(value) + 1}" if isinstance(value, (dict, list)) else str(value)
