"""The kinds of judge: the default ranker, a reward model, and a chat model at an endpoint."""

import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from blocks import own_models
from blocks.chat_endpoint import ChatEndpoint
from blocks.downloads import Report
from blocks.host.machine import gpu_index, gpus
from blocks.hub import Hub
from blocks.hub_errors import blame_setting
from domain.chat.conversation import Conversation, ReplicaRequest
from domain.chat.formatter import Formatter
from domain.chat.params import GenerationParams
from domain.deployment.artifact import PROCESS_BYTES
from domain.deployment.own_models import OWN_MODELS
from domain.deployment.source import Access
from domain.evaluation import default_ranker, judge_prompt
from domain.evaluation.judge_prompt import parse_reason, parse_verdict
from domain.evaluation.judging import Call, Judging, Ruling, swapped
from services.context import Context
from services.evaluation.transcripts import Step
from services.runs.precedence import ahead_of_evaluations
from services.runs.run import ActiveRun
from services.submissions.planning import examine
from services.submissions.sources import prepare_layout

if TYPE_CHECKING:
    from gpu.scoring.reward import RewardModel

Save = Callable[[Ruling], None]

BATCH = 64  # conversations. The machine lock and the slot are released between batches.
REWARD_TOKENS = 1024  # the maximum, counted from the end of the text


class Case(NamedTuple):
    """One turn of one conversation, and the pairs of contestants that still need a verdict."""

    key: str
    turn: int
    steps: Mapping[str, Sequence[Step]]  # of each contestant, up to this turn
    pairs: Sequence[tuple[str, str]]

    def ruling(self, pair: tuple[str, str], forward: Call, backward: Call) -> Ruling:
        a, b = pair
        return Ruling(
            conversation=self.key, turn=self.turn, a=a, b=b, forward=forward, backward=backward
        )


class Judge(Protocol):
    name: str

    def rule(self, cases: Sequence[Case], save: Save, run: ActiveRun) -> None: ...


def choose_judge(context: Context, judging: Judging, report: Report) -> Judge:
    if judging.judge_repo:
        from_settings = judging.judge_repo == context.settings.judge_repo
        with blame_setting("judge_repo" if from_settings else None):
            return RewardJudge(context, judging.judge_repo, report)
    if context.settings.judge_url:
        return EndpointJudge(context, judging.rubric)
    return DefaultJudge(context, report)


class DefaultJudge:
    """The default ranker, which is small enough to run on the CPU, without a slot."""

    name = default_ranker.NAME

    def __init__(self, context: Context, report: Report) -> None:
        encoder = OWN_MODELS[default_ranker.ENCODER]
        self._folder = own_models.fetch(encoder, context.settings.hub_endpoint, report)

    def rule(self, cases: Sequence[Case], save: Save, run: ActiveRun) -> None:
        if not cases:
            return
        from gpu.scoring.default_ranker import DefaultRanker

        # A profile that ran meanwhile would share the CPU, and understate the speed.
        with ahead_of_evaluations(run), run.machine_lock():
            model = DefaultRanker(self._folder, on_cpu=True)
            for case in cases:
                _rule_by_rewards(case, model.rewards_for, save)


class RewardJudge:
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
                    _rule_by_rewards(case, partial(self._rewards, model), save)
                del model
                release_freed_memory()

    def _rewards(self, model: "RewardModel", chat: Conversation, texts: list[str]) -> list[float]:
        request = ReplicaRequest(
            conversation=chat,
            params=GenerationParams(reward_max_token_input=REWARD_TOKENS),
            reward_formatter=self._formatter,
        )
        return model.score(request, texts)[1]

    @contextmanager
    def _hardware(self, run: ActiveRun) -> Iterator[None]:
        if run.context.on_cluster:  # There the judge runs in a CPU pod of its own.
            yield
            return
        with (
            ahead_of_evaluations(run),
            run.machine_lock(),
            run.own_slot(f"judge {self.name}", self._memory) as slot,
        ):
            if gpus():  # CUDA reads its variables only once, and each batch may get another slot.
                from gpu.device import use_gpu

                use_gpu(gpu_index(slot))
            yield


class EndpointJudge:
    def __init__(self, context: Context, rubric: str | None) -> None:
        settings = context.settings
        url = str(settings.judge_url)
        model = str(settings.judge_model)
        self._endpoint = ChatEndpoint(url, model, settings.judge_key, settings.request_timeout)
        self._concurrency = settings.judge_concurrency
        self._rubric = rubric
        self.name = f"{self._endpoint.name} ({judge_prompt.version(rubric)})"

    def rule(self, cases: Sequence[Case], save: Save, run: ActiveRun) -> None:
        """Each verdict is saved as it arrives, since it may have cost money."""
        failed = threading.Event()

        def rule_on(case: Case, pair: tuple[str, str]) -> None:
            if failed.is_set():
                return
            try:
                save(self._in_both_orders(case, pair, run.report))
            except Exception:
                failed.set()
                raise

        work = [(case, pair) for case in cases for pair in case.pairs]
        with ThreadPoolExecutor(self._concurrency) as pool:
            list(pool.map(lambda item: rule_on(*item), work))

    def _in_both_orders(self, case: Case, pair: tuple[str, str], report: Report) -> Ruling:
        a, b = (_messages(case.steps[name]) for name in pair)
        if a == b:
            return case.ruling(pair, "tie", "tie")
        start = case.steps[pair[0]][0].conversation
        forward, backward = (
            self._endpoint.ask(judge_prompt.messages(start, *order, self._rubric), report)
            for order in ((a, b), (b, a))
        )
        ruling = case.ruling(pair, parse_verdict(forward), swapped(parse_verdict(backward)))
        reasons = {
            "forward_reason": parse_reason(forward),
            "backward_reason": parse_reason(backward),
        }
        return ruling.model_copy(update=reasons | {"both_orders": True})


def _messages(steps: Sequence[Step]) -> list[str]:
    """What was said after the conversation's start."""
    return [text for step in steps for text in (step.asked, step.reply.text) if text is not None]


def _rule_by_rewards(
    case: Case, rewards: Callable[[Conversation, list[str]], list[float]], save: Save
) -> None:
    """Score each reply on its own, given its own history, so that there is no position bias."""
    last = {name: case.steps[name][-1] for pair in case.pairs for name in pair}
    scores = {}
    for key, chat in {step.key: step.conversation for step in last.values()}.items():
        texts = sorted({step.reply.text for step in last.values() if step.key == key})
        for text, reward in zip(texts, rewards(chat, texts), strict=True):
            scores[key, text] = (bool(text), reward)  # An empty reply loses to any other.
    for pair in case.pairs:
        a, b = (scores[last[name].key, last[name].reply.text] for name in pair)
        call: Call = "tie"
        if a != b:
            call = "a" if a > b else "b"
        save(case.ruling(pair, call, call))
