"""The two kinds of judge: a reward model on this machine, and a chat model at an endpoint."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol
from urllib.parse import urlsplit

from blocks.chat_endpoint import ChatEndpoint
from blocks.hub import Hub, Report
from blocks.machine import slot_environment
from domain import judge_prompt
from domain.conversation import Conversation, ReplicaRequest
from domain.formatter import Formatter
from domain.judging import Call, Judging, Ruling, swapped
from domain.params import GenerationParams
from domain.resources import LOCAL_GPU_CLASS
from domain.slots import Want
from domain.source import Access
from domain.spec import is_folder
from flows import serving
from flows.inspection import examine
from flows.job import HEAVY_LOCK
from flows.sources import lay_out
from flows.world import World

REWARD_TOKENS = 1024  # read from the end, if the reward model takes so many


class Case(NamedTuple):
    """One conversation, and the pairs of submissions that still need a ruling on it."""

    key: str
    conversation: Conversation
    replies: Mapping[str, str]
    pairs: Sequence[tuple[str, str]]

    def ruling(self, pair: tuple[str, str], forward: Call, backward: Call) -> Ruling:
        a, b = pair
        return Ruling(conversation=self.key, a=a, b=b, forward=forward, backward=backward)


class Judge(Protocol):
    name: str

    def rule(self, cases: Sequence[Case], report: Report) -> Iterator[Ruling]: ...


def judge_of(world: World, judging: Judging) -> Judge | None:
    if judging.judge_repo:
        return RewardJudge(world, judging.judge_repo)
    return EndpointJudge(world) if world.settings.judge_url else None


class RewardJudge:
    """It scores each reply alone, so the order cannot matter to it."""

    def __init__(self, world: World, repo: str) -> None:
        self._world, self._source = world, world.hub.resolve(repo, None, Access(admin=True))
        self.name = f"{repo}@{self._source.revision[:12]}"

    def rule(self, cases: Sequence[Case], report: Report) -> Iterator[Ruling]:
        source, params = self._source, GenerationParams(reward_max_token_input=REWARD_TOKENS)
        with self._turn(report):
            from gpu.reward import RewardModel

            formatter, folder = self.inspect(), Path(source.repo)
            if not is_folder(source.repo):
                folder = self._world.hub.fetch_shared(source.repo, source.revision, report)
            model = RewardModel(folder)
            for case in cases:
                texts = sorted({case.replies[name] for pair in case.pairs for name in pair})
                request = ReplicaRequest(
                    conversation=case.conversation, params=params, reward_formatter=formatter
                )
                rewards = dict(zip(texts, model.score(request, texts)[1], strict=True))
                for pair in case.pairs:
                    # As for a ranker, any reply is better than none.
                    a, b = (
                        (bool(text), rewards[text]) for text in map(case.replies.__getitem__, pair)
                    )
                    call: Call = "a" if a > b else "b" if b > a else "tie"
                    yield case.ruling(pair, call, call)

    def inspect(self) -> Formatter:
        """Refuses what is no reward model, before its weights. Gives the prompt that it expects."""
        with tempfile.TemporaryDirectory() as scratch:
            hub = Hub(cache=Path(scratch), endpoint=self._world.hub.endpoint)
            layout = lay_out(hub, self._source, None, Access(admin=True))
            return examine(self._source, layout, "ranker").chat_formatter or Formatter()

    @contextmanager
    def _turn(self, report: Report) -> Iterator[None]:
        def waiting(ahead: str) -> None:
            report(f"waiting for {ahead}")

        want = Want(name=f"judge {self.name}", gpu_class=LOCAL_GPU_CLASS, purpose="a judge run")
        busy = "the machine, which is busy with a judge run"
        with (
            self._world.ledger.locks.hold(HEAVY_LOCK, busy, waiting),
            serving.slot(self._world, want, waiting) as slot,
        ):
            os.environ.update(slot_environment(slot))
            yield


class EndpointJudge:
    def __init__(self, world: World) -> None:
        settings = world.settings
        url, model = str(settings.judge_url), str(settings.judge_model)
        self._endpoint = ChatEndpoint(url, model, settings.judge_key, settings.request_timeout)
        self._concurrency = settings.judge_concurrency
        self.name = f"{model} at {urlsplit(url).hostname} (prompt {judge_prompt.VERSION})"

    def rule(self, cases: Sequence[Case], report: Report) -> Iterator[Ruling]:
        def call(case: Case, first: str, second: str) -> Call:
            asked = judge_prompt.messages(case.conversation, first, second)
            return judge_prompt.read_call(self._endpoint.ask(asked, report))

        def both_orders(work: tuple[Case, tuple[str, str]]) -> Ruling:
            case, pair = work
            a, b = (case.replies[name] for name in pair)
            if a == b:
                return case.ruling(pair, "tie", "tie")
            return case.ruling(pair, call(case, a, b), swapped(call(case, b, a)))

        with ThreadPoolExecutor(self._concurrency) as pool:
            yield from pool.map(both_orders, [(c, pair) for c in cases for pair in c.pairs])
