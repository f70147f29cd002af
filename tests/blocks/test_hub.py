import shutil

import pytest

from blocks.hub import Hub
from domain.deployment.source import Access
from domain.errors import Forbidden, Outage, Unavailable, UnusableModel

ANYONE = Access()


@pytest.fixture
def hub(hub_server, tmp_path):
    return Hub(cache=tmp_path / "cache", endpoint=hub_server.url)


def test_the_real_hub_gives_a_commit_and_shapes_without_the_weights(smollm, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    hub = Hub(cache=tmp_path)
    source = hub.resolve("HuggingFaceTB/SmolLM2-135M-Instruct", None, ANYONE)
    shapes = hub.preview(source, ANYONE)["model.safetensors"]
    assert source.revision == hub.pin(source.repo, None, ANYONE)
    assert shapes["model.embed_tokens.weight"] == (49152, 576)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_the_key_follows_the_content_and_not_the_name_or_readme(hub, hub_server, tiny, tmp_path):
    copy = shutil.copytree(tiny, tmp_path / "copy")
    hub_server.publish("a/original", tiny)
    hub_server.publish("b/copy", copy)
    (copy / "README.md").write_text("Mine now.")
    original = hub.resolve("a/original", None, ANYONE)
    assert hub.resolve("b/copy", None, ANYONE).key == original.key
    (copy / "generation_config.json").write_text("{}")
    assert hub.resolve("b/copy", None, ANYONE).key != original.key


@pytest.mark.parametrize(
    ("files", "remedy"),
    [
        (["config.json", "pytorch_model.bin"], "Convert them to safetensors"),
        (["model.Q8_0.gguf"], "Submit the safetensors repo"),
        (["adapter_config.json", "adapter_model.bin"], "which writes safetensors"),
    ],
)
def test_other_formats_are_refused_before_any_download(hub, hub_server, tmp_path, files, remedy):
    for name in files:
        (tmp_path / name).write_text("{}")
    repo = hub_server.publish("a/other-format", tmp_path)
    with pytest.raises(UnusableModel, match=remedy):
        hub.resolve("a/other-format", None, ANYONE)
    assert repo.downloads == []


@pytest.mark.parametrize(
    ("name", "revision", "token", "message"),
    [
        ("a/gated", None, None, "is gated.*Give an hf_auth_token"),
        ("a/gated", None, "hf_wrong", "is gated.*Check that hf_auth_token"),
        ("a/private", None, None, "does not exist, or is private"),
        ("a/misspelt", None, None, "Check the spelling"),
        ("a/private", "v9", "hf_right", "has no revision 'v9'"),
    ],
)
def test_a_repo_that_cannot_be_read_says_why(hub, hub_server, tiny, name, revision, token, message):
    hub_server.publish("a/gated", tiny, token="hf_right", gated=True)
    hub_server.publish("a/private", tiny, token="hf_right")
    with pytest.raises(UnusableModel, match=message) as refusal:
        hub.resolve(name, revision, Access(token=token))
    assert "hf_right" not in str(refusal.value)
    assert "hf_wrong" not in str(refusal.value)


def test_only_an_admin_uses_the_machines_login(hub, hub_server, tiny, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_machine")
    repo = hub_server.publish("a/company", tiny, token="hf_machine")
    assert hub.resolve("a/company", None, Access(admin=True)).revision == repo.commit
    with pytest.raises(UnusableModel):
        hub.resolve("a/company", None, ANYONE)


def test_only_an_admin_reads_a_folder(hub, tiny):
    with pytest.raises(Forbidden):
        hub.resolve(str(tiny), None, ANYONE)


def test_an_outage_is_a_transient_error(hub, hub_server, tiny):
    hub_server.publish("a/flaky", tiny, outages=1)
    with pytest.raises(Unavailable, match="503"):
        hub.resolve("a/flaky", None, ANYONE)


def test_a_download_can_be_cancelled_and_is_cached_once_complete(hub, hub_server, tiny):
    def interrupt(detail):
        raise InterruptedError(detail)

    repo = hub_server.publish("a/weights", tiny)
    source = hub.resolve("a/weights", None, ANYONE)
    with pytest.raises(InterruptedError, match=r"downloading model\.safetensors"):
        hub.fetch(source, "model.safetensors", ANYONE, interrupt)
    for _ in range(2):
        path = hub.fetch(source, "model.safetensors", ANYONE, print)
    assert path.read_bytes() == (tiny / "model.safetensors").read_bytes()
    assert len(repo.downloads) == 2


def test_a_folder_that_changes_after_inspection_is_noticed(hub, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "training")
    source = hub.resolve(str(folder), None, Access(admin=True))
    hub.check_unchanged(source)
    (folder / "model.safetensors").write_bytes(b"the next epoch")
    with pytest.raises(UnusableModel, match="changed after it was inspected"):
        hub.check_unchanged(source)


def test_a_rate_limit_counts_as_an_outage(hub, hub_server, tiny):
    hub_server.publish("a/limited", tiny, outages=1, outage_status=429)
    with pytest.raises(Outage, match="429"):
        hub.resolve("a/limited", None, ANYONE)
