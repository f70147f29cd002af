"""GPTQ (Frantar et al. 2022): round one column at a time; later columns absorb its error."""

from dataclasses import dataclass

import torch
from torch import Tensor

from domain.errors import UnusableModel
from gpu.model.packing import QuantizedWeight, stored_scale

BLOCK_SIZE = 128  # columns whose errors are propagated in one matrix product
DAMPING = 0.05  # as a share of the mean diagonal; prevents overfitting a small calibration set
CLIP_RATIOS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7)


@dataclass(frozen=True)
class Hessian:
    """How sensitive a layer's output is to weight errors, estimated from calibration inputs."""

    diagonal: Tensor  # each input's sum of squares, plus damping
    order: Tensor  # largest diagonal first, so that the most columns remain to absorb its error
    factor: Tensor  # upper Cholesky factor of the inverse Hessian, in that order

    @classmethod
    def of(cls, inputs: Tensor) -> "Hessian":
        rows = inputs.flatten(0, -2)
        hessian = rows.new_zeros(rows.shape[1], rows.shape[1], dtype=torch.float32)
        for chunk in rows.split(4096):
            hessian.addmm_(chunk.float().T, chunk.float())
        if not hessian.isfinite().all():
            raise UnusableModel(
                "The model's activations overflow.", "Use quantization s0 (int8 weights)."
            )
        diagonal = hessian.diagonal()
        diagonal += DAMPING * diagonal.mean() + torch.finfo(diagonal.dtype).tiny ** 0.5
        order = diagonal.argsort(descending=True, stable=True)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(hessian[order][:, order]))
        return cls(diagonal.clone(), order, torch.linalg.cholesky(inverse, upper=True))


def gptq(weight: Tensor, hessian: Hessian, bits: int, group_size: int) -> QuantizedWeight:
    """Uses activation order with static groups, so the artifact needs no permutation."""
    limit = 2 ** (bits - 1)
    order, factor = hessian.order, hessian.factor
    scale = clipped_scale(weight, hessian.diagonal, bits, group_size)
    columns = weight.T[order].float()
    steps = scale.T.float().contiguous()
    groups = (order // group_size).tolist()
    values = torch.empty_like(columns, dtype=torch.int8)
    for start in range(0, len(columns), BLOCK_SIZE):
        end = min(start + BLOCK_SIZE, len(columns))
        for i in range(start, end):
            step = steps[groups[i]]
            rounded = (columns[i] / step).round_().clamp_(-limit, limit - 1)
            values[i] = rounded
            error = columns[i].sub_(rounded * step).div_(factor[i, i])  # stored in columns[i]
            columns[i + 1 : end].addr_(factor[i, i + 1 : end], error, alpha=-1)
        columns[end:].addmm_(factor[start:end, end:].T, columns[start:end], alpha=-1)
    return QuantizedWeight(values[order.argsort()].T.contiguous(), scale)


def clipped_scale(weight: Tensor, diagonal: Tensor, bits: int, group_size: int) -> Tensor:
    """Each group's scale, at the clip ratio that minimizes its Hessian-weighted error."""
    limit = 2 ** (bits - 1)
    groups = weight.float().unflatten(1, (-1, group_size))
    diagonal = diagonal.unflatten(0, (-1, group_size))
    peak = groups.abs().amax(-1)
    scales = torch.stack([stored_scale(peak * clip, bits, weight.dtype) for clip in CLIP_RATIOS])
    losses = []
    for scale in scales.float()[..., None]:
        rounded = (groups / scale).round_().clamp_(-limit, limit - 1).mul_(scale)
        losses.append(rounded.sub_(groups).square_().mul_(diagonal).sum(-1))
    return scales.gather(0, torch.stack(losses).argmin(0, keepdim=True))[0]
