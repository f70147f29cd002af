import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from domain.chat.conversation import Conversation, ReplicaRequest
from gpu.scoring.reward import RewardModel
from tests.support.checkpoints import save_classifier

TEXTS = ["I love it here.", "This is a dreadful, miserable place, and I hate it.", "Fine."]


def request(message="How is it?", **params):
    chat = Conversation(chat_history=[{"sender": "user", "message": message}])
    return ReplicaRequest(conversation=chat, params=params)


@torch.inference_mode()
def one_by_one(folder, prompt, logit, limit=256):
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, truncation_side="left")
    rows = (tokenizer.encode(f"{prompt} {t}", truncation=True, max_length=limit) for t in TEXTS)
    return [model(torch.tensor([row])).logits[0, logit].item() for row in rows]


@pytest.mark.parametrize(("labels", "logit"), [(1, 0), (2, 1)])
def test_a_decoder_without_a_pad_token_scores_a_batch_as_it_scores_each(tmp_path, labels, logit):
    prompt, scores = RewardModel(save_classifier(tmp_path, labels)).score(request(), TEXTS)
    assert scores == pytest.approx(one_by_one(tmp_path, prompt, logit), abs=1e-4)


def test_a_long_input_is_cut_from_the_left_so_that_candidates_still_differ(real):
    folder = real("cross-encoder/ms-marco-MiniLM-L6-v2")
    reward = RewardModel(folder)
    prompt, scores = reward.score(request("rain " * 2000, reward_max_token_input=64), TEXTS)
    assert len(set(scores)) == 3
    assert scores == pytest.approx(one_by_one(folder, prompt, 0, limit=64), abs=1e-3)
    # A limit above the model's context length is lowered to it.
    _, scores = reward.score(request("rain " * 2000, reward_max_token_input=4096), TEXTS)
    assert len(set(scores)) == 3
