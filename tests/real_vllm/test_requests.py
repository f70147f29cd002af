"""The requests that the remote engine sends, through the official wheel's validation."""

import json
import socketserver
import tempfile
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

from domain.chat.params import GREEDY_BELOW, MAX_OUTPUT_TOKENS, GenerationParams
from domain.deployment.engines import VLLM_MAX_BIASES, check_engine_supports
from domain.errors import InvalidInput, ReplicaError
from gpu.engine.generation import GenerationRequest
from gpu.engine.remote import RemoteEngine
from tests.support.checkpoints import edit_config, save_model
from tests.support.vllm_builds import Refused, flags_for

pytestmark = pytest.mark.vllm

CONTEXT = 2 * MAX_OUTPUT_TOKENS
LIMITS = {
    "temperature": [0.01, 2],
    "top_p": [1e-30, 1],
    "min_p": [0, 1],
    "top_k": [-1, 0, 1],
    "presence_penalty": [-2, 2],
    "frequency_penalty": [-2, 2],
    "repetition_penalty": [0.01, 10],
}


def biases(count):
    return {token: 100 if token % 2 else -100 for token in range(count)}


@contextmanager
def recording(model):
    """Yields a function from a request to the body that the engine posts for it."""
    bodies = []

    class Record(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response_only(503)
            self.end_headers()

    def body_of(request):
        with pytest.raises(ReplicaError, match="503"):
            engine.submit(request).result()
        return bodies.pop()

    with (
        tempfile.TemporaryDirectory() as short,
        socketserver.UnixStreamServer(f"{short}/s", Record) as server,
        closing(RemoteEngine(model, Path(short, "s"))) as engine,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield body_of
        server.shutdown()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_model(folder, vocab_size=2048, max_position_embeddings=CONTEXT)
    words = {"content": "", "special": False, "normalized": False}
    added = [words | {"id": token, "content": f"<{token}>"} for token in range(512, 2048)]
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    flags = {"single_word": False, "lstrip": False, "rstrip": False}
    tokenizer["added_tokens"] += [each | flags for each in added]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return edit_config(folder, eos_token_id=[1, 3, 50_256])  # as if left over from another model


@pytest.fixture(scope="module")
def body_of(model):
    with recording(model) as found:
        yield found


@pytest.fixture(scope="module")
def received(official, model, body_of):
    """The sampling parameters that vLLM's engine gets for a request."""

    def ask(params=(), prompt=(0, 40), **fields):
        params = GenerationParams(**dict(params))
        check_engine_supports("vllm", params)
        body = body_of(GenerationRequest(list(prompt), params, **fields))
        return official("complete", flags=flags_for(model), body=body)[0]

    return ask


@pytest.mark.parametrize(("name", "value"), [(k, v) for k, each in LIMITS.items() for v in each])
def test_each_sampler_arrives_unchanged_at_its_limits(received, name, value):
    assert received({name: value})[name] == value


def test_no_sampler_is_left_out_of_those_limits():
    refused = {name for name in GenerationParams.model_fields if name.startswith(("dry_", "xtc_"))}
    tested_below = {"logit_bias", "stopping_words", "best_of", "max_output_tokens"}
    not_sent = {"max_input_tokens", "thinking", "max_thinking_tokens", "reward_max_token_input"}
    assert set(GenerationParams.model_fields) == {*LIMITS, *refused, *tested_below, *not_sent}


@pytest.mark.parametrize("temperature", [0, GREEDY_BELOW / 2, GREEDY_BELOW])
def test_vllm_takes_as_many_candidates_as_we_ask_for_near_greedy(received, temperature):
    found = received({"temperature": temperature, "best_of": 16})
    assert found["n"] == (1 if temperature < GREEDY_BELOW else 16)


def test_the_largest_request_is_taken_whole(received):
    words = [f"{index:é<200}" for index in range(120)]  # the spec's, and the template's turn ends
    params = {
        "best_of": 16,
        "max_output_tokens": MAX_OUTPUT_TOKENS,
        "top_k": 10**30,
        "logit_bias": biases(VLLM_MAX_BIASES - 1),
    }
    prompt = [40] * (CONTEXT - MAX_OUTPUT_TOKENS)
    found = received(params, prompt, stopping_words=words, seed=2**63 - 1)
    assert (found["n"], found["max_tokens"], found["stop"]) == (16, MAX_OUTPUT_TOKENS, words)
    assert found["logit_bias"] == {str(k): v for k, v in params["logit_bias"].items()}
    assert found["top_k"] == 2048


@pytest.mark.parametrize("seed", [-1, 0, 10**30])
def test_every_seed_is_a_seed_to_vllm(received, seed):
    assert received(seed=seed)["seed"] is not None  # To vLLM itself, -1 is none.


def test_only_a_profile_request_ignores_the_end_tokens(received):
    assert {1, 3} <= set(received()["stop_token_ids"])
    profile = received(full_length=True, stopping_words=["\n"])
    assert (profile["ignore_eos"], profile["stop"], profile["stop_token_ids"]) == (True, [], [])


def test_a_stream_is_taken(received):
    assert received({"best_of": 1}, on_text=print)["output_kind"] == "RequestOutputKind.DELTA"


@pytest.mark.parametrize("length", [2, CONTEXT - 3])
def test_given_texts_are_scored_even_if_they_fill_the_context(received, length):
    assert received(prompt=[40] * length, forced=[[50, 51, 52], [60]])["prompt_logprobs"] == 1


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"temperature": 2.01}, "temperature must be"),
        ({"logit_bias": biases(VLLM_MAX_BIASES + 1)}, "Too many logit biases"),
        ({"dry_multiplier": 0.8}, "would ignore"),
        ({"xtc_probability": 0.5}, "would ignore"),
    ],
)
def test_what_we_refuse_vllm_cannot_do(official, model, fields, error):
    with pytest.raises(InvalidInput):
        check_engine_supports("vllm", GenerationParams().model_copy(update=fields))
    with pytest.raises(Refused, match=error):
        official("complete", flags=flags_for(model), body={"prompt": [0], **fields})
