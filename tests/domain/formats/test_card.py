import io
import json
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from domain.errors import InvalidInput
from domain.formats.conversation_file import read_conversations
from tests.support.files import CARD, card_with, encoded, image, png, text_chunk

JSON = json.dumps(CARD, ensure_ascii=False).encode()


def read(card):
    return read_conversations(json.dumps(card).encode(), "card")


def lore(chat, *texts):
    return chat.lorebook.lore(texts or [each.message for each in chat.chat_history])


def charx(name="card.json"):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, JSON)
    return out.getvalue()


def webp(comment):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment] = comment
    return image("WEBP", exif=exif)


CONTAINERS = {
    **{
        f"{keyword.decode()} in {kind.decode()} before {before.decode()}": png(
            text_chunk(encoded(CARD), keyword, kind), before=before
        )
        for keyword in (b"chara", b"ccv3")
        for kind in (b"tEXt", b"zTXt", b"iTXt")
        for before in (b"IDAT", b"IEND")
    },
    "V3 beside its V2 copy": png(
        text_chunk(encoded(card_with(name="Old"))), text_chunk(encoded(CARD), b"ccv3")
    ),
    "capital keyword": png(text_chunk(encoded(CARD), b"Chara")),
    "no padding": png(text_chunk(encoded(card_with(tags=["ab"])).rstrip(b"="))),
    "no base64": png(text_chunk(JSON)),
    "no base64 in iTXt": png(text_chunk(JSON, kind=b"iTXt")),
    "large and compressed": png(text_chunk(encoded(card_with(x="x" * 2**21)), kind=b"zTXt")),
    "CHARX": charx(),
    "CHARX after a JPEG": image("JPEG") + charx(),
    "WebP": webp(b"ASCII\0\0\0" + JSON),
    "WebP with a list of bytes": webp(",".join(map(str, JSON))),
    "V1": json.dumps(CARD["data"]).encode(),
    "V3 with stale V1 fields": json.dumps(CARD | {"spec": "chara_card_v3", "name": "X"}).encode(),
}


