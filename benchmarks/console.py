"""How much slower the console's pages get when the ledger is ten times as large."""

import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import httpx
import numpy as np
from harness import interleave, note, parser, ratios, report

from blocks.host.secret_files import ADMIN_KEY
from blocks.settings import Settings
from domain.arena.ratings import Ratings
from domain.arena.standing import ranked
from domain.arena.tally import vote_frame
from domain.chat.formatter import Formatter
from domain.deployment.artifact import Fidelity, ModelFacts
from domain.deployment.latency import Level, Profile, StressCheck
from domain.deployment.source import Source
from domain.formats.votes.file import read_votes
from domain.submission.friendliness import Score, share
from domain.submission.leaderboard import HUMAN_BOARD
from domain.submission.lifecycle import Status
from domain.submission.plan import Part, Plan
from domain.submission.spec import Spec
from domain.submission.submission import Developer
from paddock.local.launcher import answers
from services.context import Context

SUBMISSIONS, VOTES = 5000, 1_000_000
LEADERBOARD_RUNS = 3
REQUESTS = 5  # per page and round


def simulate(context: Context, submissions: int, votes: int) -> list[str]:
    """Fill a ledger with fake submissions and votes. Return the ids, most battles first."""
    ledger = context.ledger
    rng = np.random.default_rng(0)
    ledger.migrate()
    ids = [_submit(context, number) for number in range(submissions)]
    strength = rng.normal(0, 0.4, submissions)
    popularity = 1 / np.arange(1, submissions + 1) ** 0.4  # The first gets far more than average.
    a, b = rng.choice(submissions, (2, votes), p=popularity / popularity.sum())
    b = np.where(a == b, (b + 1) % submissions, b)
    won = rng.random(votes) < 1 / (1 + np.exp(strength[b] - strength[a]))
    labels = np.where(rng.random(votes) < 0.15, "tie", np.where(won, "a", "b"))
    rows = (f"{ids[x]},{ids[y]},{label}\n" for x, y, label in zip(a, b, labels, strict=True))
    file = read_votes(("a,b,winner\n" + "".join(rows)).encode(), "votes", None)
    ledger.imports.add(file)
    for halvings in reversed(range(LEADERBOARD_RUNS)):
        so_far = file.votes[: votes >> halvings]
        ledger.leaderboards.publish(
            HUMAN_BOARD, ranked(Ratings(vote_frame(so_far)).standings()), len(so_far)
        )
    return ids


def _submit(context: Context, number: int) -> str:
    rng = random.Random(number)
    submissions = context.ledger.submissions
    billions = rng.choice([1, 3, 8, 13])
    repo = f"simulated/model-{number}"
    developer = Developer(uid=f"team-{number % 7}")
    name = submissions.create(Spec(model_repo=repo), developer).id
    facts = ModelFacts(
        architecture="Simulated", num_parameters=billions * 10**9, context_length=8192
    )
    source = Source(repo=repo, revision="0" * 40, key=f"source-{number}", files=())
    latency = rng.uniform(0.8, 1.2) * billions**0.5
    friendly = rng.randint(300, 480)
    levels = [
        Level.of(
            n, [latency * (0.4 + n / 9) * x for x in (0.9, 1.1)] * n, 2 * latency * (0.4 + n / 9)
        )
        for n in (1, 2, 4, 8, 16)
    ]
    whole = share([[n < friendly] for n in range(500)])
    submissions.update(
        name,
        plan=Plan(
            model=Part(source=source, facts=facts, quantization="s0"),
            ranker=None,
            gpu_class="local",
            formatter=Formatter(),
            reward_formatter=Formatter(),
        ),
        fidelity=Fidelity(mean_kl=0.002, top1_agreement=0.97, tokens=1000),
        stress_check=StressCheck.of([latency] * 5),
        profile=Profile(
            key="profile-0", hardware="a simulation", levels=tuple(levels), disturbed=False
        ),
        score=Score(
            overall=whole,
            ordinary=whole,
            provoking=whole,
            samples=500,
            failed=0,
            empty=0,
            probe_set="none",
            classifier="none",
        ),
    )
    submissions.transition(name, Status.DEPLOYED, "benchmark", "simulated")
    context.ledger.logs.write([name] * 60, "INFO", "A line of a simulated log")
    return name


@contextmanager
def served(home: Path) -> Iterator[httpx.Client]:
    """The real API process, with a client that is signed in as the admin."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        descriptor = listener.fileno()
        command = [sys.executable, "-m", "paddock.api", str(descriptor)]
        process = subprocess.Popen(
            command, env=Settings(home=home).as_environment(), pass_fds=[descriptor]
        )
    try:
        while not answers(f"{url}/health") and process.poll() is None:
            time.sleep(0.2)
        with httpx.Client(base_url=url, timeout=60) as client:
            key = {"Authorization": f"Bearer {(home / ADMIN_KEY).read_text()}"}
            client.get(client.post("/sign-in-links", headers=key).json()["path"])
            yield client
    finally:
        process.terminate()
        process.wait()


def seconds(client: httpx.Client, paths: Iterator[str]) -> float:
    began = time.perf_counter()
    for _ in range(REQUESTS):
        client.get(next(paths)).raise_for_status()
    return (time.perf_counter() - began) / REQUESTS


def pages(ids: list[str], count: int) -> dict[str, list[str]]:
    """The paths to request. Charts are cached, so each page is timed both cached and uncached."""
    return {
        "leaderboard": ["/"] * count,
        "leaderboard_uncached": [
            f"/?page={2 + n // 6}&sort={sort}"
            for n, sort in enumerate(
                ["throughput", "friendly", "won", "battles", "size", "date"] * count
            )
        ],
        "submission": [f"/s/{ids[0]}"] * count,
        "submission_uncached": [f"/s/{name}" for name in ids[1 : count + 1]],
    }


def main() -> None:
    args = parser(__doc__).parse_args()
    with ExitStack() as stack:
        contenders = {}
        for size, divisor in (("small", 10), ("large", 1)):
            home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            note(f"Filling the {size} ledger")
            ids = simulate(
                Context.configured(Settings(home=home)), SUBMISSIONS // divisor, VOTES // divisor
            )
            client = stack.enter_context(served(home))
            for page, paths in pages(ids, args.rounds * REQUESTS).items():
                if "uncached" not in page:
                    client.get(paths[0])
                contenders[f"{page}_{size}_s"] = partial(seconds, client, iter(paths))
        samples = interleave(args.rounds, contenders)
    for page in pages(ids, 1):
        samples[f"{page}_growth"] = ratios(samples[f"{page}_large_s"], samples[f"{page}_small_s"])
    report(samples, args.json)


if __name__ == "__main__":
    main()
