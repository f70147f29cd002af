import os

import pytest

from blocks.model_cache import ModelCache


@pytest.fixture
def cache(tmp_path):
    return ModelCache(tmp_path / "models", limit=25)


def hold(cache, key):
    return cache.hold(key, 10, lambda folder: (folder / "weights").write_bytes(bytes(10)))


def use(cache, *keys):
    for number, key in enumerate(keys):
        with hold(cache, key) as folder:
            os.utime(folder, (number, number))  # Real timestamps could be equal.
    return {path.name for path in folder.parent.iterdir()}


def test_the_least_recently_used_model_is_evicted(cache):
    assert use(cache, "a", "b", "a", "c") == {"a", "c"}


def test_models_in_use_stay_even_past_the_limit(cache):
    with hold(cache, "a"), hold(cache, "b"):
        assert use(cache, "c") == {"a", "b", "c"}
    assert len(use(cache, "d")) == 2


def test_a_cached_model_is_not_downloaded_again(cache):
    use(cache, "a")
    with cache.hold("a", 10, pytest.fail) as folder:
        assert (folder / "weights").exists()
