"""Time from submit to deployed, for a repo's first submission and for its second."""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from harness import SMALL, Samples, download, note, parser, ratios, report

from blocks.settings import Settings
from domain.submission.lifecycle import Status
from domain.submission.record import Info
from paddock.client import Client
from paddock.local.launcher import launch


def wait(client: Client, name: str, until: Callable[[Info], bool]) -> Info:
    while not until(info := client.info(name)):
        time.sleep(1)
    return info


def deploy(client: Client, temperature: float) -> tuple[str, float]:
    """Return the id and the deploy time, once the `profile` and `score` flows have finished."""
    spec = {"model_repo": SMALL, "generation_params": {"temperature": temperature}}
    sent = time.time()
    info = wait(client, client.submit(spec).submission_id, lambda info: info.settled)
    if info.status is not Status.DEPLOYED:
        sys.exit(str(info.failure))
    seconds = info.history[-1].timestamp.timestamp() - sent
    stages = (f"{s.name} {s.seconds:.1f}" for s in info.stages if s.flow == "deploy" and s.seconds)
    note(f"{info.submission_id}: {seconds:.1f} s ({', '.join(stages)})")
    return info.submission_id, seconds


def main() -> None:
    args = parser(__doc__).parse_args()
    download(SMALL)
    times: Samples = {"first_seconds": [], "second_seconds": []}
    with tempfile.TemporaryDirectory() as home:
        # Profile and score run after the measured period, so keep them short.
        brief = {"score_samples": 1, "profile_max_concurrency": 1, "profile_min_samples": 1}
        settings = Settings.model_validate({"home": Path(home), "port": 0, **brief})
        with launch(settings):
            client = Client(settings)
            for _ in range(args.rounds):
                deployed = deploy(client, 1.0), deploy(client, 0.9)
                for samples, (name, seconds) in zip(times.values(), deployed, strict=True):
                    samples.append(seconds)
                    client.act(name, "teardown")
                for name, _ in deployed:
                    wait(client, name, lambda info: info.settled)
    gain = ratios(times["first_seconds"], times["second_seconds"])
    report({"resubmit_gain": gain, **times}, args.json)


if __name__ == "__main__":
    main()
