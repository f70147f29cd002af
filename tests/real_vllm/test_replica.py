"""A replica's start, failure and sleep, with a vLLM that really serves."""

import shutil

import pytest

from blocks.host.processes import ProcessTable
from domain.errors import ReplicaError
from services.runs import sleep
from tests.gpu.families.tiny import save_family
from tests.support.checkpoints import edit_config, save_model
from tests.support.one_gpu import one_gpu

pytestmark = pytest.mark.vllm


@pytest.fixture
def machine(tmp_path, monkeypatch, real_vllm):
    with one_gpu(tmp_path / "home", monkeypatch, real_vllm, replica_start_timeout=1200) as running:
        yield running


def test_a_multimodal_model_is_served_as_text_and_answers_the_same_after_a_sleep(machine, tmp_path):
    """On a CPU, vLLM's sleep pauses its engine and drops its cache, but moves no weights."""
    machine.store("artifact-a", save_family(tmp_path / "gemma", "gemma3", {"head_dim": 64}))
    spec = machine.spec("artifact-a")
    before = machine.chat(spec)
    assert sleep.put_to_sleep(machine.context, spec.name, waking="another") == ""
    assert machine.sleepers() == [spec.name]
    assert sleep.resume(machine.context, spec, slot=0)
    assert machine.chat(spec) == before
    output = "\n".join(machine.runtime.output(spec.name))
    assert "seconds to fall asleep" in output
    assert "seconds to wake up" in output

    processes = before[1].children(recursive=True)
    assert any(each.name().startswith("VLLM::") for each in processes)
    ProcessTable(machine.runtime.folder).stop(spec.name, grace=0)  # as a platform's stop does
    assert not [each for each in processes if each.is_running() and each.status() != "zombie"]


def test_a_model_that_cannot_load_fails_for_good_with_the_engines_own_error(machine, tmp_path):
    model = save_model(tmp_path / "model", hidden_size=128, num_attention_heads=2)
    broken = edit_config(shutil.copytree(model, tmp_path / "broken"), intermediate_size=256)
    spec = machine.spec("artifact-a").model_copy(update={"model_uri": str(broken)})
    with pytest.raises(ReplicaError, match=r"Cannot load the model: .*exceeds dimension size"):
        machine.chat(spec)
    assert not machine.runtime.problem(spec.name).killed
