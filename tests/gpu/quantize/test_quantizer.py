import json
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

from blocks.hub import Hub
from domain.errors import Cancelled, StorageError, UnusableModel
from gpu.model.architecture import decoder_layers
from gpu.model.lazy_model import LazyModel
from gpu.quantize.calibration import calibration_tokens, held_out_tokens
from gpu.quantize.fidelity import measure_fidelity
from tests.support.artifacts import quantize
from tests.support.checkpoints import save_model
from tests.support.decoding import (
    assert_transformers_agrees_with_the_engine,
    reference,
)

CPU = torch.device("cpu")


def no_report(_):
    pass


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr("gpu.quantize.quantizer.PART_WEIGHTS", 20_000)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"shard": "100KB", "dtype": torch.bfloat16, "tie_word_embeddings": True}),
        ("llama", {"intermediate_size": 70}),  # does not fill its last int32
        ("qwen2", {"dtype": torch.float16}),
        ("gemma2", {"head_dim": 32, "attn_logit_softcapping": None}),
        ("gptj", {"rotary_dim": 8}),
        ("gpt_neox", {}),  # its head is renamed on loading
    ],
)
def test_transformers_agrees_on_other_checkpoints(tmp_path, model_type, changes):
    quantize(save_model(tmp_path / "source", model_type, **changes), tmp_path / "out")
    assert "quantization_config" in json.loads((tmp_path / "out/config.json").read_text())
    assert_transformers_agrees_with_the_engine(tmp_path / "out")


def test_layers_outside_the_format_are_left_unquantized_and_reported(tmp_path):
    source = save_model(tmp_path / "source", "gpt2")
    manifest = quantize(source, tmp_path / "out")
    assert len(manifest.unquantized_layers) == 8
    assert "transformer.h.0.attn.c_attn" in manifest.unquantized_warning
    assert measure_fidelity(source, tmp_path / "out", no_report).mean_kl == 0


def test_none_keeps_every_weight(tiny, tmp_path):
    quantize(tiny, tmp_path, "none")
    torch.testing.assert_close(
        reference(tmp_path).state_dict(), reference(tiny).state_dict(), atol=0, rtol=0
    )


def test_the_gate_reports_the_kl_divergence_that_transformers_computes(tiny, tmp_path):
    quantize(tiny, tmp_path)
    tokens = held_out_tokens(tiny)
    with torch.no_grad():
        p = reference(tiny)(tokens).logits.log_softmax(-1)
        q = reference(tmp_path)(tokens).logits.log_softmax(-1)
    fidelity = measure_fidelity(tiny, tmp_path, no_report)
    assert fidelity.mean_kl == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=0.02)


@torch.inference_mode()
def test_the_gate_loads_one_layer_at_a_time(tmp_path):
    lazy = LazyModel(save_model(tmp_path, num_hidden_layers=5), CPU)
    lazy.stream_layers()
    layers = decoder_layers(lazy.model).values()
    loaded = []
    for layer in layers:
        layer.mlp.register_forward_hook(
            lambda *_: loaded.append(
                sum(each.mlp.up_proj.weight.is_contiguous() for each in layers)
            )
        )
    lazy.model(torch.tensor([[1, 2, 3]]), use_cache=False)
    assert loaded == [1] * 5


@pytest.mark.parametrize("quantization", ["s0", "q4", "fp8"])
def test_an_interrupted_run_keeps_its_finished_parts(tmp_path, small_parts, quantization):
    source = save_model(tmp_path / "source", shard="100KB")
    out = tmp_path / "out"
    first, second, whole = [], [], []

    def writes(details):
        return [detail for detail in details if detail.startswith("writing")]

    def interrupt(detail):
        if len(list(out.glob("*.safetensors"))) == 3:
            raise Cancelled("Enough.")
        first.append(detail)

    with pytest.raises(Cancelled):
        quantize(source, out, quantization, report=interrupt)
    resumed = quantize(source, out, quantization, report=second.append)
    assert resumed == quantize(source, tmp_path / "whole", quantization, report=whole.append)
    assert writes(first)
    assert writes(first) + writes(second) == writes(whole)
    for name in resumed.files:
        assert (out / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


@pytest.mark.parametrize("quantization", ["s0", "q4"])
def test_parts_are_uploaded_while_later_shards_still_download(
    tmp_path, small_parts, monkeypatch, quantization
):
    source = save_model(tmp_path / "source", shard="100KB", num_hidden_layers=4)
    last = sorted(source.glob("*.safetensors"))[-1].name
    uploaded = threading.Event()
    fetch = Hub.fetch

    def slow_fetch(self, source, name, *args, **options):
        assert name != last or uploaded.wait(60), "the last shard was needed first"
        return fetch(self, source, name, *args, **options)

    monkeypatch.setattr(Hub, "fetch", slow_fetch)
    assert quantize(source, tmp_path / "out", quantization, upload=lambda _: uploaded.set()).files


@pytest.mark.parametrize(
    ("sizes", "group", "unquantized_layers"),
    [
        ({"hidden_size": 128, "intermediate_size": 256}, 128, 0),
        ({"intermediate_size": 96}, 32, 0),
        ({"intermediate_size": 70}, 64, 2),
    ],
)
def test_q4_picks_a_group_size_that_divides_the_layers_and_skips_the_rest(
    tmp_path, sizes, group, unquantized_layers
):
    out = tmp_path / "out"
    manifest = quantize(save_model(tmp_path / "source", **sizes), out, "q4")
    scheme = json.loads((out / "config.json").read_text())["quantization_config"]
    assert scheme["config_groups"]["group_0"]["weights"]["group_size"] == group
    assert len(manifest.unquantized_layers) == unquantized_layers
    assert_transformers_agrees_with_the_engine(out)


def test_the_gate_measures_on_text_that_calibration_never_saw(tiny):
    def phrases(rows):
        return {tuple(row[at : at + 48]) for row in rows.tolist() for at in range(len(row) - 48)}

    assert not phrases(held_out_tokens(tiny)) & phrases(calibration_tokens(tiny))


def test_a_failed_upload_fails_the_build(tiny, tmp_path):
    def refuse(file):
        raise StorageError("The bucket is full.")

    with pytest.raises(StorageError, match="full"):
        quantize(tiny, tmp_path, upload=refuse)


@pytest.mark.parametrize("quantization", ["s0", "fp8"])
def test_weights_that_contain_nan_are_rejected(tmp_path, quantization):
    path = save_model(tmp_path / "source") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["model.layers.1.mlp.up_proj.weight"][3, 3] = torch.nan
    save_file(tensors, path)
    with pytest.raises(UnusableModel, match=r"layers\.1\.mlp\.up_proj\.weight contains NaN"):
        quantize(path.parent, tmp_path / "out", quantization)
