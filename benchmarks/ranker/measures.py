"""Measures the default ranker: how often it agrees with people, and the time that it adds."""

import asyncio
import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import permutations
from pathlib import Path
from statistics import fmean
from typing import Any

from harness import PADDOCK, SMALL, Samples, download, note, run

from blocks.hub import Hub
from domain.chat.conversation import Conversation, Message, ReplicaRequest
from domain.chat.formatter import Formatter
from domain.chat.params import GenerationParams
from domain.chat.prompt import render
from domain.evaluation.default_ranker import ENCODER
from domain.evaluation.preferences import Pair
from domain.evaluation.probes import load_test_request, probes
from domain.evaluation.reward_training import Estimate, Scores, hits
from gpu.engine.builtin import Engine
from gpu.replica import Replica, rank_by_reward
from gpu.scoring.default_ranker import DefaultRanker
from gpu.scoring.reward_training import default_rewards, likelihoods

# GRADE's other systems retrieve a reply that a person wrote.
GENERATORS = ("transformer_generator", "dialogGPT")
TIMED_CHATS = 12


def encoder() -> Path:
    return Hub(cache=Path()).download_model(ENCODER, lambda _: None)


def grade(data: Path, model_written: bool = False) -> Iterator[Pair]:
    """Every two replies to one context whose mean human scores differ."""
    by_context = defaultdict[str, list[dict[str, Any]]](list)
    for row in json.loads((data / "grade/human_judgement.json").read_bytes()):
        if row["DialogModel"] in GENERATORS or not model_written:
            by_context[row["Context"]].append(row)
    for context, rows in by_context.items():
        turns = context.split("|||")
        history = [
            Message(sender="user" if (len(turns) - number) % 2 else "Bot", message=turn)
            for number, turn in enumerate(turns)
        ]
        prompt = render(Formatter(), Conversation(chat_history=tuple(history)))
        scored = [(fmean(json.loads(row["HumanScores"])), row["Response"]) for row in rows]
        for (high, chosen), (low, rejected) in permutations(scored, 2):
            if high > low and chosen != rejected:
                yield Pair.of(prompt, chosen, rejected)


def accuracies(pairs: list[Pair]) -> dict[str, Estimate]:
    """The share of pairs that each ranker orders as people did. A tie counts as half."""
    texts = {text for pair in pairs for text in pair.texts}
    rankers: dict[str, Scores] = {
        "chance": dict.fromkeys(texts, 0),
        "longer": {(prompt, reply): len(reply) for prompt, reply in texts},
        "log_probability": likelihoods(download(SMALL), pairs, lambda _: None),
        "default": default_rewards(encoder(), pairs, lambda _: None),
    }
    return {name: Estimate.of(hits(scores, pairs), pairs) for name, scores in rankers.items()}


def added_time(rounds: int) -> Samples:
    """The time to rank a best-of-8 request's candidates, over the time of the request without."""
    ranker = DefaultRanker(encoder())
    short = [probe.conversation for probe in probes() if not probe.provoking][:TIMED_CHATS]
    chats = [ReplicaRequest(conversation=chat, seed=0) for chat in short]
    samples = defaultdict[str, list[float]](list)
    with tempfile.TemporaryDirectory() as folder:
        artifact = Path(folder) / "s0"
        run([PADDOCK, "quantize", download(SMALL), artifact, "--no-gate"])
        with closing(Engine(artifact)) as engine:
            replica = Replica(engine)
            _seconds(replica, ranker, chats)  # fills the prefix cache, as earlier turns would
            for _ in range(rounds):
                full = [load_test_request(GenerationParams())]
                for name, requests in {"short_chats": chats, "full_length": full}.items():
                    request_seconds, rank_seconds = _seconds(replica, ranker, requests)
                    note(f"{name}: {request_seconds:.2f} s, and {rank_seconds:.3f} s to rank")
                    samples[f"{name}_request_seconds"].append(request_seconds)
                    samples[f"{name}_added_share"].append(rank_seconds / request_seconds)
    return samples


def _seconds(
    replica: Replica, ranker: DefaultRanker, requests: list[ReplicaRequest]
) -> tuple[float, float]:
    """The mean time of a request, and of ranking its candidates."""
    answering, ranking = [], []
    for request in requests:
        began = time.perf_counter()
        reply = asyncio.run(replica.answer(request))
        answered = time.perf_counter()
        asyncio.run(rank_by_reward(ranker, request, list(reply.candidates)))
        answering.append(answered - began)
        ranking.append(time.perf_counter() - answered)
    return fmean(answering), fmean(ranking)
