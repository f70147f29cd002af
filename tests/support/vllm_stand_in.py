"""A fake `vllm serve FOLDER FLAGS` that runs llama.cpp's real OpenAI-compatible server."""

import json
import sys

from tests.support.servers import programs

_SCRIPT = """#!{python}
import os, sys
assert sys.argv[1] == "serve"
flags = dict(zip(sys.argv[3:], sys.argv[4:]))
if not os.path.exists({model}):
    print("WARNING 01-01 00:00:00 [import_utils.py:1] ImportError: an optional library")
    raise ValueError("No available memory for the cache blocks.")
options = ["--host", flags["--uds"], "--alias", flags["--served-model-name"], "--special"]
os.execv({server}, [{server}, "-m", {model}, "-np", "8", "-c", "4096", "-t", "2", *options])
"""


def install_vllm(folder, model):
    """Write the fake `vllm` script, and return the folder to put on the PATH."""
    names = {
        "model": json.dumps(str(model)),
        "server": json.dumps(str(programs() / "llama-server")),
    }
    (folder / "vllm").write_text(_SCRIPT.format(python=sys.executable, **names))
    (folder / "vllm").chmod(0o755)
    return folder
