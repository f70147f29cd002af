"""Specs with long prompts, long replies and role-play samplers, from submission to profile."""

from domain.chat.params import GenerationParams
from services.evaluation.profiles import full_length_request
from tests.support.checkpoints import save_model

ROLE_PLAY = {"top_k": 0, "repetition_penalty": 1.1, "dry_multiplier": 0.8, "xtc_probability": 0.5}


def test_a_long_spec_is_deployed_and_profiled_and_reads_its_whole_prompt(local, tmp_path):
    model = save_model(tmp_path, max_position_embeddings=8192)
    name = local.submit(model, params=ROLE_PLAY | {"max_input_tokens": 6000})
    info = local.settled(name)
    assert {run["outcome"] for run in info["runs"]} == {"completed"}
    chat = {"chat_history": [{"sender": "user", "message": "The tide is in. " * 60}] * 30}
    reply = local.http.post(f"/models/{name}/chat", json=chat).raise_for_status().json()
    assert 5900 < reply["input_tokens"] <= 6000


def test_a_bias_for_a_token_that_the_model_lacks_fails_the_deploy_with_its_cause(local, tiny):
    name = local.submit(tiny, params={"logit_bias": {"99999": -100}})
    assert "logit_bias names the token 99999" in local.settled(name)["failure"]["cause"]


def test_a_profiles_request_fills_the_longest_prompt():
    params = GenerationParams(max_input_tokens=32_768, thinking=True)
    request = full_length_request(params)
    assert request.params == params
    assert sum(len(each.message.split()) for each in request.conversation.chat_history) > 32_768
