"""`paddock run` as a new user runs it: an installed wheel, a real model and an empty cache."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.platform import QUICK, paddock, processes_of

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_wheel_takes_the_real_model_through_every_stage_on_a_fresh_machine(tmp_path):
    rules = (ROOT / ".dockerignore").read_text().split()
    (context := tmp_path / "context").mkdir()  # only what the images are built from
    subprocess.run(["cp", "-a", *(ROOT / r[1:] for r in rules if r[0] == "!"), context], check=True)
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, context], check=True)
    # An environment with the wheel alone, which borrows the dependencies but not the checkout.
    venv.create(tmp_path / "env")
    [site] = tmp_path.glob("env/lib/*/site-packages")
    install = ["install", "--no-deps", *tmp_path.glob("*.whl")]
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "env/bin/python"]
    subprocess.run([*pip, *install], check=True)
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    for package in ("paddock", "flows", "services", "blocks", "gpu", "domain"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text("raise SystemExit('shadowed')")
    spec = {"generation_params": {"max_input_tokens": 256, "max_output_tokens": 24, "best_of": 2}}
    home = tmp_path / "home"
    done = paddock(
        *("run", "--spec", "-", "--json"),
        stdin=json.dumps(spec),
        executable=tmp_path / "env/bin/paddock",
        home=home,
        cwd=tmp_path,
        HF_HOME=str(tmp_path / "empty"),
        HF_HUB_CACHE=str(tmp_path / "empty/hub"),
        **QUICK,
    )

    assert done.returncode == 0, done.stderr
    record = json.loads(done.stdout)
    assert record["model_num_parameters"] == 134_515_008
    assert record["fidelity"]["mean_kl"] < 0.01
    assert len(record["stress_check"]["percentiles"]) == 12
    assert record["peak_throughput"] > 0
    assert record["family_friendly"]["samples"] == 8
    assert 0 <= record["family_friendly_score"] <= 1
    assert record["reply"]
    shutil.rmtree(tmp_path / "empty")
    assert processes_of(home) == []
