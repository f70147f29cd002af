"""Files and OpenAI's messages at every door: the CLI, the API and the console."""

import json
import os
import re

import pytest

from domain.chat.conversation import Conversation
from domain.errors import InvalidInput
from domain.evaluation import judge_prompt
from domain.evaluation.comparison import Comparison
from domain.evaluation.exchange import Exchange
from domain.evaluation.preferences import read_pairs
from domain.formats.conversation_file import read_conversations
from domain.formats.file_warnings import FileWarnings
from domain.submission.submission import ADMIN
from paddock.api.schemas.conversations import ChatRequest
from paddock.cli.options import load_conversations
from paddock.report import comparison_report
from tests.support.files import CARD, card_with, encoded, json_lines, parquet, png, said, text_chunk
from tests.support.in_process import ADA, FakeReplica

CARD_PNG = png(text_chunk(encoded(CARD)))
PAIR = ["old-model_v1", "old-model_v2"]
GROUP = [
    {"role": "system", "content": "Be kind."},
    {"role": "assistant", "name": "Odo", "content": "I bake."},
    {"role": "assistant", "name": "Maren", "content": "I keep the light."},
    {"role": "user", "content": "Who bakes?"},
    {"role": "system", "content": "Be brief."},
]
[GROUP_CHAT] = read_conversations(json_lines({"messages": GROUP}), "group").conversations
ONE_WITHOUT_A_USER = [
    {"messages": said("Is the lamp lit?")},
    {"messages": said("Good evening.", first="assistant")},
    {"messages": said("Any ships tonight?")},
]


def test_a_folder_is_read_and_its_other_files_are_reported(tmp_path, capsys):
    (tmp_path / "a.png").write_bytes(CARD_PNG)
    (tmp_path / "a.json").write_text(json.dumps(CARD))
    (tmp_path / "b.yaml").write_text("name: Odo\ncontext: He bakes.\ngreeting: Bread?\n")
    (tmp_path / "rows.jsonl").write_bytes(json_lines(*ONE_WITHOUT_A_USER))
    (tmp_path / "notes.txt").write_text("My cards")
    (tmp_path / "photo.png").write_bytes(png())
    (tmp_path / "sprites").mkdir()
    names = [chat.bot_name for chat in load_conversations(tmp_path)]
    assert names == ["Maren"] * 5 + ["Odo"] * 5 + ["Bot"] * 2
    warnings = capsys.readouterr().err
    for reported in ("notes.txt", "photo.png", "sprites", "rows.jsonl, line 2", "5 duplicate"):
        assert reported in warnings
    with pytest.raises(InvalidInput, match="contains no conversations"):
        load_conversations(tmp_path / "sprites")


def test_the_api_reads_a_file_as_the_cli_does(site):
    client = site.client(ADA)
    for content in (CARD_PNG, parquet(ONE_WITHOUT_A_USER)):
        read = client.post("/conversations/read?name=f", content=content).json()
        chats = [Conversation(**each) for each in read["conversations"]]
        assert (chats, read["warnings"]) == read_conversations(content, "f")


def test_a_card_cannot_multiply_beyond_the_upload_limit(site):
    card = card_with(description="x" * 10_000, alternate_greetings=list("abcdefghij"))
    client = site.with_settings(max_upload_mb=1.6).client(ADA)
    response = client.post("/conversations/read", content=json.dumps(card))
    assert (response.status_code, "more than 0.1 MB" in response.text) == (422, True)


@pytest.mark.parametrize("route", ["/comparisons", "/judgings"])
def test_a_judge_run_takes_any_record_and_returns_the_warnings(site, route):
    records = [{"messages": GROUP}, ONE_WITHOUT_A_USER[1], GROUP_CHAT.model_dump(), CARD]
    body = {"submissions": PAIR, "conversations": records}
    started = site.client(ADA).post(route, json=body).raise_for_status().json()
    runs = site.context.ledger.judge_runs
    stored = list(runs.conversations(runs.get(started["id"])).values())
    assert stored == [GROUP_CHAT, *read_conversations(CARD_PNG, "card").conversations]
    assert started["warnings"] == [
        "Skipped conversations, item 2: there is no user message to reply to.",
        "conversations: dropped 1 duplicate conversation.",
    ]


