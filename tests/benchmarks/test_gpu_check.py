"""`scripts/gpu-check`, as far as it runs without a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.gpu_check import limits
from benchmarks.gpu_check.cuda_tests import run_cuda_tests
from benchmarks.gpu_check.limits import Deadline, Skipped, place
from benchmarks.gpu_check.results import Case, CudaTests, Results
from benchmarks.gpu_check.runner import Runner
from benchmarks.gpu_check.shapes import write_description, write_weights
from blocks.host import machine
from domain.deployment.latency import Level
from gpu.model.tokenizer import Tokenizer

ROOT = Path(__file__).parents[2]


def gpu_check(folder, *args, **variables):
    own = {"VIRTUAL_ENV": sys.prefix, "PADDOCK_HOME": str(folder / "home")}
    command = [ROOT / "scripts/gpu-check", "--scratch", folder, *args]
    environment = os.environ | own | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True, cwd=folder)


@pytest.fixture(autouse=True)
def quick_pytest(monkeypatch):
    """The pytest that these tests start needs no plugin, and loading them takes seconds."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")


def level(clients, latency):
    return Level.of(clients, [latency] * clients, latency)


def marked_tests(folder, *bodies):
    tests = [f"@pytest.mark.cuda\ndef test_{n}(): {body}" for n, body in enumerate(bodies)]
    unmarked = "def test_other(): assert False"
    (folder / "test_marked.py").write_text("\n".join(["import pytest", *tests, unmarked]))
    return folder / "test_marked.py"


@pytest.mark.slow
def test_the_tiny_shape_is_quantized_served_and_profiled(tmp_path):
    tests = marked_tests(tmp_path, "pass")
    before = set(tmp_path.iterdir())
    options = ["--tiny", "--json", "--engines", "builtin", "--seconds", "1400", "--tests", tests]
    done = gpu_check(tmp_path, *options, PADDOCK_KL_LIMIT_S0="1e-12")

    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert results["hardware"].startswith(machine.hardware(0))
    assert results["cuda_tests"]["passed"] == 1
    [case] = results["cases"]
    assert (case["shape"], case["quantization"], case["outcome"]) == ("tiny", "s0", "passed")
    assert case["seconds_to_deployed"] > case["quantize_seconds"] + case["start_seconds"]
    assert 2000 < case["input_tokens"] <= 2048
    assert case["levels"][0]["samples"] == 3
    assert "fidelity: mean KL" in done.stderr
    left = {path for path in tmp_path.iterdir() if not path.name.endswith(("cache", "cache__"))}
    assert left == before


def test_without_a_gpu_it_says_so(tmp_path):
    done = gpu_check(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert done.stderr.startswith("No NVIDIA GPU was found.")
    assert "--tiny" in done.stderr


@pytest.mark.parametrize(("shape", "parameters"), [("8B", 8_030_261_248), ("24B", 23_572_403_200)])
def test_a_shape_has_the_size_of_its_real_model(tmp_path, shape, parameters):
    assert write_description(shape, tmp_path).num_parameters == parameters
    assert Tokenizer(tmp_path).decode([128_000]) == " w128000"


def test_the_weights_are_random_and_differ_between_layers(tmp_path):
    write_description("tiny", tmp_path)
    write_weights(tmp_path, lambda _: None)
    weights = {}
    for shard in tmp_path.glob("*.safetensors"):
        weights |= load_file(shard)
    first, second = (weights[f"model.layers.{n}.mlp.up_proj.weight"] for n in (0, 1))
    assert float(first.float().std()) == pytest.approx(0.02, rel=0.1)
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ("card", "disk", "seconds", "reason"),
    [
        (24e9, 1e12, 1e6, "with its KV cache, and the card has 24 GB"),
        (48e9, 60e9, 1e6, "It needs 47.1 GB and 24.9 GB of space, and there is room for 60 GB"),
        (48e9, 1e12, 0, "The 0 s are up"),
    ],
)
def test_what_the_machine_cannot_hold_is_skipped_with_the_reason(
    tmp_path, monkeypatch, card, disk, seconds, reason
):
    monkeypatch.setattr(limits, "room", lambda _: disk)
    cases = [Case("24B", "s0", "vllm"), Case("24B", "s0", "builtin")]
    Runner(None, [tmp_path], Deadline(seconds), card).run(cases)
    assert [(case.outcome, reason in case.note) for case in cases] == [("skipped", True)] * 2
    assert not Results("card", cases).succeeded
    assert list(tmp_path.iterdir()) == []


def test_folders_on_one_disk_share_its_room_and_another_disk_adds_to_it(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "room", lambda _: 60)
    other_disk = Path("/dev")
    assert place([47, 25], [tmp_path, other_disk]) == [tmp_path, other_disk]
    with pytest.raises(Skipped):
        place([47, 25], [tmp_path, tmp_path.parent])


@pytest.mark.parametrize(
    ("bodies", "seconds", "expected"),
    [
        (["pass", "assert False"], 600, "1 passed, 1 failed, 0 skipped"),
        (["pytest.skip('no Hub')"], 600, "0 passed, 0 failed, 1 skipped. Skipped: no Hub."),
        ([], 600, "pytest ran none of them"),
        (["__import__('signal').pause()"], 1, "stopped after 1 s"),
    ],
)
def test_on_a_gpu_the_cuda_tests_fail_unless_they_run_and_pass(tmp_path, bodies, seconds, expected):
    result = run_cuda_tests([marked_tests(tmp_path, *bodies)], tmp_path, seconds, on_gpu=True)
    assert result.outcome == "failed"
    assert expected in str(result)


def test_the_report_has_the_card_and_each_cases_figures_or_reason():
    measured = Case("24B", "s0", "vllm", seconds_to_deployed=201.4)
    measured.levels = [level(1, 2.1), level(3, 3.6), level(5, 4.9)]
    measured.finish()
    slow = Case("24B", "s0", "builtin", levels=[level(1, 9)])
    slow.finish()
    results = Results("NVIDIA L40S, 48 GB", [measured, slow], CudaTests("passed", "", 4))

    lines = [" ".join(line.split()) for line in str(results).splitlines()]
    assert lines[:2] == ["NVIDIA L40S, 48 GB", "CUDA tests: 4 passed, 0 failed, 0 skipped."]
    assert "| 24B s0 on vllm | - | - | 201 | 2.10 | 0.85 | 1.02 |" in lines  # 3.15 clients / 3.7 s
    assert "24B s0 on builtin passed. Latency was above 3.7 s at every concurrency tried." in lines
    assert results.succeeded
    slow.outcome = "failed"
    assert not results.succeeded
