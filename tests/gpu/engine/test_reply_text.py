import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models

from domain.chat.replies import cut_at_stop
from gpu.engine.reply_text import Detokenizer, ReplyText
from gpu.model.tokenizer import Tokenizer

PARTS = ["a", "b", " ", "\n", "\u3000", "\0", "\ufffd", "You", ":", "<", "s>", "<s>"]


def stream(pieces, stops=(), continues=False):
    """Return what is sent after each piece and at the end, and the final text."""
    sent = []
    text = ReplyText(stops, continues, lambda piece: sent[-1].append(piece))
    text.hide({"<s>"})
    for piece in pieces:
        sent.append([])
        text.add(piece)
    sent.append([])
    whole = text.finish()
    return ["".join(each) for each in sent], whole


@pytest.mark.parametrize(
    ("pieces", "stops", "sent"),
    [
        ([" Hello", ",", " you"], [], ["Hello", ",", " you", ""]),
        (["Hi ", "\n", "there", " "], [], ["Hi", "", " \nthere", "", ""]),
        (["Hi. Yo", "u", ": no", "more"], ["You:"], ["Hi.", "", "", "", ""]),
        (["Hi. Yo", "u", " too"], ["You:"], ["Hi.", "", " You too", ""]),
        (["Hi. Yo"], ["You:"], ["Hi.", " Yo"]),
        (["a<", "s", ">b<", "3"], [], ["a", "", "b", "<3", ""]),
        (["a<s>", "b"], ["<s>"], ["a", "", ""]),
        (["a<s>", "c"], [">b"], ["a", "c", ""]),
        (["caf\ufffd"], [], ["caf", ""]),
    ],
)
def test_text_is_sent_as_soon_as_nothing_can_remove_it(pieces, stops, sent):
    assert stream(pieces, stops) == (sent, "".join(sent))


def test_the_first_stopping_word_is_recorded():
    text = ReplyText(["\n", "<think>"])
    text.add("<thi")
    assert text.stopping_word is None
    text.add("nk>\n")
    assert (text.stopping_word, text.finish()) == ("<think>", "")


def test_a_continuation_keeps_its_leading_whitespace():
    assert stream([" ", " and", " so "], continues=True) == (["", "  and", " so", ""], "  and so")


@given(
    st.lists(st.sampled_from(PARTS)),
    st.lists(st.sampled_from(["\n", "You:", "\nYou", "aab", "<s>b", " :"]), max_size=3),
    st.booleans(),
)
def test_the_pieces_add_up_to_the_text_that_cleaning_the_whole_would_give(pieces, stops, continues):
    raw = ""
    for piece in pieces:
        raw += piece
        if (before_stop := cut_at_stop(raw, stops)) is not None:
            raw = before_stop
            break
    expected = raw.replace("<s>", "")
    sent, whole = stream(pieces, stops, continues)
    assert "".join(sent) == whole
    if "<s>" not in expected:  # If removing one spelling forms another, either result is right.
        expected = expected.replace("\0", "").rstrip("\ufffd").rstrip()
        assert whole == (expected if continues else expected.lstrip())


def test_characters_arrive_whole_and_only_a_few_tokens_are_decoded_at_a_time(tiny, monkeypatch):
    tokenizer = Tokenizer(tiny)
    text = " Café ☕, 灯台 👩\u200d🚀!" * 20
    decode = tokenizer.decode
    sizes = []
    monkeypatch.setattr(tokenizer, "decode", lambda ids: sizes.append(len(ids)) or decode(ids))
    detokenizer = Detokenizer(tokenizer, tokenizer.encode("灯台"))
    assert "".join(map(detokenizer.add, tokenizer.encode(text))) == text
    assert max(sizes) <= 8


@pytest.mark.parametrize("prompt", ["x灯塔", "x😀\n", "x😀😀"])
def test_a_byte_fallback_tokenizer_decodes_a_reply_after_any_character(prompt):
    backend = tokenizers.Tokenizer(
        models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True)
    )
    backend.decoder = decoders.ByteFallback()
    detokenizer = Detokenizer(backend, list(prompt.encode()))
    assert "".join(map(detokenizer.add, "守護x".encode())) == "守護x"
