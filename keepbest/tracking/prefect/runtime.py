"""How keepbest's flows and tasks run: against a server that exists, with their messages in its log."""

import atexit
import contextlib
import functools
import logging
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar
from uuid import UUID

import prefect
from prefect.cache_policies import NO_CACHE
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import TaskRunFilter, TaskRunFilterId
from prefect.context import FlowRunContext, TaskRunContext
from prefect.events import emit_event
from prefect.events.worker import EventsWorker
from prefect.logging import get_run_logger
from prefect.logging.handlers import APILogWorker
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    PREFECT_UI_URL,
    get_current_settings,
    temporary_settings,
)

from keepbest.config import dates
from keepbest.errors import InputError, KeepbestError, RecipeError, StoppedError, shortened
from keepbest.recipe.relocation import in_a_clone
from keepbest.store import liveness
from keepbest.store.aliases import Alias
from keepbest.store.location import Location
from keepbest.store.records import FlowRun
from keepbest.store.runs import StoredCheckpoint, read_run
from keepbest.system import logs, secrets
from keepbest.system.home import home
from keepbest.tracking.prefect import artifacts, lost
from keepbest.tracking.servers import addresses, passwords, start

P = ParamSpec("P")
R = TypeVar("R")

_NAMED = "keepbest.named"  # A label, with the id of a flow run that keepbest has named.

_task_runs: list[UUID] = []
_embedded_apis: set[str] = set()

# Prefect's own steps that fetch a project, and those of its libraries for the clouds.
_PULLS = {"git_clone", "pull_with_block"} | {
    f"pull_from_{place}" for place in ("remote_storage", "s3", "gcs", "azure_blob_storage")
}


class _Flow(prefect.Flow[P, R]):
    """A flow that, called with no server configured, brings its own."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with connected():
            return super().__call__(*args, **kwargs)

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Prefect records these before the recipe is read, which may call any of its text parameters a secret."""
        overrides = parameters.get("overrides")
        if isinstance(overrides, Mapping):
            parameters = parameters | {
                "overrides": {key: _without_text(one, str(key)) for key, one in overrides.items()}
            }
        return dict(secrets.hide(super().serialize_parameters(parameters), by_name=False))


def _without_text(value: Any, path: str) -> Any:
    if isinstance(value, Mapping | list | tuple):
        entries = value.items() if isinstance(value, Mapping) else enumerate(value)
        parts = {key: _without_text(one, f"{path}.{key}") for key, one in entries}
        return parts if isinstance(value, Mapping) else list(parts.values())
    is_parameter = "params" in path.split(".") and not isinstance(value, int | float | None)
    return secrets.reference_to(path) if is_parameter and not secrets.has_mark(value) else value


@dataclass
class _Outermost:
    """The keepbest flow that was started first, of which any others are parts."""

    id: UUID
    has_announced_failure: bool = False


_outermost: ContextVar[_Outermost | None] = ContextVar("outermost", default=None)


def flow(function: Callable[P, R]) -> prefect.Flow[P, R]:
    @functools.wraps(function)
    def watched(*args: P.args, **kwargs: P.kwargs) -> R:
        run, is_embedded = _flow_run(), get_current_settings().api.url in _embedded_apis  # It ends with this process.
        with (
            lost.watched(run.id, with_guard=not is_embedded),
            dates.standing_at(run.expected_start_time or run.created, is_scheduled=run.auto_scheduled),
            contextlib.nullcontext() if _outermost.get() else _announcing_a_failure(function.__name__),
            in_a_clone() if _was_pulled(run) else contextlib.nullcontext(),
        ):
            return function(*args, **kwargs)

    return _Flow(watched, name=function.__name__, persist_result=False)


def _was_pulled(run: Any) -> bool:
    """Whether its deployment fetches the project anew for each flow run."""
    if not run.deployment_id:
        return False
    with get_client(sync_client=True) as client:
        steps = client.read_deployment(run.deployment_id).pull_steps or []
    return any(name.rpartition(".")[2] in _PULLS for step in steps for name in step)


