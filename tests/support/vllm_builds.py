"""The two real builds of vLLM that scripts/install-vllm installs."""

import subprocess
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]


@cache
def installed():
    return Path(subprocess.check_output([ROOT / "scripts/install-vllm"], text=True).strip())
