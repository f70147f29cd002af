import os

import pytest

from domain.deployment.shared_cache import skip_cache_if_read_only


@pytest.mark.parametrize("writable", [True, False])
def test_a_cache_that_cannot_be_written_is_not_used(tmp_path, monkeypatch, caplog, writable):
    variables = {"HF_HUB_CACHE": tmp_path, "VLLM_CACHE_ROOT": tmp_path / "a", "HF_HOME": "/home"}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(os, "access", lambda *_: writable)  # Root may write anywhere.
    skip_cache_if_read_only(str(tmp_path))
    assert [name in os.environ for name in variables] == [writable, writable, True]
    assert ("without the cache" in caplog.text) != writable
