from pathlib import Path

import pytest

from blocks.store import FolderStore
from domain.artifact import MANIFEST, Manifest, ModelFacts
from domain.errors import StorageError

FACTS = ModelFacts(architecture="LlamaForCausalLM", num_parameters=7, context_length=2048)
WHOLE = Manifest(profile="s0", source_key="source-1", facts=FACTS, files={"shard": 7})


@pytest.fixture
def store(tmp_path):
    return FolderStore(root=tmp_path / "store")


@pytest.fixture
def shard(tmp_path):
    (tmp_path / "shard").write_text("weights")
    return tmp_path / "shard"


def test_an_artifact_exists_only_once_its_manifest_does(store, shard):
    store.put("m-v1", shard)
    assert store.manifest("m-v1") is None
    store.commit("m-v1", WHOLE)
    assert store.manifest("m-v1") == WHOLE


def test_a_repeated_upload_leaves_one_file_that_outlasts_its_source(store, shard):
    store.put("m-v1", shard)
    store.put("m-v1", shard)
    shard.unlink()
    stored = {path.name: path.read_text() for path in Path(store.uri("m-v1")).iterdir()}
    assert stored == {"shard": "weights"}


def test_deleting_m_v1_even_twice_leaves_m_v10(store, shard):
    for key in ("m-v1", "m-v10"):
        store.put(key, shard)
        store.commit(key, WHOLE)
    store.remove("m-v1")
    store.remove("m-v1")
    assert [path.name for path in store.root.iterdir()] == ["m-v10"]
    assert store.manifest("m-v10") == WHOLE
    assert Path(store.uri("m-v10"), "shard").read_text() == "weights"


def test_a_manifest_from_a_newer_paddock_is_refused(store, shard):
    store.put("m-v1", shard)
    Path(store.uri("m-v1"), MANIFEST).write_text('{"format_version": 99}')
    with pytest.raises(StorageError, match="Upgrade Paddock"):
        store.manifest("m-v1")
