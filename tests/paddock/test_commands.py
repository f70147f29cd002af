"""CLI behaviour that needs no running platform."""

import json
from importlib.metadata import version

from typer.testing import CliRunner

from paddock.cli.main import app


def test_version_prints_the_installed_version():
    result = CliRunner().invoke(app, ["--version"])
    assert result.exit_code == 0
    assert result.stdout == f"paddock {version('paddock')}\n"


def test_rate_prints_only_the_documented_json_keys():
    votes = "a,b,winner\nx,y,a\nx,y,a\nx,y,b\n"
    result = CliRunner().invoke(app, ["rate", "-", "--json"], input=votes)
    best, _ = json.loads(result.stdout)
    assert best["name"] == "x"
    assert best.keys() == {"name", "rating", "low", "high", "battles", "group"}
