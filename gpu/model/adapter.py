"""Merges a LoRA adapter into its base model, one tensor at a time."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from domain.deployment.adapter import MERGE_FILE, Change, Merge


def read_merge(folder: Path) -> Merge:
    file = folder / MERGE_FILE
    return Merge.model_validate_json(file.read_bytes()) if file.exists() else Merge(changes={})


def merge_tensor(
    change: Change,
    base: Callable[[str], Tensor],
    adapter: Callable[[str], Tensor],
    expert: int | None = None,
) -> Tensor:
    """Apply one change. The sum stays in float32, since 16 bits would round away small updates.

    `expert` says that `base` returns only that expert of a fused weight.
    """
    weight = adapter(change.whole) if change.whole else base(change.base)
    if not (change.a and change.b):
        return weight
    a, b = adapter(change.a), adapter(change.b)
    if change.experts:
        a, b = _expert_factors(change, a, b, change.expert if expert is None else expert)
    update = change.scale * (b.float() @ a.float())
    weight = weight.float() + (update.mT if change.transposed else update).reshape(weight.shape)
    if change.magnitude:
        weight *= (adapter(change.magnitude).float() / weight.norm(dim=1))[:, None]
    return weight.contiguous()


def _expert_factors(
    change: Change, a: Tensor, b: Tensor, expert: int | None
) -> tuple[Tensor, Tensor]:
    """In peft, the experts follow each other in the rows of A, and alternate in B's columns."""
    chosen = slice(None) if expert is None else slice(expert, expert + 1)
    part, parts = change.part
    a = a.unflatten(0, (change.experts, -1))
    b = b.chunk(parts)[part].unflatten(1, (-1, change.experts)).permute(2, 0, 1)
    return a[chosen], b[chosen]
