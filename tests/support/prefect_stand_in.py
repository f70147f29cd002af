"""A stand-in for Prefect's server, runner and engines, so that the real flows run in this process.

It follows `run_deployment`, `task_engine.handle_retry` and `flow_engine.call_hooks` of Prefect 3.9.
It has no schedules or concurrency limits and draws no graph: tests/e2e checks those on Prefect.
"""

import concurrent.futures
import logging
import threading
import time
from contextlib import nullcontext
from contextvars import Context, ContextVar, copy_context
from datetime import UTC, datetime
from importlib import import_module
from types import SimpleNamespace
from uuid import NAMESPACE_DNS, uuid4, uuid5

from prefect import allow_failure
from prefect.client.schemas import FlowRun
from prefect.exceptions import ObjectNotFound
from prefect.states import Crashed, Failed, Running, Scheduled
from prefect.utilities.callables import get_call_parameters

from flows.support import decorators, stages
from services.runs import dispatch

_run = ContextVar("flow run", default=None)


class Killed(BaseException):
    """Ends a run as a signal does: the flow gets no chance to record it."""


class _Runtime:
    id = property(lambda _: str(_run.get().id))
    tags = property(lambda _: _run.get().tags)


class StandInPrefect:
    def __init__(self, patch):
        self.runs = {}
        self.tables = {}
        self.threads = []
        self.stopped = threading.Event()
        self._flow_names = {}
        self._lock = threading.Lock()
        patch.setattr(dispatch, "run_deployment", self.run_deployment)
        patch.setattr(dispatch, "emit_event", self.emit_event)
        patch.setattr(dispatch, "get_client", lambda **_: nullcontext(self))
        patch.setattr(dispatch, "create_table_artifact", self.create_table_artifact)
        patch.setattr(dispatch, "create_link_artifact", lambda *_, **__: None)
        patch.setattr(dispatch, "FlowRunContext", _run)
        patch.setattr(decorators, "flow_run", _Runtime())
        patch.setattr(decorators, "get_run_logger", lambda: logging.getLogger("flow"))
        patch.setattr(stages, "as_completed", concurrent.futures.as_completed)
        patch.setattr(stages, "wait", concurrent.futures.wait)
        patch.setattr(stages.Stage, "__call__", _call_task)
        patch.setattr(stages.Stage, "submit", lambda *a, **k: self.submit_task(*a, **k))

    # The server.

    def run_deployment(self, name, parameters, flow_run_name=None, tags=(), **options):
        flow = name.partition("/")[0]
        key = options.get("idempotency_key")
        flow_id = uuid5(NAMESPACE_DNS, flow)
        due = options.get("scheduled_time") or datetime.now(UTC)
        with self._lock:
            for run in self.runs.values():
                if key and (run.flow_id, run.idempotency_key) == (flow_id, key):
                    return run
            run = FlowRun(
                name=flow_run_name or flow,
                flow_id=flow_id,
                deployment_id=uuid4(),
                parameters=parameters,
                tags=list(tags),
                idempotency_key=key,
                expected_start_time=due,
                state=Scheduled(scheduled_time=due),
            )
            self._flow_names[flow_id] = flow
            self.runs[run.id] = run
        self.schedule(flow, run)
        return run

    def emit_event(self, event, resource, payload):
        self.run_deployment("deploy/default", payload)

    def create_table_artifact(self, rows, key, description):
        self.tables[key] = rows

    def read_flow_run(self, run_id):
        if run_id not in self.runs:
            raise ObjectNotFound(http_exc=LookupError(run_id))
        return self.runs[run_id]

    def read_flow_runs(self, flow_run_filter, offset):
        types = flow_run_filter.state.type.any_
        return [run for run in list(self.runs.values()) if run.state.type in types][offset:]

    def read_flows(self):
        return [SimpleNamespace(id=key, name=name) for key, name in list(self._flow_names.items())]

    def update_flow_run(self, run_id, **fields):
        for name, value in fields.items():
            setattr(self.runs[run_id], name, value)

    def set_flow_run_state(self, run_id, state, force):
        self.runs[run_id].state = state

    def delete_flow_run(self, run_id):
        del self.runs[run_id]

    # The runner and the engines.

    def schedule(self, flow, run):
        def when_due():
            delay = (run.expected_start_time - datetime.now(UTC)).total_seconds()
            if not self.stopped.wait(max(0, delay)) and run.state.is_scheduled():
                self.execute(flow, run)

        self.spawn(Context(), when_due)

    def spawn(self, variables, work):
        thread = threading.Thread(target=variables.run, args=(work,), daemon=True)
        thread.start()
        self.threads.append(thread)

    def execute(self, name, run):
        flow = load_flow(name)
        _run.set(run)
        run.state = Running()
        try:
            parameters = flow.validate_parameters(get_call_parameters(flow.fn, (), run.parameters))
            state = flow.fn(**parameters)
        except Killed:
            state = Crashed()
        self.finish(name, run, state)

    def finish(self, name, run, state):
        flow = load_flow(name)
        _run.set(run)
        if not run.state.is_final():
            run.state = state
        hooks = {"FAILED": flow.on_failure_hooks, "CRASHED": flow.on_crashed_hooks}
        if not self.stopped.is_set():
            for hook in hooks.get(state.type.value, ()):
                hook(flow, run, state)

    def submit_task(self, task, *args, **kwargs):
        future = concurrent.futures.Future()

        def work():
            try:
                future.set_result(_call_task(task, *args, **kwargs))
            except (Exception, Killed) as error:
                future.set_exception(error)

        self.spawn(copy_context(), work)
        return future


def load_flow(name):
    module = name.replace("-", "_")
    return getattr(import_module(f"flows.{module}"), module)


def _call_task(task, *args, wait_for=(), **kwargs):
    for upstream in wait_for:
        if isinstance(upstream, allow_failure):
            upstream.unwrap().exception()
        elif isinstance(upstream, concurrent.futures.Future):
            upstream.result()
    for retry in range(task.retries):
        try:
            return task.fn(*args, **kwargs)
        except Exception as error:
            if not task.retry_condition_fn(task, None, Failed(data=error)):
                raise
        time.sleep(task.retry_delay_seconds[retry])
    return task.fn(*args, **kwargs)
