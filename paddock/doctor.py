"""Checks of what the platform depends on. Each gives what it found, or raises with a remedy."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from uuid import uuid4

import httpx
from huggingface_hub.constants import is_offline_mode

from blocks import own_models
from blocks.host import machine
from blocks.host.secret_files import prefect_login
from domain.deployment.own_models import OWN_MODELS
from domain.deployment.source import Access
from domain.errors import PaddockError, StorageError, UnusableModel, explain, first_line
from domain.values import Value
from paddock.local.launcher import PREFECT_URL_FILE, URL_FILE, answers
from services.context import Context
from services.evaluation.classifier_choice import best_version
from services.runs.deployments import deployments

Checks = dict[str, Callable[[], str]]

LATE = timedelta(minutes=2)  # for a run that nothing holds back to start
MIN_FREE_BYTES = 2e9
MAX_SKEW_SECONDS = 5  # Leases last 30 s, by the clock of whoever looks at them.


class Finding(Value):
    check: str
    ok: bool
    detail: str
    remedy: str = ""


def examine(context: Context) -> Iterator[Finding]:
    each = {"home": _home, "hub": _hub, "models": _models, "ledger": _ledger, "store": _store}
    if not context.on_cluster:
        each |= {"engine": _engine, "platform": _platform, "prefect": _prefect}
    checks: Checks = {name: partial(check, context) for name, check in each.items()}
    if context.on_cluster:
        from paddock.cluster.checks import cluster_checks

        checks |= cluster_checks(context)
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
        raise StorageError(found, "Free some, or move the home with PADDOCK_HOME.")
    return found


def _hub(context: Context) -> str:
    if is_offline_mode():
        return "Offline, so only folders can be submitted."
    with suppress(UnusableModel):  # A mirror without that model has answered too.
        context.hub.pin(next(iter(OWN_MODELS)), None, Access(admin=True))
    return "It answers."


def _models(context: Context) -> str:
    """Scoring needs one classifier. What else cannot be had is named."""
    at_hand, problems = set(), []
    for repo, model in OWN_MODELS.items():
        try:
            if own_models.cached(model):
                at_hand.add(repo)
            else:
                own_models.check_served(model, context.hub.endpoint)
        except PaddockError:
            problems.append(repo)
    to_fetch = len(OWN_MODELS) - len(at_hand) - len(problems)
    found = f"{len(at_hand)} verified in the cache, {to_fetch} to be fetched when needed."
    missing = f" Not available: {', '.join(problems)}." if problems else ""
    return f"{found}{missing} Scoring can use {best_version(context)}."


def _ledger(context: Context) -> str:
    condition = context.ledger.status()
    if abs(condition.skew) > MAX_SKEW_SECONDS:
        raise PaddockError(
            f"Its clock is {condition.skew:+.0f} s from this machine's.", "Run NTP on every node."
        )
    if context.on_cluster and condition.version != condition.wanted:
        raise PaddockError(
            f"It has format {condition.version or 'none'}, and needs {condition.wanted}.",
            "Run `paddock cluster install`.",
        )
    if condition.version == condition.wanted:
        context.ledger.check_writable()
    return f"{condition.server}, format {condition.version or 'to be made at the first start'}."


def _store(context: Context) -> str:
    store, key = context.store, f"doctor-{uuid4().hex}"
    with tempfile.NamedTemporaryFile(dir=context.settings.home, buffering=0) as file:
        file.write(b"probe")
        store.put(key, Path(file.name))
    try:
        if key not in store.stored():
            raise StorageError("It does not list what was just written.")
    finally:
        store.remove(key)
    return f"{store.uri('').rstrip('/')} can be written, listed and cleaned."


def _engine(context: Context) -> str:
    engine, gpus = context.settings.engine, len(machine.gpus())
    if engine == "vllm" and not shutil.which("vllm"):
        raise PaddockError(
            "There is no `vllm` on the PATH.", "Install it, or set engine to builtin."
        )
    [capacity] = context.capacities.values()
    room = (
        f"{gpus} GPU(s)"
        if gpus
        else f"no GPU, {capacity.memory / 1e9:.3g} GB of memory for models,"
    )
    return f"{engine}, with {room} and {capacity.slots} slot(s)."


def _platform(context: Context) -> str:
    url = context.settings.home / URL_FILE
    if not url.exists():
        return "It is stopped. `paddock up` starts it."
    if not answers(f"{url.read_text()}/health/live"):
        raise PaddockError(f"{url.read_text()} does not answer.", "Start it again: `paddock up`.")
    return f"It answers at {url.read_text()}."


def _prefect(context: Context) -> str:
    home = context.settings.home
    if not (home / PREFECT_URL_FILE).exists():
        return "It is stopped with the platform."
    url, restart = (home / PREFECT_URL_FILE).read_text(), "Restart `paddock up`."
    login = prefect_login(home).get_secret_value().partition(":")
    waiting = {
        "state": {"name": {"any_": ["Scheduled", "Late"]}},
        "expected_start_time": {"before_": (datetime.now(UTC) - LATE).isoformat()},
    }
    try:
        with httpx.Client(
            base_url=f"{url}/api", auth=login[::2], timeout=20, trust_env=False
        ) as http:
            served = http.post("/deployments/filter").raise_for_status().json()
            late = (
                http.post("/flow_runs/count", json={"flow_runs": waiting}).raise_for_status().json()
            )
    except httpx.HTTPError as error:
        raise PaddockError(
            f"{url} does not work: {first_line(error)}",
            f"Read {home}/services/prefect.log. {restart}",
        ) from None
    wanted = {str(each.entrypoint) for each in deployments(context.settings)}
    if missing := sorted(wanted - {each["entrypoint"] for each in served}):
        raise PaddockError(f"It has no deployment of {', '.join(missing)}.", restart)
    if late:
        raise PaddockError(
            f"{late} run(s) should have started minutes ago.",
            f"Read {home}/services/runner.log. {restart}",
        )
    return f"It answers at {url}, has {len(wanted)} deployments, and no run is late."