@contextlib.contextmanager
def _announcing_a_failure(name: str) -> Iterator[None]:
    """One failure gives one event, however many flows it passes through."""
    token = _outermost.set(outermost := _Outermost(_flow_run().id))
    try:
        yield
    except Exception as error:
        if not (isinstance(error, StoppedError) or outermost.has_announced_failure):
            reason = secrets.redact(str(error).strip() or repr(error))
            lost.announce_flow(_flow_run(), f"The {name} flow {_flow_run().name} failed: {shortened(reason, 1000)}")
        raise
    finally:
        _outermost.reset(token)


def task(function: Callable[P, R]) -> prefect.Task[P, R]:
    """A task whose keepbest messages go to its Prefect log. Nothing is cached: the store is the only truth."""

    @functools.wraps(function)
    def logged(*args: P.args, **kwargs: P.kwargs) -> R:
        if context := TaskRunContext.get():
            _task_runs.append(context.task_run.id)
        with _messages_to_prefect():
            try:
                return function(*args, **kwargs)
            except RecipeError as error:
                if error.details:  # A task within this one has logged it.
                    raise
                # Prefect repeats an exception's message four times, so the traceback is logged apart from it.
                get_run_logger().error("%s", details := secrets.redact(str(error)))
                lines = details.splitlines()
                summary = RecipeError(f"{lines[0]} {lines[-1]}")
                summary.details = details
                raise summary from None
            except Exception as error:
                if secrets.redact(story := "".join(traceback.format_exception(error))) == story:
                    raise
                # Prefect would record the error with all of its causes.
                if isinstance(error, KeepbestError):
                    raise type(error)(secrets.redact(str(error))) from None
                raise KeepbestError(secrets.redact(story)) from None

    name = function.__name__.replace("_", "-")
    return prefect.Task(logged, name=name, cache_policy=NO_CACHE, persist_result=False)


def current_flow_run() -> FlowRun:
    run = _flow_run()
    ui = addresses.without_password(get_current_settings().ui_url or "").rstrip("/")
    return FlowRun(id=str(run.id), name=run.name, url=f"{ui}/runs/flow-run/{run.id}")


def announce(event: str, checkpoint: StoredCheckpoint, **more: str) -> None:
    """An event for the triggers in prefect.yaml. Its payload is the checkpoint's JSON, and `more`.

    A part of another keepbest flow emits none, since that flow decides what comes next.
    """
    if (outermost := _outermost.get()) and outermost.id != _flow_run().id:
        return
    run = checkpoint.run
    resource = {"prefect.resource.id": f"keepbest.run.{run.state.id}", "keepbest.experiment": run.experiment}
    emit_event(event, resource=resource, payload=_published(checkpoint.to_json()) | more)


def announce_failure(run: Location, error: BaseException) -> None:
    """A run whose driver died is lost. A stop is no failure."""
    if not isinstance(error, Exception) or isinstance(error, StoppedError):
        return
    if outermost := _outermost.get():
        outermost.has_announced_failure = True
    found = None
    with contextlib.suppress(KeepbestError):
        found = read_run(run)
    is_lost = found is not None and found.state.status == "running" and liveness.has_ended_here(found.state.owner)
    lost.announce_run(
        "lost" if is_lost else "failed", run.uri, secrets.redact(str(error).strip() or repr(error)).splitlines()[-1]
    )


def announce_of_alias(event: str, alias: Alias, result: Mapping[str, Any]) -> None:
    resource = {"prefect.resource.id": f"keepbest.alias.{alias}", "keepbest.experiment": alias.experiment}
    emit_event(event, resource=resource, payload={**result, "checkpoint": _published(result["checkpoint"])})


