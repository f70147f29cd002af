import json
import os
import shutil
import subprocess
import sys

import psutil
import pytest
import torch

from blocks.host import machine, vllm_environment
from blocks.host.processes import ProcessTable
from blocks.settings import Settings
from domain.deployment.engines import VLLM_VERSION
from domain.errors import PaddockError
from domain.submission.lifecycle import Status
from paddock.local import engine_choice
from paddock.local.engine_choice import check_vllm_can_run, choose_engine
from paddock.local.forkserver import FLOWS
from paddock.local.launcher import launch
from services.context import Context
from tests.support import nvidia_smi
from tests.support.homes import home_with_a_submission
from tests.support.ledger import move, submit
from tests.support.nvidia_smi import L40S, T4, V100, uuid
from tests.support.platform import paddock, processes_of
from tests.support.wheels import offer_vllm


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    """A machine whose PATH has only the stand-in for nvidia-smi, and a compiler."""
    programs = tmp_path / "bin"
    programs.mkdir()
    (programs / "gcc").touch(0o755)
    monkeypatch.setenv("PATH", str(programs))
    for name in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "CC", "PADDOCK_ENGINE"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "Python.h").touch()
    monkeypatch.setattr(engine_choice, "PYTHON_HEADER", tmp_path / "Python.h")
    machine.visible_gpus.cache_clear()
    yield lambda *gpus, **options: gpus and nvidia_smi.install(programs, *gpus, **options)
    machine.visible_gpus.cache_clear()


@pytest.mark.parametrize(
    ("gpus", "setting", "engine", "warning"),
    [
        ([], None, "builtin", ""),
        ([], "vllm", "vllm", ""),
        ([L40S], None, "vllm", ""),
        ([L40S], "builtin", "builtin", ""),
        ([L40S, T4], None, "builtin", "no bfloat16 on the Tesla T4"),
        ([T4], "vllm", "vllm", ""),
    ],
)
def test_the_gpu_chooses_the_engine_unless_the_setting_does(
    plug_in, tmp_path, monkeypatch, gpus, setting, engine, warning
):
    plug_in(*gpus)
    monkeypatch.setenv("PADDOCK_ENGINE", setting or "")
    choice = choose_engine(Settings(home=tmp_path), migrate=False)
    assert (choice.engine, bool(choice.warning)) == (engine, bool(warning))
    assert warning in choice.warning


def test_reading_the_settings_does_not_look_at_the_gpu(plug_in):
    """Otherwise a cluster's pods would disagree, and a client would need the driver."""
    plug_in(L40S, fault="mismatch")
    assert Settings().engine == "builtin"


def test_a_home_keeps_the_built_in_engine_while_a_submission_needs_it(plug_in, tmp_path):
    plug_in(L40S)
    settings = Settings(home=tmp_path)
    ledger = Context.configured(settings).ledger
    ledger.migrate()
    plain = move(ledger, submit(ledger), Status.DEPLOYED)
    dry = move(ledger, submit(ledger, generation_params={"dry_multiplier": 0.8}), Status.DEPLOYED)

    engine, warning = choose_engine(settings, migrate=False)
    assert (engine, dry.id in warning, plain.id in warning) == ("builtin", True, False)
    engine, warning = choose_engine(Settings(home=tmp_path, engine="vllm"), migrate=False)
    assert (engine, f"will fail on vLLM: {dry.id}" in warning) == ("vllm", True)
    move(ledger, dry, Status.INACTIVE)
    assert choose_engine(settings, migrate=False) == ("vllm", "")


def test_so_does_an_architecture_that_vllm_lacks(plug_in, tmp_path, tiny):
    context, submission = home_with_a_submission(tmp_path / "home", tiny)
    plug_in(L40S)
    machine.visible_gpus.cache_clear()
    assert choose_engine(context.settings, migrate=False).engine == "vllm"
    plan = submission.plan.model_dump()
    plan["model"]["facts"]["architecture"] = "XGLMForCausalLM"
    context.ledger.submissions.update(submission.id, plan=submission.plan.model_validate(plan))
    engine, warning = choose_engine(context.settings, migrate=False)
    assert (engine, "XGLMForCausalLM" in warning) == ("builtin", True)


@pytest.mark.parametrize(
    ("gpus", "driver", "missing", "message"),
    [
        ([], "", "", "only for an NVIDIA GPU"),
        ([L40S], "570.172.08", "", "driver is 570.172.08, and vLLM .* needs 580"),
        ([V100], "580.95.05", "", "capability 7.0"),
        ([L40S], "580.95.05", "bin/gcc", "Install gcc"),
        ([L40S], "580.95.05", "Python.h", "python3-dev"),
    ],
)
def test_what_vllm_needs_is_checked_before_it_is_installed(
    plug_in, tmp_path, gpus, driver, missing, message
):
    plug_in(*gpus, driver=driver)
    if missing:
        (tmp_path / missing).unlink()
    with pytest.raises(PaddockError, match=message):
        check_vllm_can_run()


@pytest.mark.skipif(torch.version.cuda is not None, reason="needs a torch without CUDA")
def test_up_stops_at_a_torch_without_cuda(plug_in, tmp_path):
    plug_in(L40S)
    done = paddock("up", "--port", 0, home=tmp_path / "home")
    assert done.returncode == 1
    [line] = done.stderr.splitlines()[-1:]
    assert line.startswith(f"Error: torch {torch.__version__} is a build without CUDA")
    assert processes_of(tmp_path / "home") == []


def test_doctor_names_a_broken_driver(plug_in, tmp_path):
    plug_in(L40S, fault="mismatch")
    done = paddock("doctor", "--json", home=tmp_path / "home", HF_HUB_OFFLINE="1")
    [gpu] = [each for each in json.loads(done.stdout) if each["check"] == "gpu"]
    assert (gpu["ok"], "version mismatch" in gpu["detail"]) == (False, True)


def test_the_forkserver_loads_no_torch_on_a_machine_with_a_gpu(plug_in):
    plug_in(L40S)
    code = "import sys, paddock.local.forkserver as f; f.preload(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert set(FLOWS) <= set(loaded)
    assert "torch" not in loaded


@pytest.mark.slow
def test_the_first_start_installs_vllm_for_the_platforms_processes(plug_in, tmp_path, monkeypatch):
    plug_in(L40S)
    offer_vllm(monkeypatch, tmp_path / "wheels", VLLM_VERSION)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(engine_choice, "check_gpus", lambda: None)  # This torch has no GPU.
    home = tmp_path / "home"
    reports, notices = [], []
    with launch(Settings(home=home, port=0, prefect_port=0), reports.append, notices.append):
        runner = ProcessTable(home / "services").running("runner")
        variables = psutil.Process(runner.pid).environ()
    assert (variables["PADDOCK_ENGINE"], variables["CUDA_VISIBLE_DEVICES"]) == ("vllm", uuid(0))
    assert variables["PATH"].startswith(os.environ["PATH"])
    assert (
        shutil.which("vllm", path=variables["PATH"]) == f"{vllm_environment.bin_folder(home)}/vllm"
    )
    assert [notice.split(" into ")[0] for notice in notices] == [f"Installing vLLM {VLLM_VERSION}"]
    assert reports[0].startswith("Installing vLLM: ")
