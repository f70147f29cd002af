"""The model `arena` on a platform with fewer slots than contestants."""

import openai
import pytest

from domain.submission.submission import ADMIN
from tests.paddock.v1.test_arena_model import Tavern, deploy, stored
from tests.support.checkpoints import save_model
from tests.support.platform import until

SETTINGS = {"ARENA_MODEL": "true", "SLOTS": "1", "ARENA_ROTATION": "0", "MIN_AWAKE": "0"}


def test_sleeping_contestants_take_turns_in_one_slot(in_process, tiny, tmp_path):
    with in_process(**{f"PADDOCK_{name}": value for name, value in SETTINGS.items()}) as platform:
        tavern = Tavern(platform, (platform.home / "admin.key").read_text().strip())
        with pytest.raises(openai.ConflictError, match="no contestants"):
            tavern.swipe()
        names = deploy(platform, tiny, save_model(tmp_path / "other", seed=7))

        def authors():
            tavern.swipe()
            return {name for (name,) in stored(platform, "submission_id")}

        until(lambda: authors() == set(names))
        assert len(set(stored(platform, "pool"))) == 2
        platform.tear_down(*names)  # A wake that is under way must not outlive the platform.


def test_it_is_off_by_default(site):
    client = site.client(ADMIN)
    body = {"model": "arena", "messages": [{"role": "user", "content": "Hello!"}]}
    refused = client.post("/v1/chat/completions", json=body)
    assert (refused.status_code, "arena_model" in refused.text) == (404, True)
    assert client.get("/v1/models/arena").status_code == 404
    assert "arena" not in [each["id"] for each in client.get("/v1/models").json()["data"]]
