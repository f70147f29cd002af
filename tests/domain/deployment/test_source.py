import pytest

from domain.deployment.source import (
    Source,
    merged_files,
    model_files,
    shards_in_index,
)
from domain.errors import UnusableModel

SMALL = ["config.json", "tokenizer.json"]


@pytest.mark.parametrize(
    "weights",
    [["model.safetensors"], ["model.safetensors.index.json", "a.safetensors", "b.safetensors"]],
)
def test_neither_code_nor_pickles_are_among_a_models_files(weights):
    names = [*SMALL, *weights, "modeling.py", "pytorch_model.bin", "onnx/model.safetensors"]
    names += ["adapter_config.json", "adapter_model.safetensors"]  # left over from before a merge
    assert model_files("o/m", names) == (*SMALL, *weights)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([*SMALL, "pytorch_model.bin"], "only pickled weights.*Convert"),
        (["model.Q4_K_M.gguf"], "only GGUF.*Submit the safetensors repo"),
        (["adapter_config.json", "adapter_model.bin"], "an adapter.*Save it again"),
        ([*SMALL, "final/model.safetensors"], "in its root"),
        (["README.md"], "no model weights"),
        (["model.safetensors", "tokenizer.json"], "no config.json"),
        (["model.safetensors", "config.json"], "no tokenizer"),
    ],
)
def test_a_repo_that_cannot_work_is_rejected_with_its_own_remedy(names, message):
    with pytest.raises(UnusableModel, match=f"^o/m .*{message}"):
        model_files("o/m", names)


@pytest.mark.parametrize("own_template", [False, True])
def test_an_adapters_tokenizer_replaces_all_of_the_bases(own_template):
    def source(*files):
        return Source(repo="o/m", revision="r", key="k", files=files)

    adapter = source("tokenizer.json")
    base = source("config.json", "merges.txt", "chat_template.jinja")
    template = {} if own_template else {"chat_template.jinja": base}
    expected = {"config.json": base, "tokenizer.json": adapter, **template}
    assert merged_files(adapter, base, own_template) == expected


def test_an_index_lists_each_of_its_shards_once():
    index = {"weight_map": {"x": "b.safetensors", "y": "a.safetensors", "z": "b.safetensors"}}
    names = ["a.safetensors", "b.safetensors", "unused.safetensors"]
    assert shards_in_index("o/m", index, names) == ("a.safetensors", "b.safetensors")


@pytest.mark.parametrize(
    "weight_map", [None, {}, {"x": "lost.safetensors"}, {"x": "../a.safetensors"}, {"x": "a.bin"}]
)
def test_an_index_may_list_only_safetensors_files_in_the_repo(weight_map):
    with pytest.raises(UnusableModel, match="lists"):
        shards_in_index("o/m", {"weight_map": weight_map}, ["../a.safetensors", "a.bin"])
