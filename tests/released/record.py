"""Records what a release offers and stores: `python -m tests.released.record OUT`.

Run it in a checkout of the release. The tests beside this file hold later code to its output.
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.released.surface import surface
from tests.support.adapters import save_adapter
from tests.support.checkpoints import save_classifier, save_model
from tests.support.hub_server import HubServer
from tests.support.platform import HELLO, Platform

GREEDY = {"temperature": 0, "max_output_tokens": 4}
VOTES = "model_a,model_b,winner,prompt\n" + "".join(
    f"ada-plain_v1,Outsider,{'model_a' if n % 3 else 'tie'},{n % 4}\n" for n in range(12)
)
NOT_STORED = ("services", "replicas", "ui", "paddock-tmp")


def publish_models(hub, folder):
    small = {"hidden_size": 32, "intermediate_size": 64}
    hub.publish("ada/plain", save_model(folder / "plain", **small))
    hub.publish("ada/packed", save_model(folder / "packed", seed=1, **small))
    hub.publish("ada/ranker", save_classifier(folder / "ranker"))
    save_adapter(folder / "adapter", folder / "plain")
    config = folder / "adapter/adapter_config.json"
    config.write_text(config.read_text().replace(str(folder / "plain"), "ada/plain"))
    hub.publish("ada/adapter", folder / "adapter")


def use(platform):
    """Gives the keys that were made."""
    keys = {name: platform.json("keys", "create", name) for name in ("ada", "revoked")}
    platform.json("keys", "revoke", keys["revoked"]["id"])
    ada = platform.client(keys["ada"]["key"])
    specs = [
        ("ada/plain", {}),
        ("ada/packed", {"quantization": "q4", "formatter": "chat_template"}),
        ("ada/adapter", {"quantization": "none", "reward_repo": "ada/ranker"}),
        ("ada/plain", {"formatter": "chatml"}),
        ("ada/plain", {"formatter": "llama3"}),
        ("ada/missing", {}),
    ]
    names = [platform.submit(repo, ada, GREEDY, **spec) for repo, spec in specs]
    statuses = [platform.settled(name)["status"] for name in names]
    assert statuses == ["deployed"] * 5 + ["failed"], statuses
    platform.json("blend", *names[:2])
    platform.settled("blend_v1")

    for number in range(12):
        battle = ada.post("/battles", json=HELLO | {"user_id": f"user {number % 3}"}).json()
        ballot = {"vote": ("a", "b", "tie", "both_bad")[number % 4]}
        ada.post(f"/battles/{battle['battle_id']}/vote", json=ballot).raise_for_status()
    assert platform.cli("import-votes", "-", "--cluster", "prompt", stdin=VOTES).returncode == 0
    ada.post(f"/feedback/{names[0]}", json=HELLO | {"thumbs_up": True}).raise_for_status()
    request = {"submissions": names[:2], "limit": 4, "judge_repo": "ada/ranker"}
    judging = platform.http.post("/comparisons", json=request).json()["id"]
    platform.start_by_hand("judge", judging_id=judging)
    platform.json("deactivate", names[3])
    platform.json("teardown", names[4])
    platform.start_by_hand("leaderboard")
    return {name: key["key"] for name, key in keys.items()}, judging


def observe(platform, judging):
    statuses = platform.http.get("/models/").json()
    paths = ["/models/", "/keys", "/leaderboard", "/judged_leaderboards", "/rankers"]
    paths += [f"/judgings/{judging}", f"/comparisons/{judging}"]
    for name in statuses:
        paths += [f"/models/{name}{part}" for part in ("", "/ratings", "/flagged")]
        paths.append(f"/feedback/{name}")
    deployed = [name for name, status in statuses.items() if status == "deployed"]
    chats = {name: platform.chat(name, seed=1).raise_for_status().json() for name in deployed}
    return {
        "answers": {path: platform.http.get(path).raise_for_status().json() for path in paths},
        "preferences": platform.http.get("/preferences").text,
        "chats": {name: [r["model_input"], r["model_output"]] for name, r in chats.items()},
    }


def main(out):
    out.mkdir(parents=True, exist_ok=True)
    (out / "surface.txt").write_text("".join(f"{line}\n" for line in sorted(surface())))
    with tempfile.TemporaryDirectory() as scratch, HubServer() as hub:
        folder = Path(scratch)
        publish_models(hub, folder)
        settings = {"PADDOCK_HUB_ENDPOINT": hub.url, "PADDOCK_RECONCILE_INTERVAL": "86400"}
        platform = Platform(folder / "home", PADDOCK_KL_LIMIT_Q4="10", **settings).start()
        try:
            keys, judging = use(platform)
            seen = observe(platform, judging) | {"keys": keys, "votes_file": VOTES}
            assert platform.cli("backup", folder / "backup").returncode == 0
        finally:
            platform.stop()
        (folder / "seen.json").write_text(json.dumps(seen))

        def stored(member):
            member.uname = member.gname = ""
            return None if Path(member.name).name in NOT_STORED else member

        with tarfile.open(out / "stored.tar.xz", "w:xz") as archive:
            for name in ("home", "backup", "seen.json"):
                archive.add(folder / name, name, filter=stored)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
