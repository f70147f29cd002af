import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from domain.chat.params import GenerationParams
from domain.errors import InvalidInput
from gpu.scoring.batches import MAX_BATCH_TOKENS, split
from gpu.scoring.reward import RewardModel
from tests.support.checkpoints import save_classifier


@pytest.mark.parametrize(
    ("lengths", "batches"),
    [
        ([], []),
        ([10, 10, 10, 10], [[0, 1, 2], [3]]),
        ([8, 10, 7], [[1, 0], [2]]),  # The last would be 30% padding.
        ([40, 0, 0], [[0], [1, 2]]),
    ],
)
def test_rows_of_similar_length_fill_a_batch(lengths, batches):
    assert list(split(lengths, max_tokens=30)) == batches


def test_no_spec_has_a_row_that_exceeds_a_batch():
    with pytest.raises(InvalidInput):
        GenerationParams.parse({"reward_max_token_input": MAX_BATCH_TOKENS + 1})


def test_concurrent_requests_stay_within_the_bound_and_get_their_own_rewards(tmp_path):
    reward = RewardModel(save_classifier(tmp_path))
    requests = [[[5 + n, 7 + row] * (90 + row) for row in range(48)] for n in range(3)]
    expected = [[reward.rewards([row])[0] for row in rows] for rows in requests]
    running = {}
    totals = []
    caches = []

    def before(_, inputs):
        running[threading.get_ident()] = inputs[0].numel()
        time.sleep(0.01)  # Let the other requests in, if they can.
        totals.append(sum(running.values()))

    def after(_, inputs, output):
        del running[threading.get_ident()]
        caches.append(output.past_key_values)

    reward.model.register_forward_pre_hook(before)
    reward.model.register_forward_hook(after)
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(reward.rewards, requests))
    assert found == [pytest.approx(each, abs=1e-4) for each in expected]
    assert MAX_BATCH_TOKENS / 2 < max(totals) <= MAX_BATCH_TOKENS
    assert set(caches) == {None}
