"""`paddock review`, `reviews` and `export`, with the real judge flow."""

import json
import re

import httpx2
import pytest

from tests.support.judge_server import JudgeServer


@pytest.fixture(scope="module")
def local(in_process):
    with JudgeServer() as judge:
        judge.decide = lambda first, _: f"It helps.\nVerdict: {'A' if 'Logged' in first else 'B'}"
        with in_process(PADDOCK_JUDGE_URL=judge.url, PADDOCK_JUDGE_MODEL="wise") as running:
            yield running


def vote_for_the_log(url):
    with httpx2.Client(follow_redirects=True, trust_env=False) as voter:
        page = voter.get(url)
        while action := re.search(r'class="ballot" method="post" action="([^"]+)"', page.text):
            form = {
                "csrf": re.search(r'name="csrf" value="(\w+)"', page.text)[1],
                "vote": re.search(r'Logged \d+\.</p>\s*<button [^>]*value="(\w+)"', page.text)[1],
            }
            page = voter.post(page.url.join(action[1]), data=form)


def test_from_a_log_to_votes_and_exports(local, tiny, tmp_path):
    name = local.submit(tiny, quantization="none", evaluations=[])
    local.settled(name)
    log = tmp_path / "log.jsonl"
    turns = [[("user", f"Question {n}?"), ("assistant", f"Logged {n}.")] for n in range(10)]
    rows = [{"messages": [{"role": r, "content": c} for r, c in each]} for each in turns]
    log.write_text("\n".join(map(json.dumps, rows)))
    command = ("review", name, "logged", "--conversations", log)

    review = local.json(*command, "--votes", "2")
    assert (review["pairs"], review["votes_per_pair"]) == (10, 2)
    for _ in range(2):
        vote_for_the_log(review["url"])

    again = local.cli(*command)
    assert review["url"] in again.stdout
    assert f"People prefer logged to {name}." in again.stdout
    assert re.search(r"Same vote +100% \(\d+% to 100%\) +100%", again.stdout)
    assert "only on this machine" in again.stderr
    assert [each["id"] for each in local.json("reviews")] == [review["id"]]

    def exported(*options):
        return [json.loads(line) for line in local.cli("export", *options).stdout.splitlines()]

    judged = exported("--judged")
    assert len(judged) == len(exported(name, "--judged")) == 10
    assert {(row["chosen_submission"], row["reason"]) for row in judged} == {
        ("logged", "It helps.")
    }
    assert len(exported("--review", review["id"])) == 20
    assert exported() == []

    assert local.json("reviews", review["id"], "--close")["url"] is None
    assert httpx2.get(review["url"], trust_env=False).status_code == 404


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (("review", "a", "b", "--votes", "0"), "votes_per_pair"),
        (("reviews", "--close"), "Name the review"),
        (("reviews", "../keys"), "is not a review id"),
        (("reviews", "abc"), "There is no review 'abc'"),
        (("export", "--review", "abc", "--judged"), "cannot be combined"),
    ],
)
def test_a_wrong_command_names_the_cause(local, command, cause):
    done = local.cli(*command)
    assert (done.returncode, cause in done.stderr) == (1, True)
