"""A flow that is killed outright cannot say so, and Prefect would show it as running for good.

A guard process beside each flow reports its death at once. If the guard or the server died too, the labels of the flow
run name its process, so that the next flow, or `keepbest up`, can tell. Prefect is imported only when it is needed,
which keeps the guard small.
"""

import contextlib
import contextvars
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any
from uuid import UUID

log = logging.getLogger(__name__)

RUN = "keepbest.run"  # A label, with the URI of the run that the flow trains.
_OWNER, _BEAT = "keepbest.process", "keepbest.alive"
_BEAT_SECONDS = 60
_SILENT_SECONDS = 900  # After which a flow on another machine counts as lost.


@contextlib.contextmanager
def watched(flow_run: UUID, *, with_guard: bool) -> Iterator[None]:
    from prefect.client.orchestration import get_client
    from prefect.settings import get_current_settings

    from keepbest.store.liveness import this_process

    owner, ended = this_process().model_dump_json(), threading.Event()

    def beat() -> None:
        with _best_effort(), get_client(sync_client=True) as client:
            client.update_flow_run_labels(flow_run, {_OWNER: owner, _BEAT: int(time.time())})

    def keep_beating() -> None:
        while not ended.wait(_BEAT_SECONDS):
            beat()

    with contextlib.ExitStack() as stack:
        if with_guard:
            settings = get_current_settings().to_environment_variables(exclude_unset=True)
            command = [sys.executable, "-P", "-m", __name__, str(flow_run), owner]
            quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            guard = subprocess.Popen(
                command, stdin=subprocess.PIPE, env=dict(os.environ) | settings, start_new_session=True, **quiet
            )
            stack.callback(guard.communicate, b"ended")
        beat()
        report_lost_flows()
        stack.callback(ended.set)
        threading.Thread(target=contextvars.copy_context().run, args=(keep_beating,), daemon=True).start()
        yield


def report_lost_flows() -> None:
    from prefect.client.orchestration import get_client
    from prefect.client.schemas.filters import FlowRunFilter

    running = FlowRunFilter.model_validate({"state": {"type": {"any_": ["RUNNING"]}}})
    with _best_effort(), get_client(sync_client=True) as client:
        for run in client.read_flow_runs(flow_run_filter=running):
            if is_lost(run.labels or {}, time.time()):
                _report(client, run)


def is_lost(labels: Mapping[str, Any], now: float) -> bool:
    from keepbest.store import liveness
    from keepbest.store.records import Owner

    if _OWNER not in labels:
        return False
    owner = Owner.model_validate_json(labels[_OWNER])
    return not liveness.process_exists(owner) if liveness.is_here(owner) else now > labels[_BEAT] + _SILENT_SECONDS


def _report(client: Any, run: Any) -> None:
    """The server then frees the deployment's concurrency slot."""
    from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
    from prefect.states import Crashed

    message = "Its process is gone. Retry the flow run to go on from the newest checkpoint."
    unfinished = TaskRunFilter.model_validate({"state": {"type": {"any_": ["PENDING", "RUNNING"]}}})
    own = FlowRunFilter.model_validate({"id": {"any_": [run.id]}})
    for task in client.read_task_runs(flow_run_filter=own, task_run_filter=unfinished):
        client.set_task_run_state(task.id, Crashed(message=message), force=True)
    client.set_flow_run_state(run.id, Crashed(message=message))
    if uri := (run.labels or {}).get(RUN):
        announce_run("lost", uri, "Its flow's process is gone. Retry the flow run to go on from the newest checkpoint.")
    elif not run.parent_task_run_id:  # The flow that it is a part of speaks for it.
        announce_flow(run, f"The flow run {run.name} was lost, since its process is gone. Retry it.")


def announce_flow(run: Any, message: str) -> None:
    from prefect.events import emit_event

    resource = {"prefect.resource.id": f"keepbest.flow.{run.id}"}
    emit_event(
        "keepbest.flow.failed", resource, payload={"flow_run": str(run.id), "name": run.name, "message": message}
    )


def announce_run(fate: str, uri: str, reason: str) -> None:
    from prefect.events import emit_event

    *_, experiment, _, name = uri.split("/")
    resource = {"prefect.resource.id": f"keepbest.run.{experiment}/{name}", "keepbest.experiment": experiment}
    message = f"{experiment}/{name} {'was lost' if fate == 'lost' else fate}: {reason[:1000]}"
    emit_event(
        f"keepbest.run.{fate}",
        resource,
        payload={"experiment": experiment, "run": name, "uri": uri, "message": message},
    )


@contextlib.contextmanager
def _best_effort() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A server that is away must not end the job.
        log.debug("Prefect did not answer: %r", error)


def _guard(flow_run: UUID, owner: str) -> None:
    if sys.stdin.read():
        return
    from prefect.client.orchestration import get_client
    from prefect.events.worker import EventsWorker

    with get_client(sync_client=True) as client:
        run = client.read_flow_run(flow_run)
        if run.state and run.state.is_running() and (run.labels or {}).get(_OWNER, owner) == owner:
            _report(client, run)
    EventsWorker.drain_all(timeout=10)


if __name__ == "__main__" and not os.fork():  # Once it is no child of the flow, it outlives a kill of the whole tree.
    _guard(UUID(sys.argv[1]), sys.argv[2])
