import json
import sys

import pytest

from domain.arena.votes import Vote
from domain.errors import InvalidInput
from domain.formats.tables import csv_line
from domain.formats.votes.file import read_votes
from tests.support.files import parquet

VOTES = [Vote("Café 7B", "NA", "a"), Vote("NA", "007", "b"), Vote("007", "Café 7B", "tie")]
CLEAN = "left,right,winner\nCafé 7B,NA,left\nNA,007,right\n007,Café 7B,tie\n"
ROWS = [
    {"model_a": a, "model_b": b, "winner": {"a": "model_a", "b": "model_b"}.get(label, label)}
    for a, b, label, *_ in VOTES
]
SPELLINGS = {
    "clean": CLEAN.encode(),
    "excel": ("\ufeffsep=;\r\n" + CLEAN.replace(",", ";").replace("\n", "\r\n") + ";;").encode(),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "titled": ("Votes, week 1\n\n" + CLEAN.replace("left,right,w", "Left , Right , W")).encode(),
    "joined": CLEAN.replace("\nNA", "\n\ufeffleft,right,winner\nNA").encode(),
    "invisible": CLEAN.replace("Café 7B,NA", "Cafe\u0301\u00a07B\u200b , NA").encode(),
    "by name": CLEAN.replace("NA,left", "NA,café 7b").replace("tie", "Draw").encode(),
    "one-hot": "model_a,model_b,winner_model_a,winner_model_b,winner_tie\n"
    "Café 7B,NA,1,0,0\nNA,007,0,1,0\n007,Café 7B,0,0,1".encode(),
    "json": json.dumps(ROWS, indent=2).encode(),
    "parquet": parquet(ROWS),
    "json lines": "\n".join(map(json.dumps, ROWS)).encode(),
}


@pytest.mark.parametrize("content", SPELLINGS.values(), ids=SPELLINGS)
def test_votes_read_the_same_however_they_were_saved(content):
    assert read_votes(content, "votes").votes == VOTES


@pytest.mark.parametrize("column", ["tie\nx,y,0\nx,y,1", "result\nx,y,win\nx,y,draw"])
def test_a_tie_is_recognized_alongside_winner_and_loser_columns(column):
    votes = read_votes(f"winner,loser,{column}".encode(), "votes").votes
    assert votes == [Vote("x", "y", "a"), Vote("x", "y", "tie")]


def test_voters_conversations_and_the_arenas_label_for_both_bad_are_read():
    content = b'Question ID,judge,model_a,model_b,winner\n"a\nb",u1,x,y,tie (bothbad)\n1,u1,x,x,a'
    read = read_votes(content, "votes", cluster="question_id")
    assert (read.votes, read.against_itself) == ([Vote("x", "y", "both_bad", "a b", "u1")], 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "contains no votes"),
        ("foo,bar\n1,2", "line 2: no columns name the two models"),
        ("left,right\nx,y", "line 2: no column says who won"),
        ('left,right,winner,note\nx,y,left,"a\nb"\nx,y,1', "line 4: winner is '1'"),
        ("left,right,winner\n\nx,,left", "line 3: right is empty"),
        ("left,right,winner\nx,y", "line 2: winner is empty"),
        ("left,right,winner\nx, 7B,y,left", "line 2: 4 cells under 3 columns"),
        ('left,right,winner\n"x,y,left\nx,y,left', "line 2: not CSV"),
        ("left,right,winner,Winner\nx,y,left,right", "duplicate column 'winner'"),
        ("left,right,winner\nGPT,y,left\ngpt,y,left", "line 3: 'gpt' is spelled 'GPT' on line 2"),
        ("left,right,winner\nB,A,A", "could be a side or a model"),
        ('[\n{"a": "x", "b": "y", "vote": "a"},\n{"a": "x", "b": null, "vote": "a"}]', "line 3: b"),
        ('{"a": "x", "b": "y"\n{"a": "x"}', "line 1: not JSON"),
        ('[{"a": "x", "b": "y", "vote": "a"}', "line 1: not JSON"),
        ("left,right,winner\nModel 2,Model 1,model_1", "could be a side or a model"),
        ("left,right,winner,count\nx,y,left,120", "line 2: count is not 1"),
        ('# week 1\n{"a": "x", "b": "y", "vote": "a"}', "line 1: a comment"),
        ('// a, b, vote\n{"a": "x", "b": "y", "vote": "a"}', "line 1: a comment"),
        ('Week 1\n{"a": "x", "b": "y", "vote": "a"}', "line 1: not JSON"),
        ("PAR1 and no more", "damaged Parquet file"),
        ("version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("PK\x03\x04", "Save it as CSV"),
    ],
)
def test_an_unreadable_file_reports_its_line_and_cause(content, message):
    with pytest.raises(InvalidInput, match=message):
        read_votes(content.encode(), "votes")


def test_an_error_in_parquet_names_the_row():
    with pytest.raises(InvalidInput, match="row 4: winner is empty"):
        read_votes(parquet([*ROWS, ROWS[0] | {"winner": None}]), "votes")


def test_a_cluster_column_must_exist():
    with pytest.raises(InvalidInput, match="no column 'prompt'"):
        read_votes(CLEAN.encode(), "votes", cluster="prompt")


def test_a_written_cell_is_never_a_formula():
    cells = ["=1+1", " @SUM(A1)", "-2", "\tx", 'a,"b"\n=c']
    assert csv_line(cells) == '"\'=1+1","\' @SUM(A1)","\'-2","\'\tx","a,""b""\n=c"\r\n'


def test_no_depth_of_nesting_crashes_the_reader():
    limit = sys.getrecursionlimit()
    for depth in range(limit - 200, limit):
        cell = "[" * depth + "]" * depth
        with pytest.raises(InvalidInput):
            read_votes(f'{{"a": "x", "b": "y", "winner_tie": {cell}}}'.encode(), "votes")