def _published(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """An earlier release stored parameters as they were."""
    return {**checkpoint, "params": secrets.hide(checkpoint["params"], "params")}


def name_flow_run(name: object, run: Location | None = None) -> None:
    """Once, in place of Prefect's random two words, and never of a name that somebody gave. It may write a `run`."""
    flow_run = _flow_run()
    labels: dict[str, Any] = {lost.RUN: run.uri} if run is not None else {}
    with artifacts.best_effort(), get_client(sync_client=True) as client:
        if flow_run.labels.get(_NAMED) != str(flow_run.id) and _was_given_no_name():
            client.update_flow_run(flow_run.id, name=str(name))
            flow_run.name, labels[_NAMED] = str(name), str(flow_run.id)
        if labels:
            flow_run.labels.update(labels)
            client.update_flow_run_labels(flow_run.id, labels)


def _was_given_no_name() -> bool:
    """Prefect does not record who chose a name, but it does record who started the run.

    A call of a flow, a schedule and an automation cannot give one. Whoever starts a deployment by hand can.
    """
    context, run = FlowRunContext.get(), _flow_run()
    if context and context.flow and context.flow.flow_run_name:
        return False
    is_automatic = run.auto_scheduled or (run.created_by and run.created_by.type in ("SCHEDULE", "AUTOMATION"))
    return bool(is_automatic) or not run.deployment_id


def default_run_name() -> str:
    """Unique, sortable, and the same for every retry of this flow run."""
    run = _flow_run()
    when = run.expected_start_time or run.created
    return f"{when:%Y%m%d-%H%M%S}-{run.id.hex[-6:]}"


def _flow_run() -> Any:
    context = FlowRunContext.get()
    assert context is not None and context.flow_run is not None
    return context.flow_run


class _ToPrefect(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._logger = get_run_logger()
        self.addFilter(logs.Occasionally(30))
        self.addFilter(logs.redacted)

    def emit(self, record: logging.LogRecord) -> None:
        self._logger.log(record.levelno, "%s", record.getMessage())
        if uri := getattr(record, "hung", None):
            lost.announce_run("hung", uri, record.getMessage())


@contextlib.contextmanager
def _messages_to_prefect() -> Iterator[None]:
    handler, level, propagate = _ToPrefect(), logs.log.level, logs.log.propagate
    outer = [found for found in logs.log.handlers if isinstance(found, _ToPrefect)]  # Of the task around this one.
    logs.log.handlers = [found for found in logs.log.handlers if found not in outer] + [handler]
    logs.log.setLevel(logging.INFO)
    logs.log.propagate = False
    try:
        yield
    finally:
        logs.log.handlers = [found for found in logs.log.handlers if found is not handler] + outer
        logs.log.setLevel(level)
        logs.log.propagate = propagate


@contextlib.contextmanager
def connected() -> Iterator[None]:
    if FlowRunContext.get():
        yield
        return
    with contextlib.ExitStack() as stack:
        api = get_current_settings().api
        given = api.auth_string.get_secret_value() if api.auth_string else ""
        if api.url and not addresses.is_of_up("prefect", api.url, given):
            if given == passwords.credentials():  # It is left from `keepbest env`, and is not for the user's server.
                stack.enter_context(temporary_settings({PREFECT_API_AUTH_STRING: ""}))
            check_server()
        elif running := addresses.running_service("prefect"):
            stack.enter_context(pointed_at(running, stack.enter_context(passwords.lasting_credentials())))
        else:
            server = _embedded_server(home())
            ui = addresses.last_address("prefect") or f"http://127.0.0.1:{addresses.PREFECT_PORT}"
            stack.enter_context(pointed_at(server.url, server.credentials, ui))
        stack.callback(_deliver_everything)
        yield


def pointed_at(url: str, credentials: str | None, ui: str | None = None) -> contextlib.AbstractContextManager[object]:
    """For a server that keepbest has started."""
    return temporary_settings(
        {PREFECT_API_URL: f"{url}/api", PREFECT_API_AUTH_STRING: credentials, PREFECT_UI_URL: ui or url}
    )


def check_server() -> str:
    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise InputError(
                f"Cannot reach the Prefect server at {addresses.without_password(str(client.api_url))} ({error}). "
                "Start it, or unset PREFECT_API_URL (or change the Prefect profile) to use the embedded one."
            )
        return addresses.without_password(str(client.api_url))


@functools.cache
def _embedded_server(_home: object) -> start.Server:
    server = start.start_prefect()
    atexit.register(server.child.stop)
    _embedded_apis.add(f"{server.url}/api")
    return server


def _deliver_everything() -> None:
    """Task runs reach the server as events, some time later. An embedded server must not stop before that."""
    EventsWorker.drain_all(timeout=10)
    APILogWorker.drain_all(timeout=10)
    wanted = TaskRunFilter(id=TaskRunFilterId(any_=list(_task_runs)))
    deadline = time.monotonic() + 10
    with contextlib.suppress(Exception), get_client(sync_client=True) as client:
        while _task_runs and time.monotonic() < deadline:
            found = client.read_task_runs(task_run_filter=wanted)
            if sum(bool(run.state and run.state.is_final()) for run in found) == len(_task_runs):
                break
            time.sleep(0.1)
    _task_runs.clear()
