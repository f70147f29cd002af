"""Runs the tests that have the marker `cuda`."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from .results import CudaTests

REPOSITORY = Path(__file__).parents[2]


def run_cuda_tests(paths: Sequence[Path], scratch: Path, seconds: float, on_gpu: bool) -> CudaTests:
    report = scratch / "cuda-tests.xml"
    options = ["-q", "-m", "cuda", f"--junitxml={report}", f"--basetemp={scratch / 'tests'}"]
    command = [sys.executable, "-m", "pytest", *options, *map(str, paths)]
    with subprocess.Popen(command, cwd=REPOSITORY, stdout=sys.stderr) as process:
        try:
            code = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return CudaTests("failed", f"They were stopped after {seconds:.0f} s.")
        finally:
            if process.poll() is None:  # What they started must not keep the GPU's memory.
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
                process.kill()
    if code not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        return CudaTests("failed", f"pytest ran none of them, and exited with code {code}.")

    [suite] = ElementTree.parse(report).getroot()
    failed = int(suite.attrib["failures"]) + int(suite.attrib["errors"])
    skipped = int(suite.attrib["skipped"])
    passed = int(suite.attrib["tests"]) - failed - skipped
    if failed:
        return CudaTests("failed", "pytest's output is above.", passed, failed, skipped)
    reasons = sorted({each.attrib["message"] for each in suite.iter("skipped")})
    note = f"Skipped: {'; '.join(reasons)}." if reasons else ""
    if passed:
        return CudaTests("passed", note, passed, failed, skipped)
    return CudaTests("failed" if on_gpu else "skipped", note, passed, failed, skipped)
