"""Measures how far an artifact's next-token distributions are from its source's."""

import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from domain.artifact import Fidelity
from domain.errors import UnusableModel
from domain.formatter import Formatter
from domain.probes import probes
from domain.prompt import render
from gpu.architecture import decoder_layers, load_config
from gpu.device import device
from gpu.hollow import HollowModel
from gpu.inspection import context_length
from gpu.tokenizer import Tokenizer

ROWS, ROW_TOKENS = 4, 256


def measure_fidelity(source: Path, artifact: Path, report: Callable[[str], None]) -> Fidelity:
    """One model is run after the other, with a single layer in memory at a time."""
    tokens = chat_tokens(source)
    expected = streamed_logits(source, tokens, lambda layer: report(f"source: {layer}"))
    actual = streamed_logits(artifact, tokens, lambda layer: report(f"artifact: {layer}"))
    return compare(expected, actual)


def compare(expected: Tensor, actual: Tensor) -> Fidelity:
    expected, actual = expected.flatten(0, -2), actual.flatten(0, -2)
    divergence = 0.0
    for ours, theirs in zip(actual.split(64), expected.split(64), strict=True):
        p, q = theirs.float().log_softmax(-1), ours.float().log_softmax(-1)
        divergence += float((p.exp() * (p - q)).sum())
    if not math.isfinite(divergence):
        raise UnusableModel("The model's output holds NaN.", "Submit an earlier checkpoint.")
    return Fidelity(
        mean_kl=max(0.0, divergence / len(expected)),
        top1_agreement=float((expected.argmax(-1) == actual.argmax(-1)).float().mean()),
        tokens=len(expected),
    )


def chat_tokens(folder: Path) -> Tensor:
    """Rows of built-in chat text, each opening as a prompt does."""
    tokenizer = Tokenizer(folder)
    length = min(ROW_TOKENS, context_length(load_config(folder)) or ROW_TOKENS)
    chats = (render(Formatter(), probe.conversation) for probe in probes())
    rows = []
    for _ in range(ROWS):
        row = list(tokenizer.opening)
        while len(row) < length:
            row += tokenizer.encode(next(chats))
        rows.append(row[:length])
    return torch.tensor(rows)


@torch.inference_mode()
def streamed_logits(folder: Path, tokens: Tensor, report: Callable[[str], None]) -> Tensor:
    hollow = HollowModel(folder, device())
    hollow.stream()
    for name, layer in decoder_layers(hollow.model).items():
        layer.register_forward_pre_hook(lambda *_, name=name: report(name))
    logits: Tensor = hollow.model(tokens.to(hollow.device), use_cache=False).logits
    return logits.cpu()
