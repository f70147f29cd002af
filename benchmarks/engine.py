"""Best-of-N serving against llama.cpp and transformers. docs/speed.md has the method."""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gpu  # noqa: F401  (Before torch, so that threads wait as they do in a replica.)

# isort: split
import torch
from harness import (
    PADDOCK,
    SMALL,
    Samples,
    arguments,
    download,
    interleave,
    note,
    peer_command,
    ratios,
    report,
    run,
)
from transformers import AutoModelForCausalLM

from domain.chat.params import GenerationParams
from gpu.device import device
from gpu.engine.builtin import Engine
from gpu.engine.decoders import load_decoder
from gpu.engine.generation import GenerationRequest
from gpu.quantize.calibration import held_out_tokens
from gpu.quantize.fidelity import compare

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
LLAMA_CPP_SETTINGS = [
    {"flash_attention": flash, "micro_batch": size} for flash in (0, 1) for size in (128, 512)
]


class Workload(NamedTuple):
    prompt_tokens: int
    candidates: int
    steps: int = 64

    def prompt(self) -> list[int]:
        """Random tokens, so that no prefix cache helps."""
        return [random.randrange(100, 40_000) for _ in range(self.prompt_tokens)]


USUAL = Workload(1024, 8)
LONG = Workload(2048, 16)
SINGLE = Workload(128, 1)
WARM_UP = Workload(32, 2, 4)


class Peer:
    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self._process = process
        self.settings = LLAMA_CPP_SETTINGS[0]

    def ask(self, prompt: list[int], workload: Workload, top_k: int = 40) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        request = {"prompt": prompt, "top_k": top_k, **workload._asdict(), **self.settings}
        print(json.dumps(request), file=self._process.stdin, flush=True)
        answer: dict[str, Any] = json.loads(self._process.stdout.readline())
        return answer

    def seconds(self, workload: Workload) -> float:
        return float(self.ask(workload.prompt(), workload)["seconds"])

    def tune(self, workload: Workload) -> None:
        """Keep whichever of llama.cpp's settings is fastest."""
        timings = []
        for self.settings in LLAMA_CPP_SETTINGS:
            timings.append(self.seconds(workload))
            note(f"llama.cpp with {self.settings}: {timings[-1]:.2f}")
        self.settings = LLAMA_CPP_SETTINGS[timings.index(min(timings))]


@contextmanager
def peer(environment: Path, script: str, source: Path, engine: Engine) -> Iterator[Peer]:
    """Start and warm up a peer, and check that it runs the model correctly."""
    command = peer_command(environment, script, source, torch.get_num_threads())
    pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=quiet, text=True) as process:
        started = Peer(process)
        prompt = engine.tokenizer.encode("one, two, three, four, five,")
        reply = engine.tokenizer.decode(started.ask(prompt, WARM_UP, top_k=1)["reply"])
        if reply != " six, seven,":
            sys.exit(f"{script} failed the counting check: it replied {reply!r}")
        yield started


@contextmanager
def serving(source: Path) -> Iterator[tuple[Engine, Path]]:
    with tempfile.TemporaryDirectory() as scratch:
        run([PADDOCK, "quantize", source, scratch, "--no-gate"])
        with closing(Engine(Path(scratch))) as engine:
            seconds(engine, WARM_UP)
            yield engine, Path(scratch)


def seconds(engine: Engine, workload: Workload) -> float:
    params = GenerationParams(best_of=workload.candidates, max_output_tokens=workload.steps)
    request = GenerationRequest(workload.prompt(), params, ["\n"], full_length=True)
    began = time.perf_counter()
    candidates = engine.submit(request).result()
    assert [candidate.tokens for candidate in candidates] == [workload.steps] * workload.candidates
    return time.perf_counter() - began


def compare_speed(
    engine: Engine, peers: dict[str, Peer], workload: Workload, rounds: int, tag: str
) -> Samples:
    contenders = {name: partial(each.seconds, workload) for name, each in peers.items()}
    times = interleave(rounds, {"paddock": partial(seconds, engine, workload), **contenders})
    gains = {f"vs_{name}{tag}": ratios(times[name], times["paddock"]) for name in peers}
    return gains | {f"{name}_seconds{tag}": values for name, values in times.items()}


def batching(engine: Engine, rounds: int) -> Samples:
    def throughput(clients: int, requests: int) -> float:
        began = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(partial(seconds, engine), [SINGLE] * requests))
        return requests / (time.perf_counter() - began)

    rates = interleave(
        rounds, {"rate_at_1": lambda: throughput(1, 4), "rate_at_8": lambda: throughput(8, 16)}
    )
    return {"batching_gain": ratios(rates["rate_at_8"], rates["rate_at_1"]), **rates}


@torch.inference_mode()
def served_kl(source: Path, artifact: Path) -> float:
    """KL divergence as served: prefill half of eight chats, then decode the rest in one batch."""
    rows = held_out_tokens(source, 8)
    half = rows.shape[1] // 2
    expected = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)(rows).logits
    decoder = load_decoder(artifact, device())
    caches, first = zip(
        *(decoder.prefill(row[:half].tolist(), 1, half) for row in rows), strict=True
    )
    later = [decoder.step(list(caches), column[:, None].tolist()) for column in rows.T[half:]]
    served = torch.stack([torch.stack(first), *later], dim=1).cpu()
    return compare(expected[:, half - 1 :], served).mean_kl


def main() -> None:
    args = arguments(__doc__, ["usual", "batching", "long", "360m"])
    results: Samples = {}
    source = download(SMALL)
    with serving(source) as (engine, artifact), ExitStack() as stack:
        if "batching" in args.only:
            results |= batching(engine, 2 * args.rounds + 1)
        if {"usual", "long", "360m"} & set(args.only):
            llama_cpp = stack.enter_context(peer(args.peers, "serve_llama_cpp.py", source, engine))
            llama_cpp.tune(USUAL)
        if "usual" in args.only:
            with peer(args.peers, "serve_transformers.py", source, engine) as transformers:
                peers = {"llama_cpp": llama_cpp, "transformers": transformers}
                results |= compare_speed(engine, peers, USUAL, args.rounds, "")
            results["served_kl"] = [served_kl(source, artifact)]
        if "long" in args.only:
            results |= compare_speed(
                engine, {"llama_cpp": llama_cpp}, LONG, args.rounds, "_2048x16"
            )
    if "360m" in args.only:
        source = download(LARGER)
        with (
            serving(source) as (engine, _),
            peer(args.peers, "serve_llama_cpp.py", source, engine) as larger,
        ):
            larger.settings = llama_cpp.settings
            results |= compare_speed(engine, {"llama_cpp": larger}, USUAL, args.rounds, "_360m")
    report(results, args.json)


if __name__ == "__main__":
    main()
