"""The rules of the layout that import-linter cannot check."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[1]
PACKAGES = ("paddock", "flows", "services", "blocks", "gpu", "domain")


def test_no_folder_has_more_than_20_modules():
    sizes = Counter(path.parent for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
    del sizes[ROOT / "blocks/ledger/migrations/versions"]  # Migrations are never squashed.
    assert {folder: size for folder, size in sizes.items() if size > 20} == {}


def test_each_file_in_flows_is_a_deployed_flow():
    deployments = yaml.safe_load((ROOT / "prefect.yaml").read_text())["deployments"]
    names = {path.stem for path in (ROOT / "flows").glob("*.py")} - {"__init__"}
    assert {each["entrypoint"] for each in deployments} == {f"flows.{n}.{n}" for n in names}


def test_importing_domain_changes_nothing_in_the_process():
    code = """
import atexit, gc, os
state = lambda: (gc.get_threshold(), gc.isenabled(), atexit._ncallbacks(), dict(os.environ))
before = state()
import domain, domain.gc_tuning
print(state() == before)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True\n"
