"""Every "secret" here is a file beside the repo, which the repo must not be able to reach."""

import json
import shutil
from contextlib import suppress

import pytest

from blocks.hub import Hub
from domain.deployment import source as files
from domain.deployment.source import Access
from domain.errors import Forbidden, InvalidInput, UnusableModel
from domain.submission.spec import Spec
from gpu.model.architecture import sanitized_config
from gpu.model.checkpoint import Checkpoint
from gpu.model.tokenizer import Tokenizer
from gpu.scoring.reward import RewardModel
from services.submissions.sources import prepare_layout, resolve_base
from tests.support.artifacts import ADMIN, inspect
from tests.support.checkpoints import CHATML, edit_config, save_classifier

WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", "a", "hunter2"]
BERT = {"tokenizer_class": "BertTokenizer"}


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def ranker(tmp_path):
    return save_classifier(tmp_path / "ranker")


@pytest.fixture
def hub(hub_server, tmp_path):
    return Hub(cache=tmp_path / "cache", endpoint=hub_server.url)


@pytest.fixture
def secret(tmp_path):
    (tmp_path / "secret.txt").write_text("\n".join(WORDS))
    return str(tmp_path / "secret.txt")


def write(folder, name, **fields):
    (folder / name).write_text(json.dumps(fields))


def with_template(folder, template):
    (folder / "chat_template.jinja").write_text(template)
    return folder


@pytest.mark.parametrize("key", ["vocab", "init_inputs"])
def test_a_tokenizer_config_cannot_make_a_server_file_its_vocabulary(folder, secret, key):
    (folder / "tokenizer.json").rename(folder / "vocab.json")
    write(folder, "tokenizer_config.json", **BERT, **{key: secret if key == "vocab" else [secret]})
    with pytest.raises(UnusableModel, match=f"tokenizer_config.json sets {key}"):
        inspect(folder)


def test_a_tokenizer_cannot_hold_a_path_in_place_of_its_vocabulary(folder, secret):
    model = {"type": "WordPiece", "unk_token": "[UNK]", "vocab": secret}
    model |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    write(folder, "tokenizer.json", version="1.0", added_tokens=[], model=model)
    write(folder, "tokenizer_config.json", **BERT)
    with pytest.raises(UnusableModel, match=r"tokenizer\.json sets vocab"):
        inspect(folder)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("tokenizer_config.json", "fast_tokenizer_files", lambda path: [path]),
        ("tokenizer_config.json", "gguf_file", str),
        ("special_tokens_map.json", "tokenizer_file", str),
    ],
)
def test_a_repo_cannot_borrow_another_models_tokenizer(folder, tmp_path, name, key, value):
    other = shutil.copy(folder / "tokenizer.json", tmp_path / "tokenizer.1.0.json")
    write(folder, name, **{key: value(str(other))})
    with pytest.raises(UnusableModel, match=f"{name} sets {key}"):
        inspect(folder)


def test_paths_left_over_from_the_authors_machine_are_neither_refused_nor_read(folder, tmp_path):
    (tmp_path / "merges.txt").write_text("a b\n")
    (folder / "tokenizer.json").unlink()
    write(folder, "vocab.json", a=0, b=1, ab=2)
    (folder / "merges.txt").write_text("")
    stale = dict.fromkeys(("merges_file", "tokenizer_file"), str(tmp_path / "merges.txt"))
    write(folder, "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", **stale)
    assert Tokenizer(folder).encode("ab") == [0, 1]


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json"])
def test_a_tokenizer_class_cannot_be_another_of_transformers_loaders(folder, name):
    write(folder, "tokenizer_config.json")
    fields = json.loads((folder / name).read_text())
    write(folder, name, **fields, tokenizer_class="AutoModel")
    with pytest.raises(UnusableModel, match=f"{name} sets tokenizer_class"):
        inspect(folder)


def test_a_tokenizers_own_code_is_never_run(folder, tmp_path):
    (folder / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"AutoTokenizer": ["mine.MyTokenizer", "mine.MyTokenizer"]}
    write(folder, "tokenizer_config.json", tokenizer_class="MyTokenizer", auto_map=code)
    with suppress(UnusableModel):
        inspect(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "key",
    [
        "auto_map",
        "attn_implementation",
        "_attn_implementation_internal",
        "experts_implementation",
        "configuration_files",
        "transformers_weights",
    ],
)
def test_config_keys_that_name_code_or_files_are_dropped_at_any_depth(tmp_path, key):
    write(
        tmp_path, "config.json", **{key: "x"}, text_config={key: "x"}, layers=[{key: "x", "n": 1}]
    )
    assert sanitized_config(tmp_path) == {"text_config": {}, "layers": [{"n": 1}]}


def test_a_ranker_never_loads_the_pickle_that_its_config_names(ranker):
    (ranker / "adapter_model.bin").write_text("This would fail to unpickle.")
    edit_config(ranker, transformers_weights="adapter_model.bin")
    assert len(RewardModel(ranker).rewards([[5, 6]])) == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 5000}, "num_hidden_layers to 5,000"),
        ({"num_labels": 10**5}, "num_labels to 100,000"),
        ({"vocab_size": 10**7}, "parameters, but its weights hold only"),
    ],
)
@pytest.mark.parametrize("role", ["model", "ranker"])
def test_a_config_of_absurd_sizes_is_refused_before_it_is_built(request, role, changes, message):
    repo = request.getfixturevalue("folder" if role == "model" else "ranker")
    with pytest.raises(UnusableModel, match=message):
        inspect(edit_config(repo, **changes), role)


