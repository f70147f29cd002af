"""Each release's home and backup still open with all their data, without access to the Hub."""

import json
import re
import tarfile
from pathlib import Path

import pytest

from tests.support.platform import Platform, paddock, until

RELEASED = Path(__file__).parents[1] / "released"
RELEASES = sorted(path.parent.name for path in RELEASED.glob("*/stored.tar.xz"))


def assert_holds(found, recorded, place):
    """All that was recorded is there, with its value. Fields may have been added."""
    if isinstance(recorded, dict):
        for key, value in recorded.items():
            assert key in found, f"{place} lacks {key}"
            assert_holds(found[key], value, f"{place}.{key}")
    elif isinstance(recorded, list):
        if place.endswith((".logs", "/keys")):  # A start adds to these.
            found = found[: len(recorded)]
        assert len(found) == len(recorded), place
        for number, pair in enumerate(zip(found, recorded, strict=True)):
            assert_holds(*pair, f"{place}[{number}]")
    elif re.search(r"(celo_interval\[0\]|\.outside\[\d+\]\.low)$", place):
        assert found <= recorded + 1e-6, place  # A new fit allows for a leader's luck.
    else:
        assert found == (pytest.approx(recorded) if type(recorded) is float else recorded), place


@pytest.mark.parametrize("origin", ["home", pytest.param("backup", marks=pytest.mark.slow)])
@pytest.mark.parametrize("release", RELEASES)
def test_all_data_is_intact_and_chats_work(release, origin, tmp_path, hub_server):
    with tarfile.open(RELEASED / release / "stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="tar")  # An adapter's folder holds links.
    seen = json.loads((tmp_path / "seen.json").read_text())
    home = tmp_path / ("home" if origin == "home" else "restored")
    if origin == "backup":
        restored = paddock("restore", tmp_path / "backup", home=home)
        assert restored.returncode == 0, restored.stderr

    platform = Platform(home, PADDOCK_HUB_ENDPOINT=hub_server.url).start()
    try:
        for flow in ("reconcile", "leaderboard"):
            assert platform.start_by_hand(flow)["type"] == "COMPLETED"
        for path, answer in seen["answers"].items():
            assert_holds(platform.http.get(path).raise_for_status().json(), answer, path)
        assert platform.http.get("/preferences").text == seen["preferences"]
        assert platform.client(seen["keys"]["revoked"]).get("/models/").status_code == 401
        again = platform.http.post("/votes/import?cluster=prompt", content=seen["votes_file"])
        assert again.json()["added"] == 0

        ada = platform.client(seen["keys"]["ada"])
        assert ada.post("/models/ada-plain_v2/redeploy").json()["status"] == "pending"
        for name, exchange in seen["chats"].items():
            until(lambda name=name: platform.chat(name).status_code != 503)
            reply = platform.chat(name, seed=1).raise_for_status().json()
            assert [reply["model_input"], reply["model_output"]] == exchange
        assert platform.decided("ada-plain_v2")["status"] == "deployed"
        assert platform.chat("ada-plain_v2", ada).status_code == 200
    finally:
        platform.stop()
