from contextlib import ExitStack
from functools import cache

import pytest


@pytest.fixture(scope="session")
def official_on(tmp_path_factory):
    """Returns the official wheel on a mocked GPU of a given compute capability."""
    from tests.support.vllm_builds import OfficialWheel

    with ExitStack() as stack:
        log = stack.enter_context((tmp_path_factory.mktemp("official") / "vllm.log").open("w"))
        yield cache(lambda capability: stack.enter_context(OfficialWheel(capability, log)))


@pytest.fixture(scope="session")
def official(official_on):
    return official_on(89)
