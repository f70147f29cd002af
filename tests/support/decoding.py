"""Compares our decoders with transformers."""

from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM

from gpu.engine.decoders import load_decoder
from gpu.quantize.calibration import held_out_tokens
from gpu.quantize.fidelity import compare

CPU = torch.device("cpu")


class _Candidate(NamedTuple):
    tokens: list[int]
    logits: list[torch.Tensor]  # after the prompt, and after each step


def reference(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


@torch.inference_mode()
def engine_logits(folder, tokens, prompt=8, device=CPU):
    decoder = load_decoder(folder, device)
    state, first = decoder.prefill(tokens[:prompt], 1, len(tokens))
    later = [decoder.step([state], [[token]])[0] for token in tokens[prompt:]]
    return torch.stack([first, *later]).cpu()


def assert_transformers_agrees_with_the_engine(artifact):
    tokens = held_out_tokens(artifact)[0, :48]
    with torch.no_grad():
        expected = reference(artifact)(tokens[None]).logits[0, 7:]
    agreement = compare(expected, engine_logits(artifact, tokens.tolist()))
    assert agreement.mean_kl < 1e-4
    assert agreement.top1_agreement > 0.95


@torch.inference_mode()
def assert_decodes_like(decoder, model, tolerance):
    """Batch two requests that share a prefix. Midway, the first one drops a candidate."""
    torch.manual_seed(1)
    long = torch.randint(4, 500, (277,)).tolist()
    short = [*long[:19], 3, 2, 3]
    states, running = [], []
    for prompt, count in ((long, 5), (short, 2)):
        state, logits = decoder.prefill(prompt, count, 12)
        states.append(state)
        running.append([_Candidate(list(prompt), [logits.clone()]) for _ in range(count)])
    candidates = [*running[0], *running[1]]

    for step in range(11):
        if step == 4:
            states[0].keep([0, 2, 3, 4])
            del running[0][1]
        batch = [*running[0], *running[1]]
        for candidate in batch:
            candidate.tokens.append(int(torch.randint(4, 500, ())))
        tokens = [[candidate.tokens[-1] for candidate in request] for request in running]
        for candidate, logits in zip(batch, decoder.step(states, tokens), strict=True):
            candidate.logits.append(logits.clone())

    # The reference is causal, so one forward pass returns a candidate's logits for every step.
    for candidate in candidates:
        expected = model(torch.tensor([candidate.tokens])).logits[0, -len(candidate.logits) :]
        torch.testing.assert_close(torch.stack(candidate.logits), expected, atol=tolerance, rtol=0)
