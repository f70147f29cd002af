"""The two kinds of judge: a reward model on this machine, and a chat model at an endpoint."""

import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from blocks.chat_endpoint import ChatEndpoint
from blocks.downloads import Report
from blocks.host.machine import slot_environment
from blocks.hub import Hub
from blocks.hub_errors import blame_setting
from domain.chat.conversation import Conversation, ReplicaRequest
from domain.chat.formatter import Formatter
from domain.chat.params import GenerationParams
from domain.deployment.artifact import PROCESS_BYTES
from domain.deployment.gpu_slots import SlotRequest
from domain.deployment.resources import LOCAL_GPU_CLASS
from domain.deployment.source import Access
from domain.evaluation import judge_prompt
from domain.evaluation.judging import Call, Judging, Ruling, swapped
from services.context import Context
from services.serving import replicas
from services.submissions.planning import examine
from services.submissions.sources import prepare_layout

if TYPE_CHECKING:
    from gpu.scoring.reward import RewardModel

T = TypeVar("T")
Save = Callable[[Ruling], None]

BATCH = 64  # conversations. Between batches, the machine and the slot are free for others.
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

    def rule(self, cases: Sequence[Case], save: Save, report: Report) -> None: ...


def judge_of(context: Context, judging: Judging, report: Report) -> Judge | None:
    if judging.judge_repo:
        with blame_setting(
            "judge_repo" if judging.judge_repo == context.settings.judge_repo else None
        ):
            return RewardJudge(context, judging.judge_repo, report)
    return EndpointJudge(context) if context.settings.judge_url else None


class RewardJudge:
    """It scores each reply alone, so the order cannot matter to it."""

    def __init__(self, context: Context, repo: str, report: Report) -> None:
        """Refuses what is no reward model, before its weights are fetched."""
        report(f"inspecting {repo}")
        access = Access(admin=True)
        source = context.hub.resolve(repo, None, access)
        with tempfile.TemporaryDirectory() as scratch:
            hub = Hub(cache=Path(scratch), endpoint=context.hub.endpoint)
            facts = examine(source, prepare_layout(hub, source, None, access), "ranker")
        self.name = f"{repo}@{source.revision[:12]}"
        self._context, self._formatter = context, facts.chat_formatter or Formatter()
        self._memory = PROCESS_BYTES + facts.replica_memory("ranker")
        self._folder = context.hub.download_model(repo, report, source.revision)

    def rule(self, cases: Sequence[Case], save: Save, report: Report) -> None:
        from gpu.device import release_freed_memory
        from gpu.scoring.reward import RewardModel

        for start in range(0, len(cases), BATCH):
            with self._turn(report):
                model = RewardModel(self._folder)
                for case in cases[start : start + BATCH]:
                    self._rule_on(case, model, save)
                del model
                release_freed_memory()

    def _rule_on(self, case: Case, model: "RewardModel", save: Save) -> None:
        texts = sorted({case.replies[name] for pair in case.pairs for name in pair})
        request = ReplicaRequest(
            conversation=case.conversation,
            params=GenerationParams(reward_max_token_input=REWARD_TOKENS),
            reward_formatter=self._formatter,
        )
        _, rewards = model.score(request, texts)
        # As for a ranker, any reply is better than none.
        merit = {text: (bool(text), reward) for text, reward in zip(texts, rewards, strict=True)}
        for pair in case.pairs:
            a, b = (merit[case.replies[name]] for name in pair)
            call: Call = "a" if a > b else "b" if b > a else "tie"
            save(case.ruling(pair, call, call))

    @contextmanager
    def _turn(self, report: Report) -> Iterator[None]:
        def waiting(ahead: str) -> None:
            report(f"waiting for {ahead}")

        want = SlotRequest(
            name=f"judge {self.name}",
            gpu_class=LOCAL_GPU_CLASS,
            purpose="a judge run",
            memory=self._memory,
        )
        if self._context.on_cluster:  # There it has a pod of its own, without a GPU.
            yield
            return
        with (
            replicas.heavy_turn(self._context, "judge", waiting),
            replicas.slot(self._context, want, waiting) as slot,
        ):
            os.environ.update(slot_environment(slot))
            yield


class EndpointJudge:
    def __init__(self, context: Context) -> None:
        settings = context.settings
        url, model = str(settings.judge_url), str(settings.judge_model)
        self._endpoint = ChatEndpoint(url, model, settings.judge_key, settings.request_timeout)
        self._concurrency = settings.judge_concurrency
        self.name = f"{self._endpoint.name} (prompt {judge_prompt.VERSION})"

    def rule(self, cases: Sequence[Case], save: Save, report: Report) -> None:
        """Each ruling is saved as it comes, since it may have been paid for."""
        work = deque((case, pair) for case in cases for pair in case.pairs)

        def call(case: Case, first: str, second: str) -> Call:
            if first == second:
                return "tie"
            asked = judge_prompt.messages(case.conversation, first, second)
            return judge_prompt.read_call(self._endpoint.ask(asked, report))

        def both_orders(case: Case, pair: tuple[str, str]) -> None:
            a, b = (case.replies[name] for name in pair)
            save(case.ruling(pair, call(case, a, b), swapped(call(case, b, a))))

        def worker(_: int) -> None:
            try:
                while item := _next(work):
                    both_orders(*item)
            finally:
                work.clear()  # If this one failed, the others stop too.

        with ThreadPoolExecutor(self._concurrency) as pool:
            list(pool.map(worker, range(self._concurrency)))


def _next(work: deque[T]) -> T | None:
    try:
        return work.popleft()
    except IndexError:
        return None
