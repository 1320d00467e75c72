"""MLflow from a flow's side. It runs in a process of its own, so it can neither slow nor stop a job."""

import contextlib
import json
import logging
import os
import queue
import subprocess
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from typing import Any, Self

from keepbest.errors import StoppedError
from keepbest.store.aliases import Alias
from keepbest.store.evaluations import StoredEvaluation
from keepbest.store.location import Location
from keepbest.system import events
from keepbest.system.home import note_run
from keepbest.tracking.servers import addresses, start

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 60  # How long a flow waits at its end for MLflow to catch up.
_SLOW_UPLOAD = 10e6  # In bytes a second. A new champion's weights take that much longer.


def patience_after(error: BaseException) -> float:
    """Whoever stops a flow is waiting for it to end. A failure is as worth recording as a success."""
    return PATIENCE_SECONDS if isinstance(error, Exception) and not isinstance(error, StoppedError) else 10


class Publisher:
    """Start it early: it imports MLflow and opens the database while the job starts."""

    def __init__(self, *, warn: bool = True) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._child = start.start_module(["keepbest.tracking.mlflow.publisher_process"], os.environ, grace=45, **pipes)
        self._events: queue.Queue[dict[str, Any]] = queue.Queue()
        self.has_linked = self._gone = False
        self._warns = warn
        self._trouble: str | None = None
        threading.Thread(target=self._read, name="keepbest-publisher", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._child.kill()

    def follow(self, run: Location) -> None:
        self.has_linked = False
        self._send(do="follow", uri=run.uri)

    def new_link(self) -> str | None:
        """The followed run's page, once, when it first exists."""
        with contextlib.suppress(queue.Empty):
            url: str | None = self._next_event(0).get("url")
            self.has_linked |= bool(url)
            return url
        return None

    def publish_run(
        self, run: Location, patience: float = PATIENCE_SECONDS, meanwhile: Callable[[], None] = lambda: None
    ) -> dict[str, str]:
        self._send(do="run", uri=run.uri)
        meanwhile()
        return self._answer(patience)

    def publish_later(self, run: Location) -> None:
        self._send(do="later", uri=run.uri)

    def publish_sweep(self, runs: Location, name: str, patience: float = PATIENCE_SECONDS) -> dict[str, str]:
        return self._ask(patience, do="sweep", uri=runs.uri, name=name)

    def publish_evaluation(self, evaluation: StoredEvaluation) -> dict[str, str]:
        return self._ask(PATIENCE_SECONDS, do="evaluation", uri=evaluation.run.folder.uri, folder=evaluation.folder.uri)

    def publish_alias(self, alias: Alias) -> dict[str, str]:
        holder = alias.state().current
        patience = PATIENCE_SECONDS + (holder.checkpoint.size / _SLOW_UPLOAD if holder else 0)
        return self._ask(patience, do="alias", storage=alias.storage.uri, experiment=alias.experiment, name=alias.name)

    def catch_up(self, runs: Location) -> None:
        self._ask(PATIENCE_SECONDS, do="changes", uri=runs.uri)

    def check(self) -> str | None:
        """What is wrong with MLflow, if anything."""
        self._ask(PATIENCE_SECONDS, do="check")
        return self._trouble

    def _ask(self, patience: float, **request: str) -> dict[str, str]:
        self._send(**request)
        return self._answer(patience)

    def _answer(self, patience: float) -> dict[str, str]:
        asked = time.monotonic()
        with contextlib.suppress(queue.Empty):
            while not self._gone:
                left = asked + (min(patience, 3) if self._trouble else patience) - time.monotonic()
                if (event := self._next_event(max(left, 0)))["kind"] == "done":
                    return dict(event["links"])
        self._gone = True  # Its answer, should it come, would be taken for the next request's.
        self._warn("it has not caught up")
        return {}

    def _next_event(self, timeout: float) -> dict[str, Any]:
        event = self._events.get(timeout=timeout)
        self._gone |= event["kind"] == "gone"
        if event["kind"] == "notice":
            log.warning("%s", event["text"])
        if event["kind"] == "recovered":
            self._trouble = None
        if event["kind"] == "trouble":
            self._warn(event["reason"])
        return event

    def _warn(self, reason: str) -> None:
        if self._warns:
            uri = addresses.without_password(addresses.mlflow_uri())
            log.warning('MLflow at %s is behind: %s. Nothing is lost; "keepbest sync" fills the gap.', uri, reason)
        self._warns, self._trouble = False, self._trouble or reason

    def _send(self, **request: str) -> None:
        assert self._child.process.stdin is not None
        with contextlib.suppress(OSError, ValueError):
            print(json.dumps(request), file=self._child.process.stdin, flush=True)

    def _read(self) -> None:
        process = self._child.process
        assert process.stdout is not None and process.stdin is not None
        with contextlib.suppress(OSError), process.stdout, process.stdin:
            for line in process.stdout:
                if event := events.decode(line):
                    self._events.put(event)
        self._events.put({"kind": "gone"})


_shared: ContextVar[Publisher | None] = ContextVar("publisher", default=None)


@contextlib.contextmanager
def publishing() -> Iterator[Publisher]:
    """A flow's parts share its publisher, since starting one takes seconds."""
    if outer := _shared.get():
        yield outer
        return
    with Publisher() as own:
        token = _shared.set(own)
        try:
            yield own
        finally:
            _shared.reset(token)


def publish_changes(runs: Collection[Location]) -> None:
    """After these were removed, mended or labelled. Where MLflow has never been used, it is not started for this."""
    for run in runs:
        note_run(run.uri)
    if runs and addresses.mlflow_is_in_use():
        with Publisher() as mlflow:
            for folder in {run.parent for run in runs}:
                mlflow.catch_up(folder)
