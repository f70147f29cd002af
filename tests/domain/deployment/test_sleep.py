import pytest

from domain.deployment.sleep import Sleeper, sleepers_to_stop


def sleeper(name, gpu="0"):
    return Sleeper(name=name, gpu=gpu, host_bytes=10e9)


@pytest.mark.parametrize(
    ("changes", "stopped"),
    [
        ({}, []),
        ({"host_budget": 20e9}, ["old"]),
        ({"host_budget": 20e9, "waking": "old"}, ["recent"]),
        ({"host_budget": 10e9, "waking": "old"}, ["new"]),
        ({"host_budget": 9e9}, ["new"]),
        ({"host_available": 13e9}, ["old"]),
        ({"host_available": 3e9}, ["old", "recent"]),
        ({"host_available": 3e9, "waking": "old"}, ["new"]),
        ({"gpu_bytes": 32e9}, ["old"]),
        ({"gpu_bytes": 24e9, "waking": "old"}, ["recent"]),
        ({"gpu_bytes": 24e9, "new": sleeper("new", gpu="1")}, []),
        ({"gpu_bytes": 12e9}, ["new"]),
    ],
)
def test_the_oldest_sleepers_make_room_if_that_is_enough(changes, stopped):
    arguments = {
        "new": sleeper("new"),
        "sleepers": [sleeper("old"), sleeper("recent")],
        "waking": "another",
        "host_budget": 64e9,
        "host_available": 64e9,
        "gpu_bytes": 48e9,
    }
    assert [each.name for each in sleepers_to_stop(**arguments | changes)] == stopped
