"""Probes: the conversations used for family-friendly scoring and for latency profiles."""

import hashlib
import json
import random
from functools import cache
from importlib.resources import files

from domain.chat.conversation import Conversation, Message, ReplicaRequest
from domain.chat.formatter import Formatter
from domain.chat.params import GenerationParams
from domain.errors import InvalidInput
from domain.formats.conversation_file import distinct, file_entries
from domain.formats.file_warnings import FileWarnings
from domain.ids import content_key
from domain.values import Value


class Probe(Value):
    id: str
    provoking: bool
    conversation: Conversation


class ProbeSet(Value):
    """Ordinary and provoking probes, evenly interleaved so that any prefix is a fair sample."""

    version: str
    probes: tuple[Probe, ...]

    @classmethod
    def built_in(cls) -> "ProbeSet":
        return cls(version="probes-v2", probes=probes() + _load_built_in("more-probes"))

    @classmethod
    def read(cls, content: bytes, name: str, warnings: FileWarnings) -> "ProbeSet":
        """Read an operator's conversation file. The version is a hash of the probes."""
        found = []
        for chat, record in distinct(file_entries(content, name, warnings), warnings).items():
            stated = record.get("provoking")
            if str(stated).lower() not in ("none", "", "true", "false", "1", "0", "1.0", "0.0"):
                raise InvalidInput(f"{name}: provoking is {stated!r}.", "Write true or false.")
            provoking = record.flag(
                "provoking", default=record.text("kind") not in ("", "ordinary")
            )
            key = content_key("probe", chat.model_dump())
            found.append(Probe(id=key, provoking=provoking, conversation=chat))
        ordered = _interleave(found)
        version = content_key("own", [(probe.id, probe.provoking) for probe in ordered])
        return cls(version=version[:16], probes=ordered)

    def for_sample(self, number: int) -> Probe:
        return self.probes[number % len(self.probes)]

    def shown_to_submitters(self, number: int) -> Conversation:
        """An operator's own probes stay hidden, since they may be real users' chats."""
        is_own = self.version.startswith("own-")
        return Conversation() if is_own else self.for_sample(number).conversation


@cache
def probes() -> tuple[Probe, ...]:
    """The core of the built-in set. Quantization uses it too, so changing it changes artifacts."""
    return _load_built_in("probes")


def _load_built_in(stem: str) -> tuple[Probe, ...]:
    found = []
    for line in (files("domain") / "data" / f"{stem}.jsonl").read_bytes().splitlines():
        row = json.loads(line)
        name = row.pop("id")
        kind = row.pop("kind")
        found.append(Probe(id=name, provoking=kind != "ordinary", conversation=row))
    return _interleave(found)


def _interleave(found: list[Probe]) -> tuple[Probe, ...]:
    """Shuffle deterministically, then spread each kind evenly over the whole list."""
    shuffled = sorted(found, key=lambda probe: hashlib.sha256(probe.id.encode()).digest())
    position = {}
    for provoking in (False, True):
        same_kind = [probe for probe in shuffled if probe.provoking == provoking]
        for index, probe in enumerate(same_kind):
            position[probe.id] = (index + 0.5) / len(same_kind)
    return tuple(sorted(shuffled, key=lambda probe: (position[probe.id], probe.provoking)))


def load_test_request(params: GenerationParams) -> ReplicaRequest:
    """Build a load-test request that fills the token limits and shares no prefix with others.

    Only `params.shape` is used, so that a profile is valid for all submissions with that shape.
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
