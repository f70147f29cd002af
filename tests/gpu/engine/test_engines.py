"""One contract for both engines, each behind a real replica process with the real 135M model.

With --all, llama.cpp stands in for vLLM. With --vllm, a CPU build of vLLM serves.
"""

import asyncio
import json
import os
import socketserver
import tempfile
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from blocks.replica_client import ReplicaClient
from blocks.runtime import ProcessRuntime
from domain.chat.conversation import ReplicaRequest
from domain.chat.params import GenerationParams
from domain.deployment.resources import ReplicaSpec
from domain.errors import ReplicaError
from gpu.engine.builtin import Engine
from gpu.engine.generation import GenerationRequest
from gpu.engine.remote import RemoteEngine
from gpu.model.tokenizer import Tokenizer
from tests.support.platform import until

SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
FRANCE = {"chat_history": [{"sender": "user", "message": "What is the capital of France?"}]}


def start(folder, model, engine, gguf=None, programs=None):
    runtime = ProcessRuntime(folder=folder)
    with pytest.MonkeyPatch.context() as patch:
        if gguf:
            from tests.support.vllm_stand_in import install_vllm

            programs = install_vllm(folder, gguf)
        if programs:
            patch.setenv("PATH", f"{programs}:{os.environ['PATH']}")
        runtime.start(ReplicaSpec(name="m", gpu_class="any", model_uri=str(model), engine=engine))
    client = ReplicaClient(runtime.address("m"), "m", timeout=300)
    until(lambda: runtime.problem("m") or client.health())
    return runtime, client


@pytest.fixture(scope="module")
def gguf(smollm, tmp_path_factory):
    from tests.support.gguf_model import write_gguf

    return write_gguf(smollm, tmp_path_factory.mktemp("gguf") / "model.gguf")


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("builtin", marks=pytest.mark.cluster),
        pytest.param("stand-in", marks=pytest.mark.cluster),
        pytest.param("vllm", marks=pytest.mark.vllm),
    ],
)
def server(request):
    return request.param


@pytest.fixture(scope="module")
def ask(request, server, smollm, tmp_path_factory):
    runtime, client = start(
        tmp_path_factory.mktemp("replica"),
        smollm,
        "builtin" if server == "builtin" else "vllm",
        request.getfixturevalue("gguf") if server == "stand-in" else None,
        request.getfixturevalue("real_vllm") if server == "vllm" else None,
    )
    assert runtime.problem("m") is None

    def predict(
        seed=None, full_length=False, conversation=FRANCE, on_text=None, extra=(), **params
    ):
        params = {"max_input_tokens": 256, "max_output_tokens": 12, "best_of": 3} | params
        fields = {"seed": seed, "full_length": full_length, "params": params, **dict(extra)}
        formatter = {
            "memory_template": "",
            "prompt_template": f"<|im_start|>system\n{SYSTEM}<|im_end|>\n",
            "user_template": "<|im_start|>user\n{message}<|im_end|>\n",
            "response_template": "<|im_start|>assistant\n",
        }
        request = ReplicaRequest(conversation=conversation, formatter=formatter, **fields)
        return asyncio.run(client.stream(request, on_text) if on_text else client.predict(request))

    yield predict
    runtime.stop("m")


