"""Stages: Prefect tasks that are timed, logged, cancellable and retried."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import State, TaskRun
from prefect.futures import PrefectFuture, as_completed, wait

from domain.errors import Interrupted, Unavailable
from services.runs import dispatch
from services.runs.run import current

P = ParamSpec("P")
R = TypeVar("R")


class Stage(Task[P, R]):
    """Prefect fixes a task's retries at import. A stage reads them from the settings as it runs."""

    def __init__(self, work: Callable[P, R], name: str, title: str, retry: bool) -> None:
        super().__init__(
            work,
            name=name,
            task_run_name=title,
            cache_policy=NO_CACHE,
            retry_condition_fn=_is_transient,
        )
        if retry:
            del self.retries, self.retry_delay_seconds  # `__getattr__` supplies them.

    def __getattr__(self, name: str) -> Any:
        if name == "retries":
            return len(_retry_delays())
        if name == "retry_delay_seconds":
            return _retry_delays()
        raise AttributeError(name)

    if TYPE_CHECKING:  # Prefect's own annotations allow `wait_for` only with `return_state`.

        @overload  # type: ignore[override,no-overload-impl]
        def submit(self, *args: P.args, **kwargs: P.kwargs) -> PrefectFuture[R]: ...
        @overload
        def submit(self, *args: object, wait_for: Sequence[object]) -> PrefectFuture[R]: ...


def stage(
    name: str, *, title: str | None = None, always: bool = False, retry: bool = True
) -> Callable[[Callable[P, R]], Stage[P, R]]:
    """Make a function a Prefect task. `name` is the stage's name in logs and records.

    title: its name in Prefect's UI, if that differs. It may use the arguments, as in `{clients}`.
    always: run it even if the flow run has been cancelled.
    retry: retry transient errors, once for each delay in the setting `retry_delays`.
    """

    def decorate(work: Callable[P, R]) -> Stage[P, R]:
        @wraps(work)
        def recorded(*args: P.args, **kwargs: P.kwargs) -> R:
            with current().stage(name, always):
                return work(*args, **kwargs)

        return Stage(recorded, name, title or name, retry)

    return decorate


def wait_for_all(futures: Sequence[PrefectFuture[Any]]) -> None:
    """Wait for submitted stages. The first failure cancels the others, and is raised."""
    try:
        for future in as_completed(list(futures)):
            future.result()
    except BaseException:
        current().aborted.set()
        wait(list(futures))
        raise


def publish(kind: str, rows: list[dict[str, Any]]) -> None:
    """Show a submission's result in Prefect's UI, as an artifact of this run."""
    submission_id = current().submission.id
    dispatch.publish_table(f"{submission_id}-{kind}", rows, f"`{submission_id}`: {kind}")


def _retry_delays() -> list[float]:
    try:
        return current().settings.retry_delays
    except LookupError:  # No flow is running, as when a module calls `with_options`.
        return []


def _is_transient(task: Task[..., Any], task_run: TaskRun, state: State) -> bool:
    """A crashed replica (`Interrupted`) needs a restart of the flow, not a retry of the stage."""
    return isinstance(state.data, Unavailable) and not isinstance(state.data, Interrupted)
