"""Checks of what the platform depends on. Each gives what it found, or raises with a remedy."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from uuid import uuid4

from blocks import machine
from domain.errors import PaddockError, StorageError, explain
from domain.source import Access
from domain.values import Value
from flows.scoring import classifier_of
from flows.world import World
from paddock.launcher import URL_FILE, answers

Checks = dict[str, Callable[[], str]]

LEAST_FREE_BYTES = 2e9
MOST_SKEW_SECONDS = 5  # Leases last 30 s, by the clock of whoever looks at them.


class Finding(Value):
    check: str
    ok: bool
    detail: str
    remedy: str = ""


def examine(world: World) -> Iterator[Finding]:
    each = {"home": _home, "hub": _hub, "ledger": _ledger, "store": _store}
    if not world.on_cluster:
        each |= {"engine": _engine, "platform": _platform}
    checks: Checks = {name: partial(check, world) for name, check in each.items()}
    if world.on_cluster:
        from paddock.cluster.checks import cluster_checks

        checks |= cluster_checks(world)
    for name, check in checks.items():
        try:
            yield Finding(check=name, ok=True, detail=check())
        except Exception as raised:
            error = explain(raised)
            yield Finding(check=name, ok=False, detail=error.cause, remedy=error.remedy)


def _home(world: World) -> str:
    home = world.settings.home
    with tempfile.TemporaryFile(dir=home):
        free = shutil.disk_usage(home).free
    found = f"{home} has {free / 1e9:,.1f} GB free."
    if free < LEAST_FREE_BYTES:
        raise StorageError(found, "Free some, or move the home with PADDOCK_HOME.")
    return found


def _hub(world: World) -> str:
    repos = classifier_of(world).revisions
    for repo in repos:
        world.hub.pin(repo, None, Access(admin=True))
    return f"It has {' and '.join(repos)}, which scoring needs."


def _ledger(world: World) -> str:
    condition = world.ledger.condition()
    if abs(condition.skew) > MOST_SKEW_SECONDS:
        raise PaddockError(
            f"Its clock is {condition.skew:+.0f} s from this machine's.", "Run NTP on every node."
        )
    if world.on_cluster and condition.version != condition.wanted:
        raise PaddockError(
            f"It has format {condition.version or 'none'}, and needs {condition.wanted}.",
            "Run `paddock cluster install`.",
        )
    return f"{condition.server}, format {condition.version or 'to be made at the first start'}."


def _store(world: World) -> str:
    store, key = world.store, f"doctor-{uuid4().hex}"
    with tempfile.NamedTemporaryFile(dir=world.settings.home, buffering=0) as file:
        file.write(b"probe")
        store.put(key, Path(file.name))
    try:
        if key not in store.stored():
            raise StorageError("It does not list what was just written.")
    finally:
        store.remove(key)
    return f"{store.uri('').rstrip('/')} can be written, listed and cleaned."


def _engine(world: World) -> str:
    engine, gpus = world.settings.engine, len(machine.gpus())
    if engine == "vllm" and not shutil.which("vllm"):
        raise PaddockError(
            "There is no `vllm` on the PATH.", "Install it, or set engine to builtin."
        )
    return f"{engine}, with {gpus or 'no'} GPU(s) and {sum(world.slots.values())} slot(s)."


def _platform(world: World) -> str:
    url = world.settings.home / URL_FILE
    if not url.exists():
        return "It is stopped. `paddock up` starts it."
    if not answers(f"{url.read_text()}/health"):
        raise PaddockError(f"{url.read_text()} does not answer.", "Start it again: `paddock up`.")
    return f"It answers at {url.read_text()}."
