"""Translates a checkpoint's tensor names to the model's, with transformers' own rules."""

import re
from typing import NamedTuple

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    MergeModulelist,
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from gpu.model.experts import LLAMA4_EXPERTS, expert_weight, fused_weights
from gpu.model.wrappers import TEXT_PREFIX

_TRAINING_PREFIX = re.compile(r"^(_orig_mod\.|module\.)+")  # from torch.compile and DDP
_LAST_NUMBER = re.compile(r".*\.(\d+)\.")


class Match(NamedTuple):
    target: str  # a tensor of the model, or one of its fused expert weights
    exported: str  # the name in an artifact: the stored one, with the text model's prefix
    converter: WeightConverter | None = None  # if transformers changes the tensor as it loads it
    pattern: str = ""  # which of the converter's inputs the tensor is


class TensorNames:
    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self.fused = fused_weights(model)
        self._known = {*model.state_dict(), *self.fused}
        self._is_wrapper = any(TEXT_PREFIX.match(name) for name in self._known)
        self._base = "model" if hasattr(model, "model") else model.base_model_prefix
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._by_pattern = {p: rule for rule in self._converters for p in rule.source_patterns}
        self._reversed: list[WeightRenaming] | None = None

    def match(self, stored: str) -> Match | None:
        """None if the model has no use for the tensor."""
        name = self._without_prefixes(stored)
        # GPT-2, and the text models of most wrappers, omit the base model's prefix.
        attempts = [(name, ""), (f"{self._base}.{name}", ""), (name, f"{self._base}.")]
        attempts.append((stored, ""))  # Some families' own rules need the text model's prefix.
        for exported, prefix in attempts:
            target, pattern = rename_source_key(exported, self._renamings, self._converters)
            if prefix + target in self._known:
                return self._matched(prefix + target, exported, pattern)
            if exported in self._known:
                return Match(exported, exported)
        return None

    def renamed(self, stored: str) -> str:
        """The name that the tensor would have in the model."""
        return str(rename_source_key(self._without_prefixes(stored), self._renamings, [])[0])

    def original(self, name: str) -> str:
        """The name that a model's tensor has in its family's own checkpoints, which vLLM reads."""
        if self._reversed is None:
            rules = [rule for rule in self._renamings[::-1] if not isinstance(rule, PrefixChange)]
            self._reversed = [rule.reverse_transform() for rule in rules]  # type: ignore[misc]
        original: str = rename_source_key(name, self._reversed, [])[0]
        before, after = self.match(name), self.match(original)
        return original if before and after and before.target == after.target else name

    def per_expert_layers(self, fused: str) -> tuple[str, ...] | None:
        """What the layers in a fused weight are called where each expert is stored separately.

        None if transformers cannot load this family that way, and so cannot load it quantized.
        """
        module, _, parameter = fused.rpartition(".")
        if type(self._model.get_submodule(module)).__name__ == LLAMA4_EXPERTS:
            return self.fused[fused].projections
        for converter in filter(_stacks_experts, self._converters):
            if converter.target_patterns[0].endswith(f".{parameter}"):
                return tuple(pattern.split(".")[-2] for pattern in converter.source_patterns)
        return None

    def _without_prefixes(self, stored: str) -> str:
        name = _TRAINING_PREFIX.sub("", stored)
        wrapped = None if self._is_wrapper else TEXT_PREFIX.match(name)
        return name[wrapped.end() :] if wrapped else name

    def _matched(self, target: str, exported: str, pattern: str | None) -> Match:
        if pattern is None:
            return Match(target, exported)
        converter = self._by_pattern[pattern]
        number = _LAST_NUMBER.match(exported)
        if target in self.fused and number and _stacks_experts(converter):
            projection = self.fused[target].projections[converter.source_patterns.index(pattern)]
            return Match(expert_weight(target, number[1], projection), exported)
        return Match(target, exported, converter, pattern)


def _stacks_experts(converter: WeightConverter) -> bool:
    return isinstance(converter.operations[0], MergeModulelist)
