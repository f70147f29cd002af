import json

import pytest

from domain.formats.votes.file import read_votes
from tests.support.files import parquet

VOTE = {"model_a": "x", "model_b": "y", "winner": "model_a"}


def lengths(content):
    (vote,) = read_votes(content, "votes").votes
    return vote.length_a, vote.length_b


def as_json(**cells):
    return json.dumps(VOTE | cells).encode()


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"a,b,winner,Length A,Length B\nx,y,a,12,0", (12, 0)),
        (b'a,b,winner,left_length,right_length\nx,y,a,"1,234",7.0', (1234, 7)),
        (b'a,b,winner,response_a,response_b\r\nx,y,a,"one\r\ntwo",', (7, 0)),
        (b"a,b,winner,response_a,response_b,length_a,length_b\nx,y,a,cut,cut,90,80", (90, 80)),
        (b"a,b,winner,response_a,response_b,length_a,length_b\nx,y,a,yes,no,,", (3, 2)),
        (b"winner,loser,response_winner,response_loser\nx,y,yes,no", (3, 2)),
        (b"winner,loser,response_a,response_b\nx,y,yes,no", (None, None)),
        (b"a,b,winner,length_a,length_b\nx,y,a,,", (None, None)),
        (as_json(response_a="é" * 5000, response_b=["two", "turns"]), (5000, 8)),
        (parquet([VOTE | {"length_a": 3.0, "length_b": 4}]), (3, 4)),
    ],
    ids=range(10),
)
def test_lengths_come_from_numbers_or_from_the_replies(content, expected):
    assert lengths(content) == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"length_a": 5}, "lengthb is missing"),
        ({"length_a": 5, "length_b": -5}, "lengthb is '-5'"),
        ({"length_a": "1.000", "length_b": 5}, "lengtha is '1.000'"),
        ({"length_a": "long", "length_b": 5}, "lengtha is 'long'"),
        ({"length_a": True, "length_b": 5}, "lengtha is 'True'"),
        ({"length_a": 2**31, "length_b": 5}, "from 0 to 2147483647"),
        ({"response_a": "Hi", "response_b": None}, "responseb is missing"),
        ({"response_a": {"text": "Hi"}, "response_b": "Hi"}, "responsea should be text"),
    ],
)
def test_an_invalid_length_is_reported_and_its_vote_is_kept(cells, message):
    (error,) = read_votes(as_json(**cells), "votes").length_errors
    assert error.startswith("votes, line 1: ")
    assert message in error
    assert lengths(as_json(**cells)) == (None, None)
