"""The deployments of `prefect.yaml`, as a runner serves them."""

from datetime import timedelta
from importlib.resources import files

import yaml
from prefect.deployments.runner import RunnerDeployment
from prefect.events import DeploymentEventTrigger
from prefect.flows import load_flow_from_entrypoint
from prefect.types.entrypoint import EntrypointType

from blocks.settings import Settings


def deployments(settings: Settings) -> list[RunnerDeployment]:
    project = yaml.safe_load((files("flows") / "prefect.yaml").read_text(encoding="utf-8"))
    return [
        RunnerDeployment.from_flow(
            load_flow_from_entrypoint(entry["entrypoint"]),
            name=entry["name"],
            concurrency_limit=entry.get("concurrency_limit"),
            interval=[
                timedelta(seconds=settings.leaderboard_interval or schedule["interval"])
                for schedule in entry.get("schedules", ())
            ]
            or None,
            triggers=[DeploymentEventTrigger(**trigger) for trigger in entry.get("triggers", ())],
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        for entry in project["deployments"]
    ]
