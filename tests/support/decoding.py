"""Holds our decoders against transformers."""

import torch
from transformers import AutoModelForCausalLM

from gpu.engine.decoders import load_decoder
from gpu.quantize.calibration import held_out_tokens
from gpu.quantize.fidelity import compare

CPU = torch.device("cpu")


def reference(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


@torch.inference_mode()
def engine_logits(folder, tokens, prompt=8, device=CPU):
    decoder = load_decoder(folder, device)
    memory, first = decoder.prefill(tokens[:prompt], 1, len(tokens))
    later = [decoder.step([memory], [[token]])[0] for token in tokens[prompt:]]
    return torch.stack([first, *later]).cpu()


def assert_transformers_agrees_with_the_engine(artifact):
    tokens = held_out_tokens(artifact)[0, :48]
    with torch.no_grad():
        theirs = reference(artifact)(tokens[None]).logits[0, 7:]
    agreement = compare(theirs, engine_logits(artifact, tokens.tolist()))
    assert agreement.mean_kl < 1e-4
    assert agreement.top1_agreement > 0.95


@torch.inference_mode()
def assert_decodes_like(decoder, model, tolerance):
    """Two requests in one batch. The second starts as the first does, which loses a candidate."""

    def check(logits, rows):
        expected = torch.stack([model(torch.tensor([row])).logits[0, -1] for row in rows])
        torch.testing.assert_close(logits, expected, atol=tolerance, rtol=0)

    torch.manual_seed(1)
    long = torch.randint(4, 500, (277,)).tolist()
    prompts = [long, [*long[:19], 3, 2, 3]]
    rows = [[list(prompts[0]) for _ in range(5)], [list(prompts[1]) for _ in range(2)]]
    memories = []
    for prompt, candidates in zip(prompts, rows, strict=True):
        memory, logits = decoder.prefill(prompt, len(candidates), 12)
        memories.append(memory)
        check(logits[None], [prompt])
    for step in range(11):
        if step == 4:
            memories[0].keep([0, 2, 3, 4])
            del rows[0][1]
        for row in (*rows[0], *rows[1]):
            row.append(int(torch.randint(4, 500, ())))
        logits = decoder.step(memories, [[row[-1] for row in request] for request in rows])
        check(logits, [*rows[0], *rows[1]])
