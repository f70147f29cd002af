"""The two kinds of judge: a reward model on this machine, and a chat model at an endpoint."""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from blocks.chat_endpoint import ChatEndpoint
from blocks.downloads import Report
from blocks.host.machine import slot_environment
from blocks.hub import Hub
from blocks.hub_errors import blame_setting
from domain.chat.conversation import Conversation, ReplicaRequest
from domain.chat.formatter import Formatter
from domain.chat.params import GenerationParams
from domain.deployment.artifact import PROCESS_BYTES
from domain.deployment.source import Access
from domain.evaluation import judge_prompt
from domain.evaluation.judging import Call, Judging, Ruling, swapped
from services.context import Context
from services.runs.run import ActiveRun
from services.submissions.planning import examine
from services.submissions.sources import prepare_layout

if TYPE_CHECKING:
    from gpu.scoring.reward import RewardModel

Save = Callable[[Ruling], None]

BATCH = 64  # conversations. The machine lock and the slot are released between batches.
REWARD_TOKENS = 1024  # the maximum, counted from the end of the text


class Case(NamedTuple):
    """One conversation, and the pairs of submissions that still need a verdict on it."""

    key: str
    conversation: Conversation
    replies: Mapping[str, str]
    pairs: Sequence[tuple[str, str]]

    def ruling(self, pair: tuple[str, str], forward: Call, backward: Call) -> Ruling:
        a, b = pair
        return Ruling(conversation=self.key, a=a, b=b, forward=forward, backward=backward)


class Judge(Protocol):
    name: str

    def rule(self, cases: Sequence[Case], save: Save, run: ActiveRun) -> None: ...


def choose_judge(context: Context, judging: Judging, report: Report) -> Judge | None:
    if judging.judge_repo:
        from_settings = judging.judge_repo == context.settings.judge_repo
        with blame_setting("judge_repo" if from_settings else None):
            return RewardJudge(context, judging.judge_repo, report)
    return EndpointJudge(context) if context.settings.judge_url else None


class RewardJudge:
    """Scores each reply on its own, so it has no position bias."""

    def __init__(self, context: Context, repo: str, report: Report) -> None:
        """Checks that the repo is a reward model before downloading its weights."""
        report(f"inspecting {repo}")
        access = Access(admin=True)
        source = context.hub.resolve(repo, None, access)
        with tempfile.TemporaryDirectory() as scratch:
            hub = Hub(cache=Path(scratch), endpoint=context.hub.endpoint)
            facts = examine(source, prepare_layout(hub, source, None, access), "ranker")
        self.name = f"{repo}@{source.revision[:12]}"
        self._formatter = Formatter(use_chat_template=facts.chat_formatter is not None)
        self._memory = PROCESS_BYTES + facts.replica_memory("ranker")
        self._folder = context.hub.download_model(repo, report, source.revision)

    def rule(self, cases: Sequence[Case], save: Save, run: ActiveRun) -> None:
        from gpu.device import release_freed_memory
        from gpu.scoring.reward import RewardModel

        for start in range(0, len(cases), BATCH):
            with self._hardware(run):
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
        # An empty reply loses to any other, as it does in best-of-N ranking.
        scores = {text: (bool(text), reward) for text, reward in zip(texts, rewards, strict=True)}
        for pair in case.pairs:
            a, b = (scores[case.replies[name]] for name in pair)
            call: Call = "tie"
            if a != b:
                call = "a" if a > b else "b"
            save(case.ruling(pair, call, call))

    @contextmanager
    def _hardware(self, run: ActiveRun) -> Iterator[None]:
        if run.context.on_cluster:  # There the judge runs in a CPU pod of its own.
            yield
            return
        with run.machine_lock(), run.own_slot(f"judge {self.name}", self._memory) as slot:
            os.environ.update(slot_environment(slot))
            yield


class EndpointJudge:
    def __init__(self, context: Context) -> None:
        settings = context.settings
        url = str(settings.judge_url)
        model = str(settings.judge_model)
        self._endpoint = ChatEndpoint(url, model, settings.judge_key, settings.request_timeout)
        self._concurrency = settings.judge_concurrency
        self.name = f"{self._endpoint.name} (prompt {judge_prompt.VERSION})"

    def rule(self, cases: Sequence[Case], save: Save, run: ActiveRun) -> None:
        """Each verdict is saved as it arrives, since it may have cost money."""
        failed = threading.Event()

        def call(case: Case, first: str, second: str) -> Call:
            if first == second:
                return "tie"
            messages = judge_prompt.messages(case.conversation, first, second)
            return judge_prompt.parse_verdict(self._endpoint.ask(messages, run.report))

        def in_both_orders(case: Case, pair: tuple[str, str]) -> None:
            if failed.is_set():
                return
            a, b = (case.replies[name] for name in pair)
            try:
                save(case.ruling(pair, call(case, a, b), swapped(call(case, b, a))))
            except Exception:
                failed.set()
                raise

        work = [(case, pair) for case in cases for pair in case.pairs]
        with ThreadPoolExecutor(self._concurrency) as pool:
            list(pool.map(lambda item: in_both_orders(*item), work))
