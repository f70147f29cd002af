"""Programs written against a release keep working."""

from pathlib import Path

import pytest

from paddock.client import path_of
from tests.released.surface import surface

RELEASES = sorted(path.parent.name for path in Path(__file__).parent.glob("*/surface.txt"))


@pytest.mark.parametrize("release", RELEASES)
def test_every_route_field_command_flag_setting_and_flow_is_still_there(release):
    offered = (Path(__file__).with_name(release) / "surface.txt").read_text().splitlines()
    assert sorted(set(offered) - surface()) == []


def test_the_clients_released_function_is_still_there():
    assert path_of("a/b_v1", "chat") == "/models/a%2Fb_v1/chat"
