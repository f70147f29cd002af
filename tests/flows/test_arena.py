"""Battles, the `leaderboard` flow, retirement and blends."""

import csv
import io
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from tests.support.checkpoints import save_classifier, save_model
from tests.support.platform import HELLO, until

SETTINGS = {
    "PADDOCK_LEADERBOARD_INTERVAL": "2",
    "PADDOCK_ELIGIBLE_OUTPUT_TOKENS": "8",
    "PADDOCK_RETIRE_KEEP": "2",
    "PADDOCK_RETIRE_MIN_BATTLES": "20",
    "PADDOCK_RETIRE_GRACE": "1",
    "PADDOCK_SLOTS": "4",
}


@pytest.fixture(scope="module")
def arena(in_process):
    with in_process(**SETTINGS) as running:
        yield running


@pytest.fixture(scope="module")
def rivals(arena, tiny, tmp_path_factory):
    """Three greedy submissions, recognizable by their replies. The first two share a replica."""
    assert arena.http.post("/battles", json=HELLO).status_code == 409
    other = save_model(tmp_path_factory.mktemp("other"), seed=7)
    specs = [(tiny, "default"), (tiny, "chatml"), (other, "default")]
    names = [
        arena.submit(model, params={"temperature": 0}, quantization="none", formatter=formatter)
        for model, formatter in specs
    ]
    assert [arena.settled(name)["status"] for name in names] == ["deployed"] * 3
    return names


def says(arena, name, **fields):
    return arena.chat(name, **fields).raise_for_status().json()["model_output"]


def battle(client, **fields):
    return client.post("/battles", json=fields).raise_for_status().json()


def vote(client, opened, label):
    return client.post(f"/battles/{opened['battle_id']}/vote", json={"vote": label})


def board(arena, **filters):
    return arena.http.get("/latest_leaderboard", params=filters).raise_for_status().json()


def test_a_battle_is_blind_until_its_one_vote_and_goes_on_from_the_chosen_reply(arena, rivals):
    app = arena.developer("app")
    opened = battle(app, **HELLO, user_id="someone@example.org")
    assert opened.keys() == {"battle_id", "reply_a", "reply_b"}
    next_turn = {"after": opened["battle_id"], "message": "Go on."}
    assert app.post("/battles", json=next_turn).status_code == 409
    assert vote(arena.http, opened, "tie").status_code == 404
    assert vote(app, opened, "left").status_code == 422

    shown = vote(app, opened, "b").json()
    assert [says(arena, shown[f"submission_{side}"]) for side in "ab"] == [
        opened[f"reply_{side}"] for side in "ab"
    ]
    assert [vote(app, opened, label).status_code for label in "ba"] == [200, 409]

    second = vote(app, battle(app, **next_turn), "both_bad").json()
    turns = [("Bot", opened["reply_b"]), ("user", "Go on.")]
    history = HELLO["chat_history"] + [{"sender": who, "message": text} for who, text in turns]
    assert says(arena, second["submission_a"], chat_history=history) == second["reply_a"]


def test_a_battle_says_what_was_truncated_only_after_the_vote(arena, rivals):
    long = {"chat_history": HELLO["chat_history"] * 400}
    opened = battle(arena.http, **long)
    assert opened.keys() == {"battle_id", "reply_a", "reply_b"}
    shown = vote(arena.http, opened, "tie").json()
    for side in "ab":
        lost = arena.chat(shown[f"submission_{side}"], **long).json()["truncated"]
        assert lost["messages"] > 0
        assert shown[f"truncated_{side}"] == lost


def test_a_battle_is_discarded_when_a_replica_fails(arena, rivals):
    entries = [json.loads(path.read_text()) for path in arena.home.glob("replicas/replica-*.json")]
    ours = arena.listening_on(*(entry["port"] for entry in entries))
    until(lambda: not any(each["users"] for each in arena.http.get("/slots").json()["holders"]))
    for replica in ours:
        replica.suspend()
    with ThreadPoolExecutor(1) as pool:
        opening = pool.submit(arena.http.post, "/battles", json=HELLO)
        until(lambda: any(each["users"] for each in arena.http.get("/slots").json()["holders"]))
        for replica in ours:
            with suppress(psutil.NoSuchProcess):
                replica.kill()
        assert (opening.result().status_code, "void" in opening.result().text) == (502, True)
    for name in rivals:
        until(lambda name=name: arena.chat(name).is_success)


