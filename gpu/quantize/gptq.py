"""GPTQ (Frantar et al. 2022): round a column at a time, and let later ones make up its error."""

from dataclasses import dataclass

import torch
from torch import Tensor

from domain.errors import UnusableModel
from gpu.model.packing import Quantized, stored_scale

BLOCK = 128  # columns whose errors reach the rest of the matrix in one product
DAMPING = 0.05  # of the mean diagonal; it keeps little calibration text from being overfitted
CLIPS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7)


@dataclass(frozen=True)
class Sensitivity:
    """How a layer's output answers to errors in its weights, given the inputs that it saw."""

    power: Tensor  # of each input
    order: Tensor  # strongest input first, while most columns are left to make up for it
    factor: Tensor  # upper Cholesky factor of the inverse Hessian, in that order

    @classmethod
    def of(cls, inputs: Tensor) -> "Sensitivity":
        rows = inputs.flatten(0, -2)
        hessian = rows.new_zeros(rows.shape[1], rows.shape[1], dtype=torch.float32)
        for chunk in rows.split(4096):
            hessian.addmm_(chunk.float().T, chunk.float())
        if not hessian.isfinite().all():
            raise UnusableModel("The model's activations overflow.", "Use quantization s0.")
        power = hessian.diagonal()
        power += DAMPING * power.mean() + torch.finfo(power.dtype).tiny ** 0.5
        order = power.argsort(descending=True, stable=True)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(hessian[order][:, order]))
        return cls(power.clone(), order, torch.linalg.cholesky(inverse, upper=True))


def gptq(weight: Tensor, sensitivity: Sensitivity, bits: int, group: int) -> Quantized:
    """Groups keep their places and scales, so that the artifact needs no permutation."""
    limit, order, factor = 2 ** (bits - 1), sensitivity.order, sensitivity.factor
    scale = clipped_scale(weight, sensitivity.power, bits, group)
    columns, steps = weight.T[order].float(), scale.T.float().contiguous()
    groups = (order // group).tolist()
    values = torch.empty_like(columns, dtype=torch.int8)
    for start in range(0, len(columns), BLOCK):
        end = min(start + BLOCK, len(columns))
        for at in range(start, end):
            step = steps[groups[at]]
            values[at] = rounded = (columns[at] / step).round_().clamp_(-limit, limit - 1)
            error = columns[at].sub_(rounded * step).div_(factor[at, at])  # kept in its column
            columns[at + 1 : end].addr_(factor[at, at + 1 : end], error, alpha=-1)
        columns[end:].addmm_(factor[start:end, end:].T, columns[start:end], alpha=-1)
    return Quantized(values[order.argsort()].T.contiguous(), scale)


def clipped_scale(weight: Tensor, power: Tensor, bits: int, group: int) -> Tensor:
    """Each group's scale, shrunk as far as clipping its largest weights pays for the others."""
    limit = 2 ** (bits - 1)
    groups, power = weight.float().unflatten(1, (-1, group)), power.unflatten(0, (-1, group))
    peak = groups.abs().amax(-1)
    scales = torch.stack([stored_scale(peak * clip, bits, weight.dtype) for clip in CLIPS])
    losses = []
    for scale in scales.float()[..., None]:
        rounded = (groups / scale).round_().clamp_(-limit, limit - 1).mul_(scale)
        losses.append(rounded.sub_(groups).square_().mul_(power).sum(-1))
    return scales.gather(0, torch.stack(losses).argmin(0, keepdim=True))[0]
