import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from domain.errors import Cancelled, LowFidelity, StorageError, UnusableModel
from gpu.architecture import decoder_layers
from gpu.decoder import load_decoder
from gpu.fidelity import chat_tokens, compare, measure_fidelity
from gpu.hollow import HollowModel
from tests.support.artifacts import quantize
from tests.support.checkpoints import save_model

CPU = torch.device("cpu")


def quietly(_):
    pass


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.inference_mode()
def engine_logits(folder, tokens, prompt=8, device=CPU):
    decoder = load_decoder(folder, device)
    memory, first = decoder.prefill(tokens[:prompt], 1, len(tokens))
    later = [decoder.step([memory], [[token]])[0] for token in tokens[prompt:]]
    return torch.stack([first, *later]).cpu()


def assert_transformers_agrees_with_the_engine(artifact):
    tokens = chat_tokens(artifact)[0, :48]
    with torch.no_grad():
        theirs = load(artifact)(tokens[None]).logits[0, 7:]
    agreement = compare(theirs, engine_logits(artifact, tokens.tolist()))
    assert agreement.mean_kl < 1e-4
    assert agreement.top1_agreement > 0.95


@pytest.fixture(scope="module")
def real_artifact(smollm, tmp_path_factory):
    out = tmp_path_factory.mktemp("s0")
    return out, quantize(smollm, out)


def test_transformers_loads_the_real_artifact_and_agrees_with_the_engine(real_artifact):
    assert_transformers_agrees_with_the_engine(real_artifact[0])


def test_the_real_artifact_is_smaller_and_passes_its_gate(smollm, real_artifact):
    out, manifest = real_artifact
    assert manifest.facts.num_parameters == 134_515_008
    assert sum(manifest.files.values()) < 0.65 * (smollm / "model.safetensors").stat().st_size
    fidelity = measure_fidelity(smollm, out, quietly)
    assert 0 < fidelity.mean_kl < 0.01
    with pytest.raises(LowFidelity, match="Resubmit with quantization none"):
        fidelity.check("s0", fidelity.mean_kl / 2)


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


def test_layers_outside_the_format_are_left_alone_and_reported(tmp_path):
    source = save_model(tmp_path / "source", "gpt2")
    manifest = quantize(source, tmp_path / "out")
    assert len(manifest.left_alone) == 8
    assert "transformer.h.0.attn.c_attn" in manifest.left_alone_note
    assert measure_fidelity(source, tmp_path / "out", quietly).mean_kl == 0


def test_none_keeps_every_weight(tiny, tmp_path):
    quantize(tiny, tmp_path, "none")
    torch.testing.assert_close(load(tmp_path).state_dict(), load(tiny).state_dict(), atol=0, rtol=0)


def test_the_gate_measures_what_transformers_does(tiny, tmp_path):
    quantize(tiny, tmp_path)
    with torch.no_grad():
        p, q = (load(f)(chat_tokens(tiny)).logits.log_softmax(-1) for f in (tiny, tmp_path))
    fidelity = measure_fidelity(tiny, tmp_path, quietly)
    assert fidelity.mean_kl == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=0.02)


@torch.inference_mode()
def test_the_gate_holds_one_layer_at_a_time(tmp_path):
    hollow = HollowModel(save_model(tmp_path, num_hidden_layers=5), CPU)
    hollow.stream()
    layers, loaded = decoder_layers(hollow.model).values(), []
    for layer in layers:
        layer.mlp.register_forward_hook(
            lambda *_: loaded.append(sum(not each.mlp.up_proj.weight.is_meta for each in layers))
        )
    hollow.model(torch.tensor([[1, 2, 3]]), use_cache=False)
    assert loaded == [1] * 5


def test_an_interrupted_run_keeps_its_finished_parts(tmp_path):
    source, out = save_model(tmp_path / "source", shard="100KB"), tmp_path / "out"
    first, second, whole = [], [], []

    def interrupt(detail):
        if len(list(out.glob("*.safetensors"))) == 3:
            raise Cancelled("Enough.")
        first.append(detail)

    with pytest.raises(Cancelled):
        quantize(source, out, report=interrupt)
    resumed = quantize(source, out, report=second.append)
    assert resumed == quantize(source, tmp_path / "whole", report=whole.append)
    assert first
    assert first + second == whole


def test_a_store_that_refuses_fails_the_build(tiny, tmp_path):
    def refuse(file):
        raise StorageError("The bucket is full.")

    with pytest.raises(StorageError, match="full"):
        quantize(tiny, tmp_path, upload=refuse)


def test_weights_that_hold_nan_are_refused(tmp_path):
    path = save_model(tmp_path / "source") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["model.layers.1.mlp.up_proj.weight"][3, 3] = torch.nan
    save_file(tensors, path)
    with pytest.raises(UnusableModel, match=r"layers\.1\.mlp\.up_proj\.weight holds NaN"):
        quantize(path.parent, tmp_path / "out")


@pytest.mark.cuda
def test_cuda_agrees_with_the_cpu(real_artifact):
    artifact = real_artifact[0]
    tokens = chat_tokens(artifact)[0, :48].tolist()
    on_gpu = engine_logits(artifact, tokens, device=torch.device("cuda"))
    assert compare(engine_logits(artifact, tokens), on_gpu).mean_kl < 0.01
