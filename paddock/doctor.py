"""The checks of `paddock doctor`. Each returns a summary, or raises an error with a remedy."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from uuid import uuid4

import httpx2
from huggingface_hub.constants import is_offline_mode

from blocks import own_models
from blocks.host import machine, vllm_environment
from blocks.host.secret_files import prefect_login
from domain.deployment.engines import VLLM_VERSION
from domain.deployment.own_models import OWN_MODELS
from domain.deployment.source import Access
from domain.errors import PaddockError, StorageError, UnusableModel, explain, first_line
from domain.evaluation.default_ranker import ENCODER
from domain.values import Value
from paddock.local import engine_choice
from paddock.local.launcher import PREFECT_URL_FILE, URL_FILE, answers
from services.context import Context
from services.evaluation.classifier_choice import best_version
from services.runs.deployments import deployments

Checks = dict[str, Callable[[], str]]

MAX_START_DELAY = timedelta(minutes=2)  # for a scheduled run that is not waiting on a limit
MIN_FREE_BYTES = 2e9
MAX_SKEW_SECONDS = 5  # Leases last 30 s, and each process checks them against its own clock.

_RESTART = "Restart `paddock up`."


class Finding(Value):
    check: str
    ok: bool
    detail: str
    remedy: str = ""


def run_checks(context: Context) -> Iterator[Finding]:
    checks: Checks = {
        "home": partial(_home, context),
        "hub": partial(_hub, context),
        "models": partial(_models, context),
        "ledger": partial(_ledger, context),
        "store": partial(_store, context),
    }
    if context.on_cluster:
        from paddock.cluster.checks import cluster_checks  # needs the `cluster` extra

        checks |= cluster_checks(context)
    else:
        checks["gpu"] = _gpu
        checks["engine"] = partial(_engine, context)
        checks["platform"] = partial(_platform, context)
        checks["prefect"] = partial(_prefect, context)
    for name, check in checks.items():
        try:
            yield Finding(check=name, ok=True, detail=check())
        except Exception as raised:
            error = explain(raised)
            yield Finding(check=name, ok=False, detail=error.cause, remedy=error.remedy)


def _home(context: Context) -> str:
    home = context.settings.home
    with tempfile.TemporaryFile(dir=home):
        free = shutil.disk_usage(home).free
    found = f"{home} has {free / 1e9:,.1f} GB free."
    if free < MIN_FREE_BYTES:
        raise StorageError(found, "Free up disk space, or move the home with PADDOCK_HOME.")
    return found


def _hub(context: Context) -> str:
    if is_offline_mode():
        return "Offline, so only folders can be submitted."
    with suppress(UnusableModel):  # A mirror that lacks this model is still reachable.
        context.hub.pin(next(iter(OWN_MODELS)), None, Access(admin=True))
    return "Reachable."


def _models(context: Context) -> str:
    """Fails only if no classifier is available. Other missing models are just listed."""
    cached = 0
    downloadable = 0
    unavailable = []
    for repo, model in OWN_MODELS.items():
        try:
            if own_models.cached(model):
                cached += 1
            else:
                own_models.check_available(model, context.hub.endpoint)
                downloadable += 1
        except PaddockError:
            unavailable.append(repo)
    summary = f"{cached} verified in the cache, {downloadable} to be fetched when needed."
    if unavailable:
        summary += f" Not available: {', '.join(unavailable)}."
    if ENCODER in unavailable and not context.settings.default_reward_repo:
        summary += " New submissions may have to rank by log-probability."
    return f"{summary} Scoring can use {best_version(context)}."


def _ledger(context: Context) -> str:
    status = context.ledger.status()
    if abs(status.skew) > MAX_SKEW_SECONDS:
        raise PaddockError(
            f"The database's clock differs from this machine's by {status.skew:+.0f} s.",
            "Run NTP on every node.",
        )
    if context.on_cluster and status.version != status.expected_version:
        raise PaddockError(
            f"The schema version is {status.version or 'none'}, "
            f"but should be {status.expected_version}.",
            "Run `paddock cluster install`.",
        )
    if status.version == status.expected_version:
        context.ledger.check_writable()
    if not status.version:
        return f"{status.server}. The schema will be created on first start."
    return f"{status.server}, schema version {status.version}."


def _store(context: Context) -> str:
    store = context.store
    key = f"doctor-{uuid4().hex}"
    with tempfile.NamedTemporaryFile(dir=context.settings.home, buffering=0) as file:
        file.write(b"probe")
        store.put(key, Path(file.name))
    try:
        if key not in store.stored():
            raise StorageError("A test file that was just written is missing from the listing.")
    finally:
        store.remove(key)
    return f"{store.uri('').rstrip('/')} allows writing, listing and deleting."


def _gpu() -> str:
    engine_choice.check_gpus()
    if gpus := machine.visible_gpus():
        return f"{', '.join(gpu.name for gpu in gpus)}, with driver {gpus[0].driver}."
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return "None that CUDA_VISIBLE_DEVICES allows."
    return "None. An NVIDIA GPU needs its driver, with `nvidia-smi` on the PATH."


def _engine(context: Context) -> str:
    engine, warning = engine_choice.choose_engine(context.settings, migrate=False)
    [capacity] = context.capacities.values()
    if gpus := len(machine.gpus()):
        hardware = f"{gpus} GPU(s)"
    else:
        hardware = f"no GPU, {capacity.memory / 1e9:.3g} GB of memory for models,"
    found = f"{engine}, with {hardware} and {capacity.slots} slot(s). {warning}".strip()
    return f"{found} {_vllm(context.settings.home)}" if engine == "vllm" else found


def _vllm(home: Path) -> str:
    engine_choice.check_vllm_can_run()
    if program := engine_choice.vllm_program(home):
        return f"It runs {program}."
    if vllm_environment.is_being_installed(home):
        return "vLLM is being installed."
    vllm_environment.check_disk(home)
    return f"`paddock up` will install vLLM {VLLM_VERSION}."


def _platform(context: Context) -> str:
    url_file = context.settings.home / URL_FILE
    if not url_file.exists():
        return "Not running. Start it with `paddock up`."
    url = url_file.read_text()
    if not answers(f"{url}/health/live"):
        raise PaddockError(f"{url} is not responding.", _RESTART)
    return f"Running at {url}."


def _prefect(context: Context) -> str:
    home = context.settings.home
    url_file = home / PREFECT_URL_FILE
    if not url_file.exists():
        return "Not running. It starts with the platform."
    url = url_file.read_text()
    user, _, password = prefect_login(home).get_secret_value().partition(":")
    late_runs = {
        "state": {"name": {"any_": ["Scheduled", "Late"]}},
        "expected_start_time": {"before_": (datetime.now(UTC) - MAX_START_DELAY).isoformat()},
    }
    try:
        with httpx2.Client(
            base_url=f"{url}/api", auth=(user, password), timeout=20, trust_env=False
        ) as http:
            served = http.post("/deployments/filter").raise_for_status().json()
            response = http.post("/flow_runs/count", json={"flow_runs": late_runs})
            late = response.raise_for_status().json()
    except httpx2.HTTPError as error:
        raise PaddockError(
            f"A request to {url} failed: {first_line(error)}",
            f"See {home}/services/prefect.log. {_RESTART}",
        ) from None
    expected = {str(each.entrypoint) for each in deployments(context.settings)}
    missing = expected - {each["entrypoint"] for each in served}
    if missing:
        raise PaddockError(f"Missing deployments: {', '.join(sorted(missing))}.", _RESTART)
    if late:
        raise PaddockError(
            f"{late} run(s) should have started minutes ago.",
            f"See {home}/services/runner.log. {_RESTART}",
        )
    return f"Running at {url} with {len(expected)} deployments and no late runs."
