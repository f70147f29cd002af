import pytest
import torch

from domain.chat.params import GenerationParams
from gpu.engine.generation import Generation, GenerationRequest
from gpu.model.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(tiny)


def generate(tokenizer, scripts, stops, steps=40, **options):
    """Run a fake model that outputs `scripts`. Return the candidates and each step's batch size."""
    scripts = [tokenizer.encode(tokenizer.protect(script)) for script in scripts]
    params = GenerationParams(best_of=len(scripts), top_k=1, max_output_tokens=steps)
    generation = Generation(
        GenerationRequest(tokenizer.encode("Bot:"), params, stops, **options), tokenizer, {1}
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
    pieces = []
    [candidate], _ = generate(tokenizer, [script], stops, on_text=pieces.append)
    assert (candidate.text, candidate.finish) == (reply, "stop")
    assert "".join(pieces) == reply


def test_a_continuation_keeps_its_leading_space(tokenizer):
    [candidate], _ = generate(tokenizer, [" and then \n"], ["\n"], continues=True)
    assert candidate.text == " and then"


def test_several_candidates_are_not_streamed(tokenizer):
    pieces = []
    candidates, _ = generate(tokenizer, ["1\n", "2\n"], ["\n"], on_text=pieces.append)
    assert ([candidate.text for candidate in candidates], pieces) == (["1", "2"], [])


def first_token(tokenizer, prompt, likeliest, stops=(), **params):
    """Sample from two tokens: `likeliest`, and `z`, which is 150 times less likely."""
    [top, second] = tokenizer.encode(tokenizer.protect(f"{likeliest}z"))
    logits = torch.full((1, tokenizer.size), -100.0)
    logits[0, [top, second]] = torch.tensor([10.0, 5.0])
    params = GenerationParams(best_of=1, max_output_tokens=1, **params)
    generation = Generation(
        GenerationRequest(tokenizer.encode(prompt), params, list(stops), seed=0), tokenizer, {1}
    )
    generation.advance(logits)
    return generation.candidates()[0].text


@pytest.mark.parametrize(
    ("likeliest", "stops", "spared"),
    [
        ("\n", [], True),
        ("</s>", [], True),
        ("<|im_end|>", ["<|im_end|>"], True),
        ("<|im_end|>", [], False),
    ],
)
def test_xtc_spares_the_end_of_a_line_or_a_turn(tokenizer, likeliest, stops, spared):
    def sample(**params):
        return first_token(tokenizer, "1", likeliest, stops, xtc_threshold=0.001, **params)

    assert sample() == ""
    assert sample(xtc_probability=1) == ("" if spared else "z")


@pytest.mark.parametrize(("prompt", "reply"), [("12312", "z"), ("1*31*", "3")])
def test_dry_reads_the_prompt_and_its_breakers(tokenizer, prompt, reply):
    assert first_token(tokenizer, prompt, "3", temperature=0, dry_multiplier=6) == reply


def test_finished_candidates_leave_the_batch(tokenizer):
    candidates, sizes = generate(tokenizer, ["1\n", "12345678", "123\n"], ["\n"], steps=6)
    assert [(c.text, c.finish) for c in candidates] == [
        ("1", "stop"),
        ("123456", "length"),
        ("123", "stop"),
    ]
    assert sizes == [3, 3, 2, 2, 1, 1]
