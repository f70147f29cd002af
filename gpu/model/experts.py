"""Splits a mixture's fused expert tensors into one linear layer for each expert and projection.

Each expert can then be loaded, quantized and kept packed like any other layer.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# transformers' fused parameters, and the layers of each expert that replace them.
PROJECTIONS = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "up_proj": ("up_proj",),  # in experts without a gate
    "down_proj": ("down_proj",),
}
LLAMA4_EXPERTS = "Llama4TextExperts"  # It predates transformers' experts interface.


@dataclass(frozen=True)
class FusedWeight:
    """A parameter that held one matrix for each expert, and has been split."""

    shape: tuple[int, ...]
    transposed: bool  # Each matrix is [inputs, outputs].
    projections: tuple[str, ...]  # the layers that share its outputs, in order

    @property
    def experts(self) -> int:
        return self.shape[0]

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        """One expert's outputs and inputs."""
        return self.shape[:0:-1] if self.transposed else self.shape[1:]


class Expert(nn.Module):
    def forward(self, x: Tensor, activate: Callable[[Tensor], Tensor]) -> Tensor:
        *first, down = self.children()
        y: Tensor = down(activate(torch.cat([layer(x) for layer in first], dim=-1)))
        return y


def split_experts(model: nn.Module) -> None:
    """Replace the fused parameters of a model without weights."""
    for name, module in list(model.named_modules()):
        if hasattr(module, "has_gate") and hasattr(module, "is_transposed"):
            _split(module, bool(module.is_transposed))
            module.forward = partial(_run_experts, module)
        elif type(module).__name__ == LLAMA4_EXPERTS:
            _split(module, transposed=True)
            block = model.get_submodule(name.rpartition(".")[0])
            block.forward = partial(_run_llama4_block, block)


def fused_weights(model: nn.Module) -> dict[str, FusedWeight]:
    """The parameters that `split_experts` replaced, by their names in transformers."""
    return {
        f"{path}.{name}": weight
        for path, module in model.named_modules()
        for name, weight in vars(module).get("fused_weights", {}).items()
    }


def expert_weights(model: nn.Module) -> list[str]:
    """The names of all experts' weights, in the order in which they run."""
    return [
        f"{path}.{name}.weight"
        for path, module in model.named_modules()
        if isinstance(module, Expert)
        for name, _ in module.named_children()
    ]


def expert_weight(fused_name: str, expert: int | str, projection: str) -> str:
    return f"{fused_name.rpartition('.')[0]}.{expert}.{projection}.weight"


def _split(module: Any, transposed: bool) -> None:
    module.fused_weights = {}
    experts = [Expert() for _ in range(len(module.down_proj))]
    for name, projections in PROJECTIONS.items():
        if not hasattr(module, name):
            continue
        shape = tuple(getattr(module, name).shape)
        module.fused_weights[name] = FusedWeight(shape, transposed, projections)
        delattr(module, name)
        outputs, inputs = module.fused_weights[name].matrix_shape
        for expert in experts:
            for projection in projections:
                layer = nn.Linear(inputs, outputs // len(projections), bias=False, device="meta")
                expert.add_module(projection, layer)
    for number, expert in enumerate(experts):
        module.add_module(str(number), expert)


def _run_experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Run each chosen expert once, on its own tokens. The arguments are transformers'."""
    choices = top_k_index.flatten()
    counts = choices.bincount().tolist()
    output = torch.zeros_like(hidden_states, dtype=torch.float32)
    for number, chosen in enumerate(choices.argsort(stable=True).split(counts)):
        expert = getattr(module, str(number), None)  # One past the last stands for no expert.
        if expert is None or not len(chosen):
            continue
        tokens = chosen // top_k_index.shape[-1]
        y = expert(hidden_states[tokens], partial(_activate, module, number))
        if module.has_bias:
            y = y + module.down_proj_bias[number]
        if module.has_post_expert_norm:
            y = module._apply_post_expert_norm(y, choices[chosen])
        output.index_add_(0, tokens, y.float() * top_k_weights.flatten()[chosen, None].float())
    return output.to(hidden_states.dtype)


def _activate(module: Any, expert: int, x: Tensor) -> Tensor:
    if module.has_bias:
        x = x + (module.gate_up_proj_bias if module.has_gate else module.up_proj_bias)[expert]
    y: Tensor = module._apply_gate(x) if module.has_gate else module.act_fn(x)
    return y


def _run_llama4_block(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Llama 4 weights an expert's input. transformers runs every expert, most of them on zeros."""

    def activate(x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        y: Tensor = block.experts.act_fn(gate) * up
        return y

    x = hidden_states.flatten(0, -2)
    scores, logits = block.router(x)
    output = block.shared_expert(x)
    for number in scores.any(dim=0).nonzero().flatten().tolist():
        tokens = scores[:, number].nonzero().flatten()
        expert = getattr(block.experts, str(number))
        output.index_add_(0, tokens, expert(x[tokens] * scores[tokens, number, None], activate))
    return output, logits
