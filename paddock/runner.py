"""The process that serves the deployments, and starts a child for each flow run."""

import asyncio
import os
import time

from prefect.runner import Runner

from blocks.settings import Settings
from flows.deployments import deployments
from flows.resume import resume
from flows.world import World
from paddock.launcher import RUNNER_READY, URL_FILE, answers


def main() -> None:
    world = World.configured(Settings.load())
    world.ledger.migrate()
    served = deployments(world.settings)
    api = world.settings.home / URL_FILE  # It frees the slots as it starts, so no flow goes first.
    while not (
        answers(f"{os.environ['PREFECT_API_URL']}/health")
        and api.exists()
        and answers(f"{api.read_text()}/health")
    ):
        time.sleep(0.2)

    world.save()
    runner = Runner("paddock", limit=None, pause_on_shutdown=False)
    for deployment in served:
        runner.add_deployment(deployment)
    # After the trigger exists: a submission made before now is in the ledger, a later one fires.
    resume(world)
    print(RUNNER_READY)
    asyncio.run(runner.start())


if __name__ == "__main__":
    main()
