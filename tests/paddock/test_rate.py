"""`paddock rate --control length`"""

import json

import pytest
from typer.testing import CliRunner

from domain.errors import InvalidInput
from paddock.cli.main import app

HEADER = "model_a,model_b,winner,length_a,length_b\n"
# The longer reply wins three times in four, whoever wrote it. Mostly, that is wordy.
VOTES = (
    HEADER
    + 90 * (3 * "wordy,terse,a,200,100\n" + "wordy,terse,b,200,100\n")
    + 30 * (3 * "wordy,terse,b,100,200\n" + "wordy,terse,a,100,200\n")
)


def rate(votes, *options):
    arguments = ["rate", "-", "--control", "length", *options]
    return CliRunner().invoke(app, arguments, input=votes, catch_exceptions=False)


def test_models_that_differ_only_in_length_get_the_same_rating():
    rows = json.loads(rate(VOTES, "--json").stdout)
    assert [row["rating"] for row in rows] == pytest.approx([1000, 1000], abs=2)
    # Odds of three to one are 191 points, and twice the length is a difference of 1/3.
    assert rows[0]["length_effect"]["coefficient"] == pytest.approx(3 * 191, rel=0.03)


def test_the_table_gives_the_taste_and_says_what_was_left_out():
    result = rate(VOTES + "old,terse,a,,\n")
    assert "twice as long as the other is worth +18" in result.stdout
    assert "Left out 1 votes" in result.stderr
    assert "no rating for old" in result.stderr


@pytest.mark.parametrize(
    ("votes", "message"),
    [
        ("a,b,winner\nx,y,a", "neither the replies nor their lengths"),
        (HEADER + "x,y,a,1,2\nx,y,a,-1,2", "line 3: lengtha is '-1'"),
    ],
)
def test_unusable_lengths_are_an_error_only_where_they_are_needed(votes, message):
    with pytest.raises(InvalidInput, match=message):
        rate(votes)
    assert CliRunner().invoke(app, ["rate", "-"], input=votes).exit_code == 0
