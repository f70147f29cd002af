"""Compares the engine with transformers, on the machine's GPU if it has one."""

import json

import torch

from gpu.device import device
from gpu.quantize.calibration import held_out_tokens
from gpu.quantize.fidelity import compare
from tests.gpu.families.tiny import load_reference
from tests.support.decoding import engine_logits

# CUDA computes in bfloat16, and the reference in float32.
MAX_KL = 5e-3 if device().type == "cuda" else 1e-5


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@torch.no_grad()
def divergence(served, reference):
    """The KL divergence of the engine on one folder from transformers on another."""
    tokens = held_out_tokens(served)[0, :32]
    expected = load_reference(reference, complete=served == reference)(tokens[None]).logits[0, 7:]
    return compare(expected, engine_logits(served, tokens.tolist(), device=device())).mean_kl
