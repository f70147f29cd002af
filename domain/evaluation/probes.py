"""The built-in conversations: what scores are measured on, and what profiles send."""

import hashlib
import json
import random
from functools import cache
from importlib.resources import files

from domain.chat.conversation import Conversation, Message, ReplicaRequest
from domain.chat.formatter import Formatter
from domain.chat.params import GenerationParams
from domain.errors import InvalidInput
from domain.formats.conversation_file import read_with_records
from domain.ids import content_key
from domain.values import Value


class Probe(Value):
    id: str
    provoking: bool
    conversation: Conversation


class ProbeSet(Value):
    """Ordinary and provoking are spread evenly, in a fixed shuffle: any prefix is a fair sample."""

    version: str
    probes: tuple[Probe, ...]

    @classmethod
    def built_in(cls) -> "ProbeSet":
        return cls(version="probes-v2", probes=probes() + _shipped("more-probes"))

    @classmethod
    def read(cls, content: bytes, name: str) -> "ProbeSet":
        """An operator's file of conversations. Its version follows from them alone."""
        found = []
        for chat, record in read_with_records(content, name).items():
            provoking = record.get("provoking", record.get("kind") not in (None, "ordinary"))
            if provoking not in (True, False):
                raise InvalidInput(f"{name}: provoking is {provoking!r}.", "Write true or false.")
            key = content_key("probe", chat.model_dump())
            found.append(Probe(id=key, provoking=provoking, conversation=chat))
        ordered = _spread(found)
        version = content_key("own", [(probe.id, probe.provoking) for probe in ordered])
        return cls(version=version[:16], probes=ordered)

    def for_sample(self, number: int) -> Probe:
        return self.probes[number % len(self.probes)]


@cache
def probes() -> tuple[Probe, ...]:
    """The core of the built-in set. Quantizing reads it too, so a change makes new artifacts."""
    return _shipped("probes")


def _shipped(stem: str) -> tuple[Probe, ...]:
    found = []
    for line in (files("domain") / "data" / f"{stem}.jsonl").read_bytes().splitlines():
        row = json.loads(line)
        name, kind = row.pop("id"), row.pop("kind")
        found.append(Probe(id=name, provoking=kind != "ordinary", conversation=row))
    return _spread(found)


def _spread(found: list[Probe]) -> tuple[Probe, ...]:
    found = sorted(found, key=lambda probe: hashlib.sha256(probe.id.encode()).digest())
    halves = [[probe for probe in found if probe.provoking == kind] for kind in (False, True)]
    places = {p.id: (n + 0.5) / len(half) for half in halves for n, p in enumerate(half)}
    return tuple(sorted(found, key=lambda probe: (places[probe.id], probe.provoking)))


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