def test_blends_chat_get_a_score_and_outlive_their_members(arena, rivals, tiny, tmp_path):
    member = arena.submit(tiny, params={"temperature": 0}, quantization="none", formatter="llama3")
    arena.decided(member)
    members = [member, rivals[2]]
    replies = {says(arena, name) for name in members}
    stranger = arena.developer("eve").post("/models/submit_blend", json=members)
    assert stranger.status_code == 403

    plain = arena.http.post("/models/submit_blend", json=members).json()["submission_id"]
    spec = json.dumps({"reward_repo": str(save_classifier(tmp_path))})
    done = arena.cli("blend", *members, "--reward", "--spec", "-", stdin=spec)
    assert (done.stdout, plain) == ("reward-blend_v1 is deployed\n", "blend_v1")
    for name in (plain, "reward-blend_v1"):
        info = arena.settled(name)
        assert (info["ranking_group"], info["submissions"]) == ("blended", members)
        assert (info["family_friendly"]["samples"], info["ineligible_reason"]) == (8, None)
    assert arena.http.post("/models/submit_blend", json=[plain, member]).status_code == 422
    assert "Members" in arena.cli("show", plain).stdout

    arena.tear_down(member)
    assert {says(arena, plain, seed=seed) for seed in range(12)} == replies
    ranked = arena.chat("reward-blend_v1").json()
    assert {each["text"] for each in ranked["candidates"]} == replies
    assert ranked["model_output"] == max(ranked["candidates"], key=lambda c: c["score"])["text"]

    def met():
        shown = vote(arena.http, battle(arena.http, **HELLO), "tie").json()
        return "reward-blend_v1" in (shown["submission_a"], shown["submission_b"])

    until(met)
    arena.tear_down(plain, "reward-blend_v1")
    assert len(arena.replicas()) == 2


def test_fifty_voters_lose_no_vote_and_the_leaderboard_retires_the_loser(arena, rivals):
    *_, loser = rivals
    arena.json("pin", loser)
    signature, app = says(arena, loser), arena.developer("crowd")

    def voter(number):
        for turn in range(3):
            opened = battle(
                app, **HELLO, user_id=f"user {number}", conversation_id=f"{number}.{turn}"
            )
            label = {opened["reply_a"]: "b", opened["reply_b"]: "a"}.get(signature, "tie")
            with ThreadPoolExecutor(2) as twice:
                sent = [twice.submit(vote, app, opened, label) for _ in range(2)]
                assert [each.result().status_code for each in sent] == [200, 200]

    assert arena.start_by_hand("leaderboard")["type"] == "COMPLETED"
    before = board(arena)["votes"]
    with ThreadPoolExecutor(50) as pool:
        list(pool.map(voter, range(50)))
    until(lambda: board(arena)["votes"] >= before + 150)
    rows = {row["submission_id"]: row for row in arena.json("leaderboard")["leaderboard_rows"]}
    assert sum(row["num_battles"] for row in rows.values()) == 2 * (before + 150)
    assert rows[loser]["celo_interval"][1] < rows[rivals[0]]["celo_interval"][0]
    assert rows[loser]["status"] == "deployed"

    arena.json("alias", "production", loser)  # An admin's alias protects it as the pin did.
    arena.json("pin", "production", "--off")
    arena.start_by_hand("leaderboard")
    assert arena.info(loser)["status"] == "deployed"
    assert "[production]" in arena.cli("leaderboard").stdout

    arena.json("alias", "production", "--remove")
    until(lambda: arena.info(loser)["status"] == "torndown")
    info = arena.settled(loser)
    assert [(step["status"], step["actor"]) for step in info["history"][-2:]] == [
        ("inactive", "leaderboard"),
        ("torndown", "leaderboard"),
    ]
    assert "standard errors below" in arena.log(loser)
    assert (info["ineligible_reason"], len(arena.replicas())) == (None, 1)
    assert arena.http.get(f"/models/{loser}/ratings").json()[-1]["battles"] == info["num_battles"]
    assert loser in [row["name"] for row in arena.prefect.tables["leaderboard"]]
    assert len(board(arena, size="-1M")["leaderboard_rows"]) == 4

    exported = arena.cli("export", loser).stdout
    lost = [
        row for row in map(json.loads, exported.splitlines()) if row["chosen_submission"] != loser
    ]
    assert len(lost) > 20
    assert {row["rejected"].strip() for row in lost} == {signature}
    assert "user 1" not in exported
    table = arena.http.get(f"/models/{loser}/preferences?format=csv").content.decode("utf-8-sig")
    assert len(list(csv.DictReader(io.StringIO(table, newline="")))) == len(exported.splitlines())


def test_an_import_is_all_or_nothing_and_counts_once(arena, rivals):
    good = "model_a,model_b,winner\n" + f"{rivals[0]},Outsider,model_a\n" * 3
    for bad, cause in ((f"{rivals[0]},x,maybe", "winner is"), ("nobody_v9,x,tie", "there is no")):
        refused = arena.cli("import-votes", "-", stdin=good + bad)
        assert (refused.returncode, f"line 5: {cause}" in refused.stderr) == (1, True)
    results = [
        json.loads(arena.cli("import-votes", "-", "--json", stdin=good).stdout) for _ in "12"
    ]
    assert [(each["added"], each["known"]) for each in results] == [(3, 0), (0, 3)]
    arena.start_by_hand("leaderboard")
    [outsider] = board(arena)["outside"]
    assert (outsider["name"], outsider["battles"]) == ("Outsider", 3)


def test_a_large_file_of_votes_is_imported_whole_or_refused_by_line(arena):
    def send(content):
        return arena.http.post("/votes/import", content=content)

    rows = "model_a,model_b,winner\n" + f"{'x' * 200},y,model_a\n" * 6000
    refused = send(rows + "x,y,maybe")
    assert (refused.status_code, "line 6002" in refused.text) == (422, True)
    assert send(rows).json()["added"] == 6000
