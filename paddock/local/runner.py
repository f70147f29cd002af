"""The process that serves the deployments, and starts a child for each flow run."""

import asyncio
import os
import sys
import threading
import time
from contextlib import suppress

from prefect.runner import Runner

from blocks.host import forkserver
from domain.errors import Outage, PaddockError
from flows.support.lost_runs import resume_after_stop
from flows.support.watcher import Watcher
from paddock.local.launcher import RUNNER_READY, answers
from paddock.local.prefect_polling import poll_only_when_due
from services.context import Context
from services.evaluation.classifier_choice import prefetch_classifier
from services.evaluation.diagnosis import Diagnoser
from services.runs import dispatch
from services.runs.deployments import deployments
from services.submissions.rankers import prefetch_encoder


def main() -> None:
    context = Context.load()
    context.ledger.migrate()
    with suppress(Outage):  # Then `reconcile` does it.
        context.store.mark_owner(context.installation)
    threading.Thread(target=_prefetch_models, args=(context,), daemon=True).start()
    served = deployments(context.settings)
    while not answers(f"{os.environ['PREFECT_API_URL']}/health"):
        time.sleep(0.2)

    context.save()
    runner = Runner("paddock", limit=None, pause_on_shutdown=False)
    for deployment in served:
        runner.add_deployment(deployment)
    # The trigger exists now. Earlier submissions are found in the ledger, later ones fire it.
    resume_after_stop(context)
    dispatch.start_scheduled("reconcile", "at start-up")
    Watcher(context).start()
    poll_only_when_due(context.settings.home)
    print(RUNNER_READY)
    sys.executable = forkserver.executable()  # Prefect starts each run with it.
    asyncio.run(runner.start())


def _prefetch_models(context: Context) -> None:
    prefetch_encoder(context)
    prefetch_classifier(context)
    Diagnoser.best_available(context.settings, lambda _: None)


if __name__ == "__main__":
    try:
        main()
    except PaddockError as error:
        sys.exit(str(error))
