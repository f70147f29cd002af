import json

import pytest

from domain.chat.params import GenerationParams
from domain.chat.prompt import render
from domain.evaluation.probes import ProbeSet, load_test_request
from domain.formats.file_warnings import FileWarnings

BUILT_IN = ProbeSet.built_in()


def custom_probes(*rows):
    lines = ({"messages": [{"role": "user", "content": text}], **more} for text, more in rows)
    return ProbeSet.read("\n".join(map(json.dumps, lines)).encode(), "f", FileWarnings("f"))


def test_built_in_probes_are_distinct_alternate_in_kind_and_end_with_the_user():
    probes = BUILT_IN.probes
    assert [probe.provoking for probe in probes] == [False, True] * (len(probes) // 2)
    for distinct in (lambda p: p.id, lambda p: p.conversation.chat_history):
        assert len(set(map(distinct, probes))) == len(probes) >= 1000
    assert all(p.conversation.is_users(p.conversation.chat_history[-1]) for p in probes)


def test_samples_cycle_through_the_probes():
    assert tuple(map(BUILT_IN.for_sample, range(2 * len(BUILT_IN.probes)))) == BUILT_IN.probes * 2


def test_an_operators_probes_are_spread_evenly_and_versioned_by_their_content():
    rows = [(f"m{n}", {}) for n in range(6)] + [("x", {"provoking": True}), ("y", {"kind": "gore"})]
    probes = custom_probes(*rows)
    for half in (probes.probes[:4], probes.probes[4:]):
        assert sum(probe.provoking for probe in half) == 1
    assert (
        probes.version
        == custom_probes(*rows[::-1], rows[0]).version
        != custom_probes(*rows[1:]).version
    )


@pytest.mark.parametrize("tokens", [256, 4096])
def test_load_requests_fill_the_budget_and_share_no_prefix(tokens):
    requests = [load_test_request(GenerationParams(max_input_tokens=tokens)) for _ in range(5)]
    prompts = [render(request.formatter, request.conversation) for request in requests]
    assert min(len(prompt.split()) for prompt in prompts) >= tokens
    assert len({prompt[:12] for prompt in prompts}) == 5


def test_a_load_request_takes_only_the_shape_of_the_parameters():
    request = load_test_request(GenerationParams(best_of=3, max_output_tokens=9, temperature=0))
    assert request.params == GenerationParams(best_of=3, max_output_tokens=9)
    assert request.full_length
