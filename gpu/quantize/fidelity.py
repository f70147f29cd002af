"""Measures how far an artifact's next-token distributions are from its source's."""

import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from domain.deployment.artifact import Fidelity
from domain.errors import UnusableModel
from gpu.device import device
from gpu.model.architecture import decoder_layers
from gpu.model.lazy_model import LazyModel
from gpu.quantize.calibration import held_out_tokens


def measure_fidelity(source: Path, artifact: Path, report: Callable[[str], None]) -> Fidelity:
    """Run the two models in turn, with one layer in memory at a time.

    An `fp8` artifact also rounds its activations, as on a GPU with FP8 kernels.
    """
    tokens = held_out_tokens(source)
    expected = streamed_logits(source, tokens, lambda layer: report(f"source: {layer}"))
    actual = streamed_logits(artifact, tokens, lambda layer: report(f"artifact: {layer}"))
    return compare(expected, actual)


def compare(expected: Tensor, actual: Tensor) -> Fidelity:
    """Mean KL divergence and top-1 agreement between two sets of logits."""
    expected = expected.flatten(0, -2)
    actual = actual.flatten(0, -2)
    divergence = 0.0
    for expected_rows, actual_rows in zip(expected.split(64), actual.split(64), strict=True):
        log_p = expected_rows.float().log_softmax(-1)
        log_q = actual_rows.float().log_softmax(-1)
        divergence += float((log_p.exp() * (log_p - log_q)).sum())
    if not math.isfinite(divergence):
        raise UnusableModel("The model's output contains NaN.", "Submit an earlier checkpoint.")
    return Fidelity(
        mean_kl=max(0.0, divergence / len(expected)),
        top1_agreement=float((expected.argmax(-1) == actual.argmax(-1)).float().mean()),
        tokens=len(expected),
    )


@torch.inference_mode()
def streamed_logits(folder: Path, tokens: Tensor, report: Callable[[str], None]) -> Tensor:
    lazy = LazyModel(folder, device())
    lazy.stream_layers()
    for name, layer in decoder_layers(lazy.model).items():
        layer.register_forward_pre_hook(lambda *_, name=name: report(name))
    logits: Tensor = lazy.model(tokens.to(lazy.device), use_cache=False).logits
    return logits.cpu()
