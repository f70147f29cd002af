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
from gpu.engine.generation import Order
from gpu.quantize.calibration import held_out_tokens
from gpu.quantize.fidelity import compare

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
LLAMA_CPP_SETTINGS = [
    {"flash_attention": flash, "micro_batch": size} for flash in (0, 1) for size in (128, 512)
]


class Shape(NamedTuple):
    prompt_tokens: int
    candidates: int
    steps: int = 64

    def prompt(self) -> list[int]:
        """Random, so that no cache has seen it."""
        return [random.randrange(100, 40_000) for _ in range(self.prompt_tokens)]


USUAL, LONG, SINGLE, WARM_UP = Shape(1024, 8), Shape(2048, 16), Shape(128, 1), Shape(32, 2, 4)


class Peer:
    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self._process = process
        self.settings = LLAMA_CPP_SETTINGS[0]

    def ask(self, prompt: list[int], shape: Shape, top_k: int = 40) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        request = {"prompt": prompt, "top_k": top_k, **shape._asdict(), **self.settings}
        print(json.dumps(request), file=self._process.stdin, flush=True)
        answer: dict[str, Any] = json.loads(self._process.stdout.readline())
        return answer

    def seconds(self, shape: Shape) -> float:
        return float(self.ask(shape.prompt(), shape)["seconds"])

    def tune(self, shape: Shape) -> None:
        """Keep whichever of llama.cpp's settings is fastest."""
        timings = []
        for self.settings in LLAMA_CPP_SETTINGS:
            timings.append(self.seconds(shape))
            note(f"llama.cpp with {self.settings}: {timings[-1]:.2f}")
        self.settings = LLAMA_CPP_SETTINGS[timings.index(min(timings))]


@contextmanager
def peer(environment: Path, script: str, source: Path, engine: Engine) -> Iterator[Peer]:
    """A warm peer, which has shown that it computes the same model."""
    command = peer_command(environment, script, source, torch.get_num_threads())
    pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=quiet, text=True) as process:
        started = Peer(process)
        prompt = engine.tokenizer.encode("one, two, three, four, five,")
        said = engine.tokenizer.decode(started.ask(prompt, WARM_UP, top_k=1)["reply"])
        if said != " six, seven,":
            sys.exit(f"{script} cannot count: it said {said!r}")
        yield started


@contextmanager
def serving(source: Path) -> Iterator[tuple[Engine, Path]]:
    with tempfile.TemporaryDirectory() as scratch:
        run([PADDOCK, "quantize", source, scratch, "--no-gate"])
        with closing(Engine(Path(scratch))) as engine:
            seconds(engine, WARM_UP)
            yield engine, Path(scratch)


def seconds(engine: Engine, shape: Shape) -> float:
    params = GenerationParams(best_of=shape.candidates, max_output_tokens=shape.steps)
    order = Order(shape.prompt(), params, ["\n"], full_length=True)
    began = time.perf_counter()
    candidates = engine.submit(order).result()
    assert [candidate.tokens for candidate in candidates] == [shape.steps] * shape.candidates
    return time.perf_counter() - began


def race(engine: Engine, peers: dict[str, Peer], shape: Shape, rounds: int, tag: str) -> Samples:
    contenders = {name: partial(each.seconds, shape) for name, each in peers.items()}
    times = interleave(rounds, {"paddock": partial(seconds, engine, shape), **contenders})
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
    """Eight chats are read half as prompts, and half token by token in one batch."""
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
                results |= race(engine, peers, USUAL, args.rounds, "")
            results["served_kl"] = [served_kl(source, artifact)]
        if "long" in args.only:
            results |= race(engine, {"llama_cpp": llama_cpp}, LONG, args.rounds, "_2048x16")
    if "360m" in args.only:
        source = download(LARGER)
        with (
            serving(source) as (engine, _),
            peer(args.peers, "serve_llama_cpp.py", source, engine) as larger,
        ):
            larger.settings = llama_cpp.settings
            results |= race(engine, {"llama_cpp": larger}, USUAL, args.rounds, "_360m")
    report(results, args.json)


if __name__ == "__main__":
    main()