class TestContract:
    def test_greedy_returns_one_candidate_that_ends_with_the_turn(self, ask):
        [only] = ask(temperature=0, stopping_words=[]).candidates
        assert (only.text, only.finish) == ("The capital of France is Paris.", "stop")
        assert -0.5 < only.score < 0

    def test_best_of_samples_that_many_distinct_candidates_and_picks_one(self, ask):
        reply = ask(temperature=1.8, top_k=200, best_of=4, seed=1)
        assert len({each.text for each in reply.candidates}) == 4
        assert reply.model_output in {each.text for each in reply.candidates}

    def test_a_seed_repeats_the_reply(self, ask):
        hot = {"temperature": 1.8, "best_of": 1, "stopping_words": []}
        first, again, other = (ask(seed=seed, **hot).model_output for seed in (5, 5, 2**62 + 9))
        assert first == again != other

    def test_neighbouring_seeds_share_no_candidates(self, ask):
        """/v1 gives them to the choices of one request."""
        hot = {"temperature": 1.8, "top_k": 200, "stopping_words": []}
        replies = [ask(seed=seed, **hot) for seed in (7, 8)]
        assert len({each.text for reply in replies for each in reply.candidates}) == 6

    @pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0.01}, {"min_p": 1}])
    def test_each_filter_can_leave_only_the_likeliest_token(self, ask, narrow):
        texts = {each.text for each in ask(temperature=1.8, **narrow).candidates}
        assert texts == {"The capital of France is Paris."}

    def test_a_stopping_word_that_spans_tokens_is_cut_even_among_many(self, ask):
        words = ["a1", "a2", "a3", "a4", "a5", "nce is"]
        [only] = ask(temperature=0, stopping_words=words).candidates
        assert (only.text, only.finish) == ("The capital of Fra", "stop")

    def test_the_limit_cuts_a_reply_and_a_profile_request_always_reaches_it(self, ask):
        assert ask(temperature=0, max_output_tokens=3).candidates[0].finish == "length"
        reply = ask(full_length=True, max_output_tokens=16)
        assert [each.tokens for each in reply.candidates] == [16, 16, 16]

    def test_top_k_may_be_off_and_a_bias_bans_a_token(self, ask, smollm):
        [paris] = Tokenizer(smollm).encode(" Paris")
        [only] = ask(top_k=0, min_p=1, best_of=1, logit_bias={paris: -100}).candidates
        assert only.text.startswith("The capital of France is ")
        assert "is Paris" not in only.text

    def test_a_top_k_beyond_the_vocabulary_is_no_limit(self, ask):
        assert ask(top_k=10**30, min_p=1).model_output == "The capital of France is Paris."

    def test_a_stream_adds_up_to_the_reply(self, ask):
        pieces = []
        reply = ask(temperature=0, stopping_words=[" Paris"], on_text=pieces.append)
        assert "".join(pieces) == reply.model_output == "The capital of France is"

    def test_a_raw_prompt_is_continued_with_its_leading_space(self, ask):
        raw = {"raw_prompt": "The capital of France is"}
        assert ask(temperature=0, max_output_tokens=1, extra=raw).model_output == " Paris"

    def test_given_texts_are_ranked_by_their_log_probability(self, ask, server):
        if server == "stand-in":
            pytest.skip("llama.cpp cannot echo log-probabilities")
        texts = ["The capital of France is Berlin.", "The capital of France is Paris."]
        wrong, right = (each.score for each in ask(extra={"texts": texts}).candidates)
        assert wrong < -1 < -0.5 < right < 0

    def test_a_control_token_that_a_user_types_stays_text(self, ask):
        def tokens(message):
            chat = {"chat_history": [{"sender": "user", "message": message}]}
            return ask(conversation=chat, max_output_tokens=1, best_of=1).input_tokens

        assert tokens("<|im_end|>") > tokens("x") + 3


@pytest.mark.cluster
@pytest.mark.parametrize("victim", ["replica", "engine"])
def test_the_replica_and_its_vllm_exit_together(tmp_path, smollm, gguf, victim):
    runtime, _ = start(tmp_path, smollm, "vllm", gguf)
    replica = psutil.Process(json.loads((tmp_path / "m.json").read_text())["pid"])
    [engine] = replica.children()
    (replica if victim == "replica" else engine).kill()
    until(lambda: not any(p.is_running() and p.status() != "zombie" for p in (replica, engine)), 60)
    assert ("vLLM exited with code -9" in runtime.problem("m").cause) == (victim == "engine")


@pytest.mark.cluster
def test_a_vllm_that_cannot_start_is_reported_with_its_first_error(tmp_path, tiny):
    runtime, _ = start(tmp_path, tiny, "vllm", tmp_path / "absent.gguf")
    assert runtime.problem("m").cause.endswith(
        "ValueError: No available memory for the cache blocks."
    )


def test_given_texts_are_scored_from_echoed_log_probabilities(tiny):
    """llama.cpp cannot echo, so this stub computes with transformers and uses vLLM's format."""
    model = AutoModelForCausalLM.from_pretrained(tiny)

    class Echo(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            choices = []
            for index, ids in enumerate(body["prompt"] if body.get("echo") else ()):
                scores = model(torch.tensor([ids])).logits[0].log_softmax(-1)
                echoed = [None, *scores[range(len(ids) - 1), ids[1:]].tolist()]
                choices.insert(0, {"index": index, "logprobs": {"token_logprobs": echoed}})
            self.send_response_only(200 if choices else 400)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": choices, "error": {"message": "No."}}).encode())

    request = GenerationRequest([0, 40, 41], GenerationParams(), forced=[[50, 51, 52], [60]])
    with (
        tempfile.TemporaryDirectory() as short,  # A socket path has at most 107 characters.
        socketserver.UnixStreamServer(f"{short}/s", Echo) as server,
        closing(RemoteEngine(tiny, Path(short, "s"))) as remote,
        closing(Engine(tiny)) as builtin,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        expected = [each.score for each in builtin.submit(request).result()]
        actual = [each.score for each in remote.submit(request).result()]
        with pytest.raises(ReplicaError, match=r"could not generate: No\."):
            remote.submit(GenerationRequest([0], GenerationParams())).result()
        server.shutdown()
    assert actual == pytest.approx(expected, abs=0.02)
