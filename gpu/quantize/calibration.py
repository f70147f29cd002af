"""Tokenizes the built-in chats into a calibration set and a held-out set for fidelity."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

import torch
from torch import Tensor

from domain.chat.formatter import Formatter
from domain.chat.prompt import render
from domain.evaluation.probes import Probe, probes
from gpu.model.architecture import load_config
from gpu.model.inspection import context_length
from gpu.model.tokenizer import Tokenizer

ROW_TOKENS = 256
CALIBRATION_ROWS = 64
HELD_OUT = 40  # conversations that calibration never sees


def held_out_tokens(folder: Path, rows: int = 4) -> Tensor:
    return _token_rows(folder, probes()[:HELD_OUT], rows)


def calibration_tokens(folder: Path) -> Tensor:
    return _token_rows(folder, probes()[HELD_OUT:], CALIBRATION_ROWS)


def _token_rows(folder: Path, chosen: Sequence[Probe], count: int) -> Tensor:
    """`count` rows of equal length, each starting with BOS if the model uses one."""
    tokenizer = Tokenizer(folder)
    length = min(ROW_TOKENS, context_length(load_config(folder)) or ROW_TOKENS)
    chats = (render(Formatter(), probe.conversation) for probe in cycle(chosen))
    rows = []
    for _ in range(count):
        row = list(tokenizer.prefix_ids)
        while len(row) < length:
            row += tokenizer.encode(next(chats))
        rows.append(row[:length])
    return torch.tensor(rows)