def test_a_prompt_of_messages_is_not_taken_for_our_own_format(site):
    body = {"submissions": PAIR, "conversations": [{"prompt": GROUP}]}
    started = site.client(ADA).post("/comparisons", json=body).raise_for_status().json()
    runs = site.context.ledger.judge_runs
    assert list(runs.conversations(runs.get(started["id"])).values()) == [GROUP_CHAT]


def test_a_typo_in_our_own_format_still_refuses_the_request(site):
    body = {"submissions": PAIR, "conversations": [CARD, {"chat_history": [], "memroy": ""}]}
    response = site.client(ADA).post("/comparisons", json=body)
    assert "conversations.1: unknown key 'memroy'" in response.text


def test_a_battle_takes_messages_and_its_csv_export_reads_back(site, monkeypatch):
    async def predict(self, request, answer=FakeReplica.predict):
        return (await answer(self, request)).model_copy(update={"model_output": replies.pop()})

    replies = ["- Sure.", "'=1"]
    monkeypatch.setattr(FakeReplica, "predict", predict)
    client = site.client(ADMIN)
    battle = client.post("/battles", json={"messages": GROUP}).raise_for_status().json()
    client.post(f"/battles/{battle['battle_id']}/vote", json={"vote": "a"})
    assert site.context.ledger.arena.battle(battle["battle_id"], "admin").conversation == GROUP_CHAT
    as_csv, as_json = (client.get(f"/preferences?format={kind}") for kind in ("csv", "jsonl"))
    pairs = read_pairs(as_csv.content, "f", FileWarnings("f"))
    assert pairs == read_pairs(as_json.content, "f", FileWarnings("f"))
    assert {pairs[-1].chosen, pairs[-1].rejected} == {"- Sure.", "'=1"}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"messages": GROUP, "chat_history": []}, "either messages or chat_history"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "message 1 is from 'tool'"),
        ({"messages": GROUP[:3], "continue_final_message": True}, "compares new replies"),
        ({"messages": GROUP, "after": "b", "message": "Hi"}, "comes from that battle"),
    ],
)
def test_messages_that_cannot_be_used_are_refused_with_the_cause(site, body, cause):
    response = site.client(ADA).post("/battles", json=body)
    assert (response.status_code, cause in response.text) == (422, True)


def test_a_chat_takes_messages(site):
    client = site.client(ADA)
    replies = [
        client.post(f"/models/{PAIR[0]}/chat", json=body).raise_for_status().json()
        for body in ({"messages": GROUP}, GROUP_CHAT.model_dump(mode="json"))
    ]
    assert replies[0] == replies[1]


def test_messages_combine_with_the_other_fields_of_a_request():
    chat = ChatRequest.parse(
        {"messages": GROUP, "memory": "A keeper.", "prompt": "Dusk", "seed": 1}
    )
    assert (chat.memory, chat.prompt, chat.seed) == ("A keeper.\nBe kind.", "Dusk", 1)
    assert chat.chat_history == GROUP_CHAT.chat_history


def test_feedback_takes_messages_and_names_each_speaker(site):
    client = site.client(ADA)
    body = {"messages": GROUP + said("Odo does.", first="assistant"), "thumbs_up": True}
    client.post(f"/feedback/{PAIR[1]}", json=body).raise_for_status()
    [entry] = client.get(f"/feedback/{PAIR[1]}").json()["feedback"].values()
    senders = [each["sender"] for each in entry["messages"]]
    assert [each["name"] for each in senders] == ["Odo", "Maren", "You", "System", "Maren"]
    assert ["_bot" in each["uid"] for each in senders] == [True, True, False, False, True]


