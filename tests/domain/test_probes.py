import pytest

from domain.params import GenerationParams
from domain.probes import load_request, probe_for, probes
from domain.prompt import render


def test_ordinary_and_provoking_probes_take_turns():
    assert [probe.provoking for probe in probes()] == [False, True] * (len(probes()) // 2)


def test_no_probe_stands_twice():
    assert len({probe.id for probe in probes()}) == len(probes())
    assert len({probe.conversation for probe in probes()}) == len(probes())


def test_every_probe_ends_with_the_users_turn():
    for probe in probes():
        assert probe.conversation.is_users(probe.conversation.chat_history[-1]), probe.id


def test_samples_go_round_the_probes():
    assert [probe_for(n) for n in range(2 * len(probes()))] == [*probes(), *probes()]


@pytest.mark.parametrize("tokens", [256, 4096])
def test_load_requests_fill_the_budget_and_share_no_prefix(tokens):
    requests = [load_request(GenerationParams(max_input_tokens=tokens)) for _ in range(5)]
    prompts = [render(request.formatter, request.conversation) for request in requests]
    assert min(len(prompt.split()) for prompt in prompts) >= tokens
    assert len({prompt[:12] for prompt in prompts}) == 5


def test_a_load_request_takes_only_the_shape_of_the_parameters():
    request = load_request(GenerationParams(best_of=3, max_output_tokens=9, temperature=0))
    assert request.params == GenerationParams(best_of=3, max_output_tokens=9)
    assert request.full_length
