"""The process that serves the deployments, and starts a child for each flow run."""

import asyncio
import os
import sys
import threading
import time
from contextlib import suppress

from prefect.runner import Runner

from blocks import warm
from blocks.settings import Settings
from domain.errors import Outage, PaddockError
from flows import dispatch
from flows.deployments import deployments
from flows.owed import resume
from flows.scoring import prefetch_classifier
from flows.watcher import Watcher
from flows.world import World
from paddock.launcher import RUNNER_READY, answers
from paddock.prefect_polling import poll_only_when_due


def main() -> None:
    world = World.configured(Settings.load())
    world.ledger.migrate()
    with suppress(Outage):  # Then `reconcile` does it.
        world.store.adopt(world.installation)
    threading.Thread(target=prefetch_classifier, args=(world,), daemon=True).start()
    served = deployments(world.settings)
    while not answers(f"{os.environ['PREFECT_API_URL']}/health"):
        time.sleep(0.2)

    world.save()
    runner = Runner("paddock", limit=None, pause_on_shutdown=False)
    for deployment in served:
        runner.add_deployment(deployment)
    # After the trigger exists: a submission made before now is in the ledger, a later one fires.
    resume(world)
    dispatch.start_scheduled("reconcile", "at start-up")
    Watcher(world).start()
    poll_only_when_due(world.settings.home)
    print(RUNNER_READY)
    sys.executable = warm.executable()  # It is what Prefect starts each run with.
    asyncio.run(runner.start())


if __name__ == "__main__":
    try:
        main()
    except PaddockError as error:
        sys.exit(str(error))