def test_the_judge_sees_who_said_what_and_what_the_character_was_told():
    def case(chat):
        return json.loads(judge_prompt.messages(chat, ["a"], ["b"])[1]["content"])

    assert case(GROUP_CHAT)["chat"] == [
        {"character Odo": "I bake."},
        {"character": "I keep the light."},
        {"user": "Who bakes?"},
        {"system": "Be brief."},
    ]
    card = case(read_conversations(CARD_PNG, "card").conversations[0])
    assert card["lore"] == "It has rained for forty days."
    assert card["instructions_to_the_character"] == "Answer in one short sentence."


def test_a_report_names_the_speakers_and_shows_the_users_last_message(site):
    result = Comparison(**site.client(ADA).get(f"/comparisons/{site.ids['judging_id'][0]}").json())
    exchange = Exchange(key="k", conversation=GROUP_CHAT, rounds=result.exchanges[0].rounds)
    report = comparison_report(result.model_copy(update={"exchanges": (exchange,)}))
    folded, _, shown = report.partition("Earlier context")[2].partition("</details>")
    assert re.findall(r"<b>(\w+):", folded) == ["Odo", "Maren"]
    assert re.findall(r"<b>(\w+):</b> (.*)</p>", shown) == [
        ("You", "Who bakes?"),
        ("System", "Be brief."),
    ]


def test_probes_and_preferences_come_back_with_their_warnings(site):
    client = site.with_settings(reward_min_votes=100).client(ADMIN)
    probes = client.put("/probes?name=p", content=json_lines(*ONE_WITHOUT_A_USER)).json()
    assert (probes["conversations"], probes["warnings"][0][:18]) == (2, "Skipped p, line 2:")
    rows = [{"prompt": str(n), "chosen": "a", "rejected": "b" if n else None} for n in range(200)]
    training = client.post("/rankers?name=r", content=parquet(rows)).json()
    assert training["warnings"][0].startswith("Skipped r, row 1: no rejected")
    assert "row 1: no rejected" in client.post("/rankers", content=parquet(rows[:9])).text


def upload(browser, path, content):
    token = re.search(r'name="csrf" value="(\w+)"', browser.get("/sign-in").text)[1]
    files = {"file": ("mine.png", content)}
    return browser.post(path, data={"csrf": token}, files=files, follow_redirects=True)


def chat_id(page):
    return page.url.path.rpartition("/")[2]


@pytest.mark.parametrize("door", ["/arena", f"/s/{PAIR[0]}/play"])
def test_the_console_starts_a_chat_from_a_card(site, door):
    browser = site.browser(ADA)
    card = card_with(alternate_greetings=["Hm?"], scenario="{{<b>}} {{time}}")
    large_image = text_chunk(os.urandom(1_500_000).hex().encode(), b"other")
    page = upload(browser, f"{door}/card", png(large_image, text_chunk(encoded(card))))
    assert "the macro {{time}} is not supported" in page.text
    assert "the first of its greetings is used" in page.text
    assert "{{<b>}}" not in page.text
    stored = site.context.ledger.chats.get(chat_id(page), ADA.uid).conversation
    asked = stored.followed_by("user", "Can I trust you?")
    assert asked in read_conversations(json_lines(card), "card").conversations
    refused = upload(browser, f"{door}/card", png())
    assert (refused.status_code, "an image with no character card" in refused.text) == (422, True)


def test_a_visitor_goes_on_with_a_group_log_in_the_arena(site):
    browser = site.with_settings(public=True).browser()
    page = upload(browser, "/arena/card", json_lines({"messages": GROUP[:4]}))
    assert re.findall(r'class="speaker">(\w+):', page.text) == ["Odo", "Maren"]
    assert 'name="message" value="Who bakes?"' in page.text
    sent = browser.form("/arena/battles", chat=chat_id(page), message="Who bakes?")
    assert "Which reply is better?" in browser.get(sent.headers["Location"]).text


def test_a_card_too_large_to_chat_with_is_refused_at_once(site):
    browser = site.with_settings(max_body_mb=0.01).browser(ADA)
    page = upload(browser, "/arena/card", json_lines(card_with(description="x" * 20_000)))
    assert (page.status_code, "max_body_mb" in page.text) == (422, True)