def test_a_small_model_cannot_ask_for_huge_buffers(folder):
    sizes = {"vocab_size": 512, "n_embd": 64, "n_head": 1, "n_layer": 1}
    write(folder, "config.json", model_type="gptj", n_positions=10**12, **sizes)
    with pytest.raises(UnusableModel, match="MB of buffers"):
        inspect(folder)


def test_a_deeply_nested_config_is_refused(folder):
    (folder / "config.json").write_text("[" * 100_000)
    with pytest.raises(UnusableModel, match="is not JSON"):
        inspect(folder)


def test_an_oversized_settings_file_is_refused_in_a_folder_and_on_the_hub(
    folder, hub, hub_server, monkeypatch
):
    monkeypatch.setattr(files, "MAX_SETTINGS_BYTES", 10**4)
    with_template(folder, " " * 10**5)
    with pytest.raises(UnusableModel, match=r"chat_template\.jinja .* is larger than"):
        inspect(folder)
    hub_server.publish("hostile/huge", folder)  # Like some mirrors, it lists no sizes.
    with pytest.raises(UnusableModel, match=r"chat_template\.jinja .* is larger than"):
        prepare_layout(hub, hub.resolve("hostile/huge", None, Access()), None, Access())
    assert not list(hub.cache.rglob("chat_template.jinja"))


@pytest.mark.parametrize(
    ("template", "seconds"),
    [
        ("{% for a in range(99999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", 1),
        # More than earlier tests can have left free in this process's heap, which a fork may use.
        ("{{ ('a' * 4000000000) | length }}", 60),
    ],
    ids=["time", "memory"],
)
def test_a_chat_template_cannot_exhaust_cpu_or_memory(folder, monkeypatch, template, seconds):
    monkeypatch.setattr("gpu.model.sandbox.CPU_SECONDS", seconds)
    with pytest.raises(UnusableModel, match=r"chat template of .* too much time or memory"):
        inspect(with_template(folder, template))


@pytest.mark.parametrize(
    "start", ["{{ messages.__class__.__name__ }}", "{{ 'a' * 200000 }}", "{{ '%c' % 0 }}"]
)
def test_a_chat_template_that_reads_python_objects_or_writes_garbage_yields_no_formatter(
    folder, start
):
    assert inspect(with_template(folder, CHATML))[1].chat_formatter
    assert inspect(with_template(folder, start + CHATML))[1].chat_formatter is None


@pytest.mark.parametrize("field", ["{bot_name.__class__}", "{bot_name[0]}", "{bot_name!r}"])
def test_a_formatter_cannot_access_attributes_of_its_values(field):
    with pytest.raises(InvalidInput, match="unknown placeholder"):
        Spec.parse({"model_repo": "o/m", "formatter": {"response_template": field}})


@pytest.mark.parametrize("name", ["merges.txt", "model.safetensors"])
def test_a_link_out_of_a_folder_is_refused(folder, secret, name):
    (folder / name).unlink(missing_ok=True)
    (folder / "hop").symlink_to(secret)
    (folder / name).symlink_to("hop")
    with pytest.raises(UnusableModel, match=f"{name} .* is a link that leads out"):
        inspect(folder)


def test_a_snapshot_in_a_hub_cache_may_link_to_its_blobs_and_no_further(tiny, tmp_path, secret):
    blobs = shutil.copytree(tiny, tmp_path / "hub/models--o--m/blobs")
    snapshot = blobs.parent / "snapshots/abc"
    snapshot.mkdir(parents=True)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    (tmp_path / "latest").symlink_to(snapshot)
    assert inspect(snapshot)[0].key == inspect(tmp_path / "latest")[0].key == inspect(tiny)[0].key
    (snapshot / "merges.txt").symlink_to(secret)
    with pytest.raises(UnusableModel, match="leads out"):
        inspect(snapshot)


@pytest.mark.parametrize("prefix", ["..", "{outside}"])
def test_a_stored_index_cannot_point_outside_its_artifact(folder, tmp_path, prefix):
    (folder / "model.safetensors").rename(tmp_path / "other.safetensors")
    shard = f"{prefix.format(outside=tmp_path)}/other.safetensors"
    write(folder, "model.safetensors.index.json", weight_map={"lm_head.weight": shard})
    with pytest.raises(UnusableModel, match="not a safetensors file in it"):
        Checkpoint(folder)


@pytest.mark.parametrize("access", [Access(), ADMIN], ids=["developer", "admin"])
def test_an_adapter_on_the_hub_cannot_choose_a_server_folder(
    hub, hub_server, tiny, tmp_path, access
):
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    write(adapter, "adapter_config.json", base_model_name_or_path=str(tiny))
    (adapter / "adapter_model.safetensors").touch()
    hub_server.publish("hostile/adapter", adapter)
    source = hub.resolve("hostile/adapter", None, access)
    spec = Spec(model_repo="hostile/adapter")
    with pytest.raises(UnusableModel, match="as base_repo"):
        resolve_base(hub, source, spec, access)
    chosen = spec.model_copy(update={"base_repo": str(tiny)})
    assert resolve_base(hub, source, chosen, ADMIN).repo == str(tiny)


@pytest.mark.parametrize("spelling", ["{}", " {}/", "/{}", "/no/such/folder"])
def test_a_developer_cannot_even_tell_whether_a_folder_exists(hub, tiny, spelling):
    with pytest.raises(Forbidden):
        hub.resolve(Spec(model_repo=spelling.format(tiny)).model_repo, None, Access())


@pytest.mark.parametrize("repo", ["../model", "./model", "~/model", "file:///model", "hf.co/../m"])
@pytest.mark.parametrize("field", ["model_repo", "base_repo", "reward_repo"])
def test_relative_paths_and_file_urls_are_rejected_as_repos(field, repo):
    with pytest.raises(InvalidInput, match=field):
        Spec.parse({"model_repo": "o/m", field: repo})
