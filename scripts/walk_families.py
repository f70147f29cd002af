"""Tries a tiny checkpoint of each model type that transformers lists, and prints a Markdown table.

usage: python -m scripts.walk_families [MODEL_TYPE ...]

Each type's result and its details go to stderr as soon as they are known.
"""

import gc
import io
import multiprocessing
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from collections.abc import Mapping
from contextlib import redirect_stderr
from multiprocessing.queues import SimpleQueue
from pathlib import Path

import compressed_tensors.compressors  # noqa: F401  (once, before the forks)
import torch
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

import gpu.preload  # noqa: F401
from tests.gpu.families.trial import try_family
from tests.support.checkpoints import tokenizer

MODEL_TYPES = {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
TIMEOUT_SECONDS = 300
MAX_DETAILS = 2000  # characters; a full pipe would block the child


def try_in_fork(model_type: str) -> str:
    """Some default configs exhaust the memory, and that must not end the walk."""
    forks = multiprocessing.get_context("fork")
    results: SimpleQueue[str] = forks.SimpleQueue()
    child = forks.Process(target=lambda: results.put(try_quietly(model_type)[:MAX_DETAILS]))
    child.start()
    child.join(TIMEOUT_SECONDS)
    child.kill()
    return "Fails: it ran out of time or memory" if results.empty() else results.get()


def try_quietly(model_type: str) -> str:
    try:
        with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
            return str(try_family(model_type, Path(folder)))
    except Exception as error:
        return f"Fails: {error}\n{traceback.format_exc(-3)}"


def table(results: Mapping[str, str]) -> str:
    types = defaultdict(list)
    for model_type, result in results.items():
        types[result.splitlines()[0]].append(f"`{model_type}`")
    rows = ["| Result | Count | Model types |", "|---|---|---|"]
    for result in sorted(types, key=lambda result: (not result.startswith("Served"), result)):
        rows.append(f"| {result} | {len(types[result])} | {', '.join(types[result])} |")
    return "\n".join(rows)


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    tokenizer()
    gc.freeze()  # Otherwise each fork's collector would copy the whole heap.
    results = {}
    for model_type in sys.argv[1:] or sorted(MODEL_TYPES):
        results[model_type] = try_in_fork(model_type)
        print(f"{model_type}: {results[model_type]}", file=sys.stderr, flush=True)
    print(table(results))


if __name__ == "__main__":
    main()
