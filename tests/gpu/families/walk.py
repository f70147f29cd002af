"""Tries a tiny checkpoint of every family in transformers' tables, and prints a Markdown table.

usage: TQDM_DISABLE=1 nice python -m tests.gpu.families.walk [MODEL_TYPE ...]

Each family is inspected, stored as none, s0 and q4, served, and compared with transformers.
"""

import multiprocessing
import re
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

import gpu.preload  # noqa: F401
from blocks.settings import Settings
from domain.errors import UnusableModel, first_line
from gpu.engine import cpu_kernels
from gpu.engine.decoders import load_decoder, plain
from gpu.model.scheme import ROUND_EXPERTS
from gpu.quantize import calibration
from gpu.quantize.fidelity import compare, measure_fidelity
from tests.gpu.families.adjustments import ADJUSTMENTS
from tests.gpu.families.tiny import CAUSAL, load_reference, save_family
from tests.support.artifacts import inspect, quantize
from tests.support.checkpoints import tokenizer
from tests.support.decoding import CPU

PROMPT = list(range(20, 60))
REPLIES = torch.arange(100, 112).reshape(3, 4)
TIMEOUT_SECONDS = 300
KL_LIMIT = Settings.model_fields["kl_limit_s0"].default


def expected_logits(model):
    rows = torch.tensor([PROMPT + reply for reply in REPLIES[[0, 2]].tolist()])
    return torch.stack([model(input_ids=row[None], use_cache=False).logits[0, -5:] for row in rows])


def served_logits(folder):
    """Three candidates, of which the second ends early."""
    decoder = load_decoder(folder, CPU)
    state, first = decoder.prefill(PROMPT, 3, 4)
    logits = [first.expand(2, -1), decoder.step([state], [REPLIES[:, 0].tolist()])[[0, 2]]]
    state.keep([0, 2])
    logits += [decoder.step([state], [column.tolist()]) for column in REPLIES[[0, 2], 1:].T]
    return torch.stack(logits, dim=1)


def assert_same(actual, expected, what):
    error = float((actual - expected).abs().max() / expected.std())
    assert error < 2e-3, f"{what} differs from transformers by {error:.2g} standard deviations"


@torch.no_grad()
def examine(model_type, folder):
    """Return the family's row in the table."""
    source = folder / "source"
    try:
        save_family(source, model_type, **ADJUSTMENTS.get(model_type, {}))
        reference = load_reference(source)
    except Exception as error:
        print(f"  {model_type}: {' '.join(str(error).split())[:300]}", file=sys.stderr)
        return "Not tested: no tiny checkpoint could be built"
    try:
        inspect(source)
    except UnusableModel as error:
        return "Refused: " + error.cause.replace(str(source), "it")
    try:
        expected = expected_logits(reference)
    except Exception as error:
        print(f"  {model_type}: {first_line(error)}", file=sys.stderr)
        return "Not tested: transformers could not run the tiny checkpoint on text"

    manifests = {name: quantize(source, folder / name, name) for name in ("none", "s0", "q4")}
    assert_same(served_logits(folder / "none"), expected, "none")
    fidelity = measure_fidelity(source, folder / "s0", lambda _: None)
    assert fidelity.mean_kl < KL_LIMIT, f"s0 has {fidelity}"
    rounded = ROUND_EXPERTS in (folder / "s0/config.json").read_text()
    for name in ("s0", "q4"):
        served = served_logits(folder / name)
        try:
            loaded = expected_logits(load_reference(folder / name, complete=True))
        except Exception:
            traceback.print_exc(-2)
            return "Served, but transformers cannot run the quantized artifact"
        if rounded:
            assert compare(loaded, served).mean_kl < KL_LIMIT, f"{name} differs from transformers"
        else:
            assert_same(served, loaded, name)
    if rounded:
        return "Served; the experts are rounded as they are loaded"
    if manifests["s0"].unquantized_layers:
        return "Served; some matrices keep their full precision"
    return "Served"


def in_fork(model_type, results):
    try:
        with tempfile.TemporaryDirectory() as folder:
            results.put(examine(model_type, Path(folder)))
    except Exception as error:
        traceback.print_exc(-3)
        results.put(f"Fails: {first_line(error)}")


def main(model_types):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    cpu_kernels.available = lambda: False  # Weights stay packed, as on CUDA.
    plain.PREFILL_CHUNK = 24
    calibration.CALIBRATION_ROWS = 2
    calibration.ROW_TOKENS = 48
    tokenizer()
    import compressed_tensors.compressors  # noqa: F401  (once, before the forks)

    forks = multiprocessing.get_context("fork")
    table = defaultdict(list)
    for model_type in model_types:
        results = forks.SimpleQueue()
        child = forks.Process(target=in_fork, args=(model_type, results))
        child.start()
        child.join(TIMEOUT_SECONDS)
        child.kill()
        result = "Fails: it ran out of time or memory" if results.empty() else results.get()
        print(f"{model_type}: {result}", file=sys.stderr, flush=True)
        table[re.sub(r"\s+", " ", result)].append(f"`{model_type}`")
    print(f"transformers {transformers.__version__}\n\n| Result | Count | Types |\n|---|---|---|")
    for result in sorted(table, key=lambda result: (not result.startswith("Served"), result)):
        print(f"| {result} | {len(table[result])} | {', '.join(table[result])} |")


if __name__ == "__main__":
    main(sys.argv[1:] or sorted({*CAUSAL, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}))