@pytest.mark.parametrize("content", CONTAINERS.values(), ids=CONTAINERS)
def test_a_card_reads_the_same_however_it_is_shared(content):
    assert read_conversations(content, "card") == (read(CARD).conversations, [])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (png(), "an image with no character card"),
        (image("JPEG"), "an image with no character card"),
        (webp(b"ASCII\0\0\0Made with a camera"), "an image with no character card"),
        (png(text_chunk(encoded(CARD)))[:200], "damaged"),
        (png()[:40], "cut off"),
        (png(text_chunk(encoded(CARD)[:100])), "The card in card, line 1: not JSON"),
        (png(text_chunk(encoded([1]))), "not a JSON object"),
        (charx("sheet.xml"), "a workbook or a zip archive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_without_a_card_is_refused_with_the_cause(content, cause):
    with pytest.raises(InvalidInput, match=cause):
        read_conversations(content, "card")


def test_the_lorebook_and_the_instructions_are_kept():
    chat = read(CARD).conversations[0]
    assert chat.memory == "Maren keeps a lighthouse, 灯台."
    assert chat.post_history_instructions == "Answer in one short sentence."
    assert lore(chat) == "It has rained for forty days."


def test_nulls_and_odd_types_are_read():
    odd = card_with(
        name=47,
        personality=["Calm.", "Kind."],
        scenario=None,
        mes_example="<START>\r\n",
        alternate_greetings="Hm?",
        character_book=None,
        extensions=[],
    )
    chats, warnings = read(odd)
    assert (chats[0].memory, chats[0].prompt) == ("47 keeps a lighthouse, 灯台.\nCalm.\nKind.", "")
    assert (chats[5].chat_history[0].message, len(chats), warnings) == ("Hm?", 10, [])


@pytest.mark.parametrize(
    "card",
    [
        {"char_name": "Ann", "char_persona": "Kind.", "char_greeting": "Hi", "world_scenario": ""},
        {"name": "Ann", "context": "Kind.", "greeting": "Hi"},
        {"bot_label": "Ann", "memory": "Kind.", "prompt": "", "first_message": "Hi"},
        {"Name": "Ann", "description\u00a0": "Kind.", "firstMes": "Hi"},
        {"name": "Ann", "personality": "Kind.", "first_message": "Hi"},
        {"bot_name": "Ann", "memory": "Kind.", "first_message": "Hi"},
        {"name": "Ann", "description": "", "first_mes": ""}
        | {"char_persona": "Kind.", "char_greeting": "Hi"},
    ],
    ids=[
        "Pygmalion",
        "text-generation-webui",
        "Chaiverse",
        "spellings",
        "first_message",
        "bot_name",
        "both",
    ],
)
def test_other_tools_characters_are_read(card):
    chat = read(card).conversations[0]
    assert (chat.bot_name, chat.memory, chat.chat_history[0].message) == ("Ann", "Kind.", "Hi")


@pytest.mark.parametrize(
    "fields",
    [
        {"description": "Kind.", "first_mes": None},
        {"description": "Kind.", "scenario": ""},
        {"context": "Kind."},
    ],
)
def test_a_card_needs_no_greeting(fields):
    chat = read({"name": "Ann"} | fields).conversations[0]
    assert (chat.bot_name, chat.memory, len(chat.chat_history)) == ("Ann", "Kind.", 1)


def test_a_bot_config_gives_the_request_that_chaiverses_client_sends():
    config = {"memory": "M ", "prompt": "P", "first_message": "Hi", "bot_label": "Leo"}
    assert read(config).conversations[0].model_dump(mode="json") == {
        "memory": "M ",
        "prompt": "P",
        "chat_history": [
            {"sender": "Leo", "message": "Hi"},
            {"sender": "user", "message": "Hello! Tell me about yourself."},
        ],
        "bot_name": "Leo",
        "user_name": "You",
    }


def test_a_character_called_user_still_says_the_greeting():
    chat = read(card_with(name="User")).conversations[0]
    assert [chat.role_of(each) for each in chat.chat_history] == ["assistant", "user"]


@pytest.mark.parametrize(
    ("text", "filled", "warning"),
    [
        ("{{Char}}, <BOT>, <char> and {{ user }}", "Mar, Mar, Mar and User", None),
        ("a{{// for {{char}}}}{{comment: x}}{{newline}}{{reverse:cb}}{{original}}", "a\nbc", None),
        (r"{{random:a\,b,c}} {{pick::{{user}}, hi::d}}", "a,b User, hi", "its first option"),
        ("At {{time}}", "At {{time}}", "the macro {{time}} is not supported"),
    ],
)
def test_macros_are_filled_in_or_reported(text, filled, warning):
    chats, warnings = read(card_with(description=text, nickname="Mar"))
    assert chats[0].memory == filled
    assert warning in warnings[0] if warning else not warnings


def test_sillytaverns_lorebook_settings_are_applied():
    def entry(content, order, extensions=None, **fields):
        defaults = {"display_index": 0, "position": 1, "probability": 100, "case_sensitive": None}
        return {
            "keys": ["rain"],
            "content": content,
            "insertion_order": order,
            "selective": True,
            "use_regex": True,
            "extensions": defaults | (extensions or {}),
        } | fields

    entries = [
        entry("third", "30"),
        entry("first for {{user}}", 10, keys=[], constant=True),
        entry("disabled", 1, enabled=False, constant=True),
        entry("second", 20, keys="snow, {{char}}"),
        entry("not with sun", 40, {"selectiveLogic": 2}, secondary_keys=["sun"]),
        entry("not selective", 50, secondary_keys=["moon"], selective=False),
        entry("capital", 60, {"case_sensitive": True}, keys=["Rain"], case_sensitive=False),
        entry("literal", 70, keys=["r.*n"]),
        entry("regex", 80, keys=["r.*n"]) | {"extensions": {}},
        entry("@@dont_activate\nnever", 90),
    ]
    for listed in (entries, dict(enumerate(entries))):
        chats, warnings = read(card_with(character_book={"entries": listed, "scan_depth": None}))
        active = "first for User\nsecond\nthird\nnot selective\nregex"
        assert (lore(chats[0], "Maren", "rain and sun"), warnings) == (active, [])
        assert lore(chats[0], "Maren", "a", "b") == "first for User"


def book(**entry):
    return {"character_book": {"entries": [{"keys": ["k"], "content": "Fact."} | entry]}}


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"extensions": {"depth_prompt": {"prompt": "Rhyme.", "depth": 4}}}, "depth_prompt"),
        ({"extensions": {"regex_scripts": [{"findRegex": "a"}]}}, "regex_scripts are not run"),
        ({"extensions": {"world": "Isles"}, "character_book": None}, "'Isles' is linked"),
        ({"sampleChat": "Maren: Aye."}, "sample_chat is not used"),
        ({"character_book": book()["character_book"] | {"scan_depth": -1}}, "lorebook is skipped"),
        ({"character_book": "Isles"}, "character_book is not used"),
        ({"alternate_greetings": [None, {"a": 1}]}, "greeting is skipped"),
        (book(extensions={"probability": 50}), "probability is not applied"),
        (book(extensions={"sticky": 3}), "sticky is not applied"),
        (book(position="before_char"), "position is not applied"),
        (book(content="@@depth 4\nFact."), "@@depth is not applied"),
        (book(keys=["/(/"]), "entry 1 is skipped: keys: the regex /(/ is invalid"),
        ({"character_book": book()["character_book"] | {"token_budget": 1}}, "token_budget"),
    ],
)
def test_what_a_card_asks_for_and_does_not_get_is_reported(fields, warning):
    [reported] = read(card_with(**fields)).warnings
    assert warning in reported


def test_a_depth_prompt_joins_the_instructions():
    card = card_with(extensions={"depth_prompt": {"prompt": "{{char}} rhymes."}})
    instructions = read(card).conversations[0].post_history_instructions
    assert instructions == "Maren rhymes.\nAnswer in one short sentence."


KEYS = st.sampled_from(
    [
        *("name", "data", "first_mes", "alternate_greetings", "extensions", "depth_prompt"),
        *("character_book", "entries", "keys", "content", "position", "scan_depth", "prompt"),
        *("messages", "role", "chosen", "rejected", "history", "instruction", "chat_history"),
        *("mes", "swipes", "swipe_id", "is_user", "chat_metadata", "extra", "lorebook"),
    ]
)
VALUES = st.recursive(
    st.sampled_from([None, True, -1, 1e400, "", "user", "assistant", "/(/", "\ud83d", "x" * 300]),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(KEYS, values, max_size=4),
    max_leaves=8,
)


@settings(max_examples=300, deadline=None)
@given(st.dictionaries(KEYS, VALUES, max_size=4))
def test_no_record_crashes_the_reader(fields):
    for record in (fields, card_with(**fields), card_with(**book(**fields))):
        try:
            assert read(record).conversations
        except InvalidInput as error:
            assert str(error).startswith("card")
