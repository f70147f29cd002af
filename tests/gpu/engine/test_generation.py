import pytest
import torch

from domain.chat.params import GenerationParams
from gpu.engine.generation import Generation, GenerationRequest
from gpu.model.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(tiny)


def generate(tokenizer, scripts, stops, steps=40):
    """Run a fake model that outputs `scripts`. Return the candidates and each step's batch size."""
    scripts = [tokenizer.encode(tokenizer.protect(script)) for script in scripts]
    params = GenerationParams(best_of=len(scripts), top_k=1, max_output_tokens=steps)
    generation = Generation(
        GenerationRequest(tokenizer.encode("Bot:"), params, stops), tokenizer, {1}
    )
    sizes = []
    while scripts:
        sizes.append(len(scripts))
        logits = torch.eye(tokenizer.size)[[script.pop(0) for script in scripts]]
        scripts = [scripts[row] for row in generation.advance(logits)]
    return generation.candidates(), sizes


@pytest.mark.parametrize(
    ("script", "stops", "reply"),
    [
        (" Hello.\nYou: hi", ["\n"], "Hello."),
        (" Hello. You: hi", ["You:"], "Hello."),
        (" Hello.<|im_end|> more", ["<|im_end|>"], "Hello."),
        (" Hello.</s> more", [], "Hello."),
        (" Hello.</s> more", [".</s>"], "Hello"),
        (" Hel<|im_start|>lo\n", ["\n"], "Hello"),
        (" Café ☕ time\n", ["☕"], "Café"),
        ("\nHello", ["\n"], ""),
    ],
)
def test_a_reply_ends_before_its_stopping_word(tokenizer, script, stops, reply):
    [candidate], _ = generate(tokenizer, [script], stops)
    assert (candidate.text, candidate.finish) == (reply, "stop")


def test_finished_candidates_leave_the_batch(tokenizer):
    candidates, sizes = generate(tokenizer, ["1\n", "12345678", "123\n"], ["\n"], steps=6)
    assert [(c.text, c.finish) for c in candidates] == [
        ("1", "stop"),
        ("123456", "length"),
        ("123", "stop"),
    ]
    assert sizes == [3, 3, 2, 2, 1, 1]
