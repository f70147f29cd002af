import pytest

from blocks.host import machine
from domain.errors import PaddockError
from services.submissions.placement import _gpu_bytes
from tests.support import nvidia_smi
from tests.support.nvidia_smi import GB10, L40S, RTX_3090, uuid


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("NVIDIA_VISIBLE_DEVICES", raising=False)
    machine.visible_gpus.cache_clear()
    yield lambda *gpus, **options: nvidia_smi.install(tmp_path, *gpus, **options)
    machine.visible_gpus.cache_clear()


def test_a_machine_without_nvidia_smi_has_no_gpu(plug_in):
    assert (machine.gpus(), machine.slot_environment(0)) == ([], {})


def test_each_gpu_is_a_slot_and_further_slots_share_them(plug_in):
    plug_in(L40S, RTX_3090)
    assert machine.capacity(None, None).slots == 2
    pinned = [machine.slot_environment(slot)["CUDA_VISIBLE_DEVICES"] for slot in range(3)]
    assert pinned == [uuid(0), uuid(1), uuid(0)]
    assert machine.hardware(1) == "NVIDIA GeForce RTX 3090"
    assert _gpu_bytes() == 24 * 2**30


@pytest.mark.parametrize(
    ("chosen", "names"),
    [
        ("", []),
        ("-1", []),
        ("1, 0", [RTX_3090["name"], L40S["name"]]),
        ("1,-1,0", [RTX_3090["name"]]),
        (uuid(1)[:8], [RTX_3090["name"]]),
    ],
)
def test_cuda_visible_devices_chooses_gpus(plug_in, monkeypatch, chosen, names):
    plug_in(L40S, RTX_3090)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen)
    assert [gpu.name for gpu in machine.visible_gpus()] == names
    assert set(machine.gpus()) <= {uuid(0), uuid(1)}


def test_choosing_a_gpu_that_does_not_exist_is_an_error(plug_in, monkeypatch):
    plug_in(L40S)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with pytest.raises(PaddockError, match="names '1', and this machine's GPUs are 0"):
        machine.gpus()


def test_a_gpu_may_have_no_memory_of_its_own(plug_in):
    plug_in(GB10)
    assert [(gpu.capability, gpu.memory) for gpu in machine.visible_gpus()] == [(12.1, None)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fault": "mismatch"}, "version mismatch.*reboot"),
        ({"fault": "not loaded"}, "couldn't communicate.*Repair"),
        ({"fault": "no devices"}, "No devices were found"),
        ({"driver": "470.256.02"}, "too old.*580"),
    ],
)
@pytest.mark.parametrize(
    "no_gpu", [("CUDA_VISIBLE_DEVICES", ""), ("NVIDIA_VISIBLE_DEVICES", "void")]
)
def test_a_broken_driver_is_an_error_unless_no_gpu_is_wanted(
    plug_in, monkeypatch, options, message, no_gpu
):
    plug_in(L40S, **options)
    with pytest.raises(PaddockError, match=f'{message}.*CUDA_VISIBLE_DEVICES=""'):
        machine.gpus()
    monkeypatch.setenv(*no_gpu)
    assert machine.gpus() == []
