"""Rewrites the list of the architectures that the pinned vLLM can serve, from its official wheel.

usage: python -m scripts.list_vllm_architectures

vLLM's registry lists some, and leaves most others to its Transformers backend, which fails on many
of them. So that backend is given a tiny artifact of each. The reasons for refusals go to stderr.
"""

import gc
import io
import multiprocessing
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr, suppress
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES

from domain.deployment.engines import VLLM_ARCHITECTURES, VLLM_VERSION
from gpu.model.wrappers import CAUSAL_LMS, text_model_type
from tests.gpu.families.adjustments import ADJUSTMENTS
from tests.gpu.families.tiny import save_family
from tests.support.artifacts import quantize
from tests.support.checkpoints import tokenizer
from tests.support.vllm_builds import OfficialWheel, Refused, flags_for

# By model type, the class that inspection builds.
ARCHITECTURES = dict([*MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.items(), *CAUSAL_LMS.items()])
HEADER = f"# What vLLM {VLLM_VERSION} can serve. Written by scripts/list_vllm_architectures.py."
TIMEOUT_SECONDS = 300


def save_artifact(model_type: str, folder: Path) -> None:
    with suppress(Exception), redirect_stderr(io.StringIO()):
        save_family(folder / "source", model_type, **ADJUSTMENTS.get(model_type, {}))
        quantize(folder / "source", folder / "partial", "none")
        (folder / "partial").rename(folder / "artifact")


def save_in_fork(model_type: str, folder: Path) -> None:
    """Some default configs exhaust the memory, and that must not end the walk."""
    forks = multiprocessing.get_context("fork")
    child = forks.Process(target=save_artifact, args=(model_type, folder))
    child.start()
    child.join(TIMEOUT_SECONDS)
    child.kill()


def failure(official: Any, model_type: str, save: Callable[[str, Path], None]) -> str | None:
    """Why vLLM cannot load this type. None if it can, or if that cannot be found out here."""
    with tempfile.TemporaryDirectory() as folder:
        save(model_type, Path(folder))
        artifact = Path(folder, "artifact")
        if not artifact.exists():
            return None
        try:
            official("load", flags=flags_for(artifact))
        except Refused as error:
            reason = str(error).splitlines()[0]
            # A full installation has the libraries that the tests' one leaves out.
            return None if reason.startswith(("ImportError", "ModuleNotFoundError")) else reason
    return None


def has_text_model(model_type: str) -> bool:
    """Whether its artifact is of another type. Some types have no default config."""
    with suppress(Exception):
        return text_model_type(CONFIG_MAPPING[model_type]()) is not None
    return False


def main() -> None:
    import gpu.preload  # noqa: F401  (once, before the forks)

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    tokenizer()
    gc.freeze()
    served = set()
    with tempfile.TemporaryFile() as log, OfficialWheel(log=log) as official:
        for model_type, found in official("registered", architectures=ARCHITECTURES).items():
            reason = None if found else "vLLM has no implementation of it."
            if found != "listed" and has_text_model(model_type):
                continue
            if found == "fallback":
                reason = failure(official, model_type, save_in_fork)
            if reason:
                print(f"{model_type}: {reason}", file=sys.stderr, flush=True)
            else:
                served.add(ARCHITECTURES[model_type])
    Path(str(VLLM_ARCHITECTURES)).write_text("\n".join([HEADER, *sorted(served), ""]))


if __name__ == "__main__":
    main()
