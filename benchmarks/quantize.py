"""Quantization speed, accuracy and memory, against llm-compressor. See docs/speed.md."""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from harness import (
    PADDOCK,
    SMALL,
    Samples,
    Usage,
    arguments,
    download,
    interleave,
    note,
    peer_command,
    ratios,
    report,
    run,
)
from safetensors.torch import save_file

from domain.deployment.source import CONFIG, SHARD_INDEX, SMALL_FILES
from gpu.model.architecture import empty_model
from gpu.model.experts import fused_weights
from gpu.quantize.calibration import calibration_tokens, held_out_tokens
from gpu.quantize.fidelity import compare, streamed_logits

LAYERS_PER_SHARD = 4


def synthesize(
    out: Path, layers: int, width: int, inner: int, experts: int = 0, fused: bool = False
) -> Path:
    """A sharded bf16 Llama, or Qwen3-MoE, with random weights and a real tokenizer."""
    out.mkdir()
    real = download(SMALL)
    for name in SMALL_FILES:
        if (real / name).exists():
            shutil.copyfile(real / name, out / name)
    config = json.loads((out / CONFIG).read_text()) | {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": width // 128,
        "num_key_value_heads": 8,
        "tie_word_embeddings": False,
    }
    if experts:
        config |= {
            "model_type": "qwen3_moe",
            "num_experts": experts,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": inner,
        }
    (out / CONFIG).write_text(json.dumps(config))

    model = empty_model(out)
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    if fused:
        shapes = {name: shape for name, shape in shapes.items() if ".experts." not in name}
        shapes |= {name: torch.Size(weight.shape) for name, weight in fused_weights(model).items()}
    noise = {shape: (0.02 * torch.randn(shape)).bfloat16() for shape in set(shapes.values())}
    weight_map = {}
    for name in shapes:
        if ".layers." in name:
            layer = int(name.split(".")[2])
        elif "embed" in name:
            layer = 0
        else:
            layer = layers
        weight_map[name] = f"model-{layer // LAYERS_PER_SHARD:05}.safetensors"
    for shard in set(weight_map.values()):
        tensors = {
            name: noise[shapes[name]].clone() for name in shapes if weight_map[name] == shard
        }
        save_file(tensors, out / shard, {"format": "pt"})
    (out / SHARD_INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    note(f"{out.name}: {sum(shape.numel() for shape in shapes.values()):,} parameters")
    return out


def fresh(out: Path, command: Sequence[object]) -> Usage:
    """Run a command that writes `out`, after flushing earlier runs' writes to disk."""
    shutil.rmtree(out, ignore_errors=True)
    os.sync()
    return run(command)


def speed(scratch: Path, peers: Path, rounds: int) -> Samples:
    source = synthesize(scratch / "large", 28, 3072, 8192)
    out = scratch / "out"
    ours = [PADDOCK, "quantize", source, out]

    def theirs(workers: int) -> float:
        return fresh(out, peer_command(peers, "compress.py", "s0", source, out, workers)).seconds

    trials = {workers: theirs(workers) for workers in {1, os.cpu_count() or 1}}
    note(f"llm-compressor, by its number of workers: {trials}")
    best = min(trials, key=trials.__getitem__)
    times = interleave(
        rounds,
        {
            "paddock_seconds": lambda: fresh(out, [*ours, "--no-gate"]).seconds,
            "llm_compressor_seconds": lambda: theirs(best),
        },
    )
    gate = fresh(out, ours).seconds - min(times["paddock_seconds"])
    shutil.rmtree(source)
    gain = ratios(times["llm_compressor_seconds"], times["paddock_seconds"])
    return {"vs_llm_compressor": gain, **times, "gate_seconds": [gate]}


def peak_memory(sources: Mapping[str, Path], out: Path, rounds: int) -> Samples:
    def peak(source: Path) -> float:
        return fresh(out, [PADDOCK, "quantize", source, out]).peak_megabytes

    return interleave(rounds, {key: partial(peak, source) for key, source in sources.items()})


def memory(scratch: Path, rounds: int) -> Samples:
    sources = {
        f"megabytes_{layers}_layers": synthesize(scratch / f"{layers} layers", layers, 1024, 2816)
        for layers in (4, 40)
    }
    peaks = peak_memory(sources, scratch / "out", rounds)
    shallow, deep = peaks.values()
    return {"memory_growth": ratios(deep, shallow), **peaks}


def mixture_memory(scratch: Path, rounds: int) -> Samples:
    sources = {}
    for layers, experts in ((2, 8), (16, 8), (2, 128)):
        name = f"{layers}_layers_{experts}_experts"
        sources[f"megabytes_{name}"] = synthesize(scratch / name, layers, 1024, 768, experts)
    sources["megabytes_fused"] = synthesize(scratch / "fused", 2, 1024, 768, 128, fused=True)
    peaks = peak_memory(sources, scratch / "out", rounds)
    small, deep, wide, fused = peaks.values()
    return {
        "mixture_growth_with_layers": ratios(deep, small),
        "mixture_growth_with_experts": ratios(wide, small),
        "mixture_growth_with_fused_experts": ratios(fused, small),
        **peaks,
    }


def q4(scratch: Path, peers: Path) -> Samples:
    """Both calibrate on the same rows. Both are deterministic, so one round is enough."""
    source = download(SMALL)
    ours, theirs = scratch / "ours", scratch / "theirs"
    our_time = run([PADDOCK, "quantize", source, ours, "--profile", "q4", "--no-gate"]).seconds
    groups = json.loads((ours / CONFIG).read_text())["quantization_config"]["config_groups"]
    size = groups["group_0"]["weights"]["group_size"]
    rows = scratch / "calibration.json"
    rows.write_text(json.dumps(calibration_tokens(source).tolist()))
    their_time = run(peer_command(peers, "compress.py", "gptq", source, theirs, size, rows)).seconds

    tokens = held_out_tokens(source, 8)
    expected, *actual = (streamed_logits(f, tokens, lambda _: None) for f in (source, ours, theirs))
    our_kl, their_kl = (compare(expected, logits).mean_kl for logits in actual)
    return {
        "q4_kl_vs_gptq": [our_kl / their_kl],
        "q4_kl": [our_kl],
        "gptq_kl": [their_kl],
        "q4_seconds": [our_time],
        "gptq_seconds": [their_time],
    }


def main() -> None:
    args = arguments(__doc__, ["speed", "memory", "mixture", "q4"])
    results: Samples = {}
    with tempfile.TemporaryDirectory() as scratch:
        if "memory" in args.only:
            results |= memory(Path(scratch), args.rounds)
        if "mixture" in args.only:
            results |= mixture_memory(Path(scratch), args.rounds)
        if "speed" in args.only:
            results |= speed(Path(scratch), args.peers, args.rounds)
        if "q4" in args.only:
            results |= q4(Path(scratch), args.peers)
    report(results, args.json)


if __name__ == "__main__":
    main()
