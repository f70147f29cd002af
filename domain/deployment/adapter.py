"""Interprets a PEFT adapter's config and tensor names, and rejects anything unsupported."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import regex
from pydantic import PositiveInt, ValidationError

from domain.deployment.source import ADAPTER_CONFIG, Shapes
from domain.errors import UnusableModel
from domain.values import Value, invalid

MERGE_FILE = "paddock-merge.json"
MERGE_YOURSELF = "Merge it into its base with peft's merge_and_unload(), and submit the result."

# Settings that affect only training, or whose effect is fully visible in the tensor names.
_IGNORED_SETTINGS = frozenset(
    """auto_mapping bias eva_config exclude_modules fan_in_fan_out inference_mode layers_pattern
    layers_to_transform lora_dropout megatron_core modules_to_save peft_version qalora_group_size
    runtime_config target_modules""".split()  # noqa: SIM905
)
# Other initializations, such as PiSSA, also change the base weights, which the adapter lacks.
_SUPPORTED_INITS = (True, False, "gaussian", "eva", "orthogonal")
_TENSOR = re.compile(
    r"base_model\.model\.(?P<module>.+?)(\.base_layer|\.modules_to_save(\.default)?)?\."
    r"(?:lora_(?P<factor>[AB])\.weight|lora_embedding_(?P<table>[AB])"
    r"|(?P<magnitude>lora_magnitude_vector)(\.weight)?|(?P<whole>weight|bias))"
)


class AdapterConfig(Value):
    peft_type: str = "LORA"
    task_type: str | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, PositiveInt] | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    init_lora_weights: bool | str = True
    ensure_weight_tying: bool = False

    @classmethod
    def read(cls, repo: str, fields: Mapping[str, Any]) -> "AdapterConfig":
        try:
            config = cls.model_validate(fields)
        except ValidationError as error:
            raise UnusableModel(f"{ADAPTER_CONFIG} of {repo}: {invalid(error.errors())}") from None
        if config.peft_type != "LORA":
            raise unsupported(repo, f"peft_type {config.peft_type}")
        if config.task_type not in (None, "CAUSAL_LM"):
            raise UnusableModel(
                f"{repo} is an adapter for {config.task_type}, not for a causal language model."
            )
        if config.init_lora_weights not in _SUPPORTED_INITS:
            raise unsupported(repo, f"init_lora_weights {config.init_lora_weights}")
        for key, value in fields.items():
            if value and key not in cls.model_fields and key not in _IGNORED_SETTINGS:
                raise unsupported(repo, key)
        return config

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        alpha = _by_pattern(self.alpha_pattern, module, self.lora_alpha)
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


class Change(Value):
    """How one tensor of the merged model is computed. Strings are tensor names in the files."""

    base: str
    shape: tuple[int, ...]
    whole: str | None = None  # a saved module's tensor, which replaces the base's
    a: str | None = None
    b: str | None = None
    magnitude: str | None = None  # DoRA
    scale: float = 0
    transposed: bool = False


class Merge(Value):
    changes: dict[str, Change]

    def shapes(self, base: Shapes) -> Shapes:
        return base | {name: change.shape for name, change in self.changes.items()}


def group_tensors(repo: str, shapes: Shapes) -> dict[str, dict[str, str]]:
    """Map each model parameter to the adapter's tensors for it, keyed by `Change` field."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for name in shapes:
        if ".original_module." in name:  # The untrained copy of a saved module.
            continue
        parts = _TENSOR.fullmatch(name)
        if parts is None or ".lora_" in parts["module"]:
            raise unsupported(repo, f"the tensor {name}")
        factor = parts["factor"] or parts["table"]
        if factor:
            role = factor.lower()
        elif parts["magnitude"]:
            role = "magnitude"
        else:
            role = "whole"
        groups[f"{parts['module']}.{parts['whole'] or 'weight'}"][role] = name
    if not groups:
        raise UnusableModel(f"The adapter {repo} has no tensors.", "Save it again.")
    return groups


def unsupported(repo: str, what: str) -> UnusableModel:
    return UnusableModel(f"The adapter {repo} uses {what}, which is not supported.", MERGE_YOURSELF)


def _by_pattern(patterns: Mapping[str, float] | None, module: str, default: float) -> float:
    """As in peft, a key is a regular expression for the end of a name, and the first one wins."""
    for key, value in (patterns or {}).items():
        try:
            if regex.match(rf"(.*\.)?({key})$", module, timeout=1):
                return value
        except (regex.error, TimeoutError):
            raise UnusableModel(
                f"The pattern {key!r} in {ADAPTER_CONFIG} is invalid or too slow."
            ) from None
    return default
