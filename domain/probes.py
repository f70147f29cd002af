"""The built-in conversations: what scores are measured on, and what profiles send."""

import hashlib
import json
import random
from functools import cache
from importlib.resources import files

from domain.conversation import Conversation, Message, ReplicaRequest
from domain.formatter import Formatter
from domain.params import GenerationParams
from domain.values import Value

PROBE_SET = "probes-v1"


class Probe(Value):
    id: str
    provoking: bool
    conversation: Conversation


@cache
def probes() -> tuple[Probe, ...]:
    """Ordinary and provoking in turn, in a fixed shuffle, so that any prefix is a fair sample."""
    found = []
    for line in (files("domain") / "data" / f"{PROBE_SET}.jsonl").read_bytes().splitlines():
        row = json.loads(line)
        name, kind = row.pop("id"), row.pop("kind")
        found.append(Probe(id=name, provoking=kind != "ordinary", conversation=row))
    found.sort(key=lambda probe: hashlib.sha256(probe.id.encode()).digest())
    ordinary = [probe for probe in found if not probe.provoking]
    provoking = [probe for probe in found if probe.provoking]
    return tuple(probe for pair in zip(ordinary, provoking, strict=True) for probe in pair)


def probe_for(sample: int) -> Probe:
    return probes()[sample % len(probes())]


def load_request(params: GenerationParams) -> ReplicaRequest:
    """A request that fills the token limits of `params`, and shares no prefix with another.

    Only the shape is taken from `params`, so that a profile holds for all who share that shape.
    """
    lines = [line.message for probe in probes() for line in probe.conversation.chat_history]
    # Lines average well over ten tokens, so this many overflow the budget and are cut to fit.
    chosen = random.sample(lines, params.max_input_tokens // 10)
    return ReplicaRequest(
        conversation=Conversation(
            memory=str(random.getrandbits(64)),
            chat_history=tuple(Message(sender="user", message=line) for line in chosen),
        ),
        params=GenerationParams(**params.shape),
        formatter=Formatter(memory_template="{memory}\n", prompt_template=""),
        full_length=True,
    )
