"""The process that talks to MLflow for a flow. Requests arrive on standard input, and events answer them."""

import json
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from keepbest.jobs.events import Channel
from keepbest.store.evaluations import read_evaluation
from keepbest.store.location import Location
from keepbest.tracking import services

_POLL_SECONDS = 2
_RETRY_SECONDS = 30


class _Session:
    def __init__(self) -> None:
        self.channel = Channel(sys.stdout)
        self._mlflow: Any = None
        self._mirrors: dict[str, Any] = {}
        self._announced: str | None = None
        self._retry_at = 0.0

    def attempt(self, work: Callable[[], dict[str, Any]], *, now: bool) -> dict[str, Any]:
        if not now and time.monotonic() < self._retry_at:
            return {}
        try:
            return work()
        except Exception as error:
            traceback.print_exc()
            self._mlflow, self._mirrors, self._retry_at = None, {}, time.monotonic() + _RETRY_SECONDS
            reason = "it does not answer" if "Max retries" in str(error) else str(error).splitlines()[0][:200]
            self.channel.send("trouble", reason=reason)
            return {}

    def connect(self) -> Any:
        from keepbest.tracking.mlflow_client import Mlflow

        self._mlflow = self._mlflow or Mlflow()
        return self._mlflow

    def run(self, uri: str, *, final: bool = True) -> dict[str, Any]:
        from keepbest.tracking.mlflow_runs import RunMirror
        from keepbest.tracking.mlflow_sync import notice_dead_runs

        if uri not in self._mirrors:
            notice_dead_runs(self.connect(), Location(uri).parent.parent.name)
            self._mirrors[uri] = RunMirror(self.connect(), Location(uri))
        mirror = self._mirrors[uri]
        mirror.update(final=final)
        if not final and mirror.url != self._announced:
            self._announced = mirror.url
            self.channel.send("link", url=mirror.url)
        return {"run": mirror.url}

    def evaluation(self, uri: str, folder: str) -> dict[str, Any]:
        from keepbest.tracking.mlflow_evaluations import publish_evaluation

        self.run(uri)
        mirror = self._mirrors[uri]
        stored = read_evaluation(mirror.run, Location(folder))
        assert stored is not None
        return dict(publish_evaluation(self.connect(), mirror, stored))


def main() -> None:
    services.keep_libraries_quiet()
    os.nice(5)  # Training comes first.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # If the flow is killed, use the grace period to say so.
    requests: queue.Queue[dict[str, Any] | None] = queue.Queue()

    def read() -> None:
        for line in sys.stdin:
            requests.put(json.loads(line))
        requests.put(None)

    threading.Thread(target=read, daemon=True).start()
    session, followed = _Session(), ""
    session.attempt(lambda: session.connect() and {}, now=True)
    while True:
        try:
            request = requests.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            if followed:
                session.attempt(lambda: session.run(followed, final=False), now=False)  # noqa: B023
            continue
        if request is None:
            break
        if request["do"] == "follow":
            followed = request["uri"]
        else:
            followed, method = "", getattr(session, request.pop("do"))
            session.channel.send("done", links=session.attempt(lambda: method(**request), now=True))  # noqa: B023
    if followed:
        _outlast_the_driver(followed)
        session.attempt(lambda: session.run(followed), now=True)
    os._exit(0)


def _outlast_the_driver(uri: str) -> None:
    """The flow is gone. Its driver is saving and stopping, and MLflow should hear how that ends."""
    from keepbest.store.runs import read_run

    deadline = time.monotonic() + 30
    while time.monotonic() < deadline and (run := read_run(Location(uri))) and run.status == "running":
        time.sleep(0.25)


if __name__ == "__main__":
    main()
