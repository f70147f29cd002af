import warnings

import pytest
import torch

from domain.errors import PaddockError
from gpu.device import _has_gpu, device
from tests.support import nvidia_smi
from tests.support.nvidia_smi import L40S, T4, V100, uuid


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets the GPUs, and what torch was built for and reports."""

    def set_up(*gpus, cuda="13.0", works=False, warning=None, **options):
        def is_available():
            if warning:
                warnings.warn(warning, stacklevel=1)
            return works

        if gpus:
            nvidia_smi.install(tmp_path, *gpus, **options)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("NVIDIA_VISIBLE_DEVICES", raising=False)
    _has_gpu.cache_clear()
    yield set_up
    _has_gpu.cache_clear()


@pytest.mark.parametrize(
    ("gpu", "state", "message"),
    [
        (L40S, {"cuda": None}, "a build without CUDA.*pip install torch==="),
        (L40S, {"driver": "570.172.08"}, "570.172.08, and torch's CUDA 13.0 needs 580"),
        (L40S, {"fault": "mismatch"}, "version mismatch"),
        (L40S, {"warning": "CUDA initialization: Error 802"}, "cannot use the NVIDIA L40S.*802"),
        (V100, {"works": True}, "capability 7.0, and this build of torch needs 7.5"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_an_error(machine, monkeypatch, gpu, state, message):
    machine(gpu, **state)
    with pytest.raises(PaddockError, match=message):
        device()
    assert device(on_cpu=True).type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert device().type == "cpu"


def test_an_older_driver_is_fine_if_torch_works_with_it(machine):
    machine(T4, cuda="12.6", works=True, driver="550.163.01")
    assert device().type == "cuda"


@pytest.mark.parametrize("assigned", ["void", "all", ""])
def test_a_container_that_was_given_no_gpu_uses_the_cpu(machine, monkeypatch, assigned):
    machine()
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", assigned)
    assert device().type == "cpu"


def test_a_container_with_a_gpu_but_no_driver_is_an_error(machine, monkeypatch):
    machine()
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", uuid(0))
    with pytest.raises(PaddockError, match="runtimeClassName"):
        device()
