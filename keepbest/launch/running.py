"""Running a job to its end, and stopping it well when the flow is interrupted."""

import logging
import queue
import time
from collections.abc import Callable
from typing import Any, Protocol

from keepbest.errors import KeepbestError
from keepbest.jobs.spec import Job
from keepbest.launch.local import start_local
from keepbest.system import events
from keepbest.system.logs import chatter, log_file, progress

log = logging.getLogger(__name__)


class Driver(Protocol):
    lines: queue.Queue[str | None]  # Its output, and then None once it has ended.

    def ask_to_stop(self) -> None: ...

    def close(self) -> str:
        """End whatever is left of the job. Returns how the driver ended, in words."""


def run_job(job: Job, meanwhile: Callable[[], None] = lambda: None) -> dict[str, Any]:
    """The job's result. `meanwhile` is called a few times a second, on this thread."""
    driver = _start(job)
    try:
        last = _listen(driver, meanwhile, float("inf"))
    except BaseException:  # Ctrl-C, or the SIGTERM by which Prefect cancels. A second one cuts the wait short.
        log.warning("Stopping%s.", " after saving the current step" if job.kind == "train" else "")
        driver.ask_to_stop()
        last = _listen(driver, lambda: None, time.monotonic() + job.resources.timeouts.stop_seconds + 3)
        if last and last["kind"] == "error" and last["message"] != "Stopped.":
            log.info("%s", last["message"])
        raise
    finally:
        ending = driver.close()
    if last is None:
        advice = " Train again with the same run name to resume." if job.kind == "train" else ""
        raise KeepbestError(f"The job's driver {ending}, with no result.{advice} Its output is in {log_file()}.")
    if last["kind"] == "error":
        raise events.rebuild_error(last)
    return dict(last["value"])


def _start(job: Job) -> Driver:
    if not job.is_submitted:
        return start_local(job)
    from keepbest.launch.remote import RemoteDriver  # Imports Ray, which a flow otherwise has no use for.

    return RemoteDriver(job)


def _listen(driver: Driver, meanwhile: Callable[[], None], deadline: float) -> dict[str, Any] | None:
    next_call = 0.0
    while time.monotonic() < deadline and (line := _next_line(driver)) is not None:
        event = events.decode(line)
        if event is None:
            chatter(line)
        elif event["kind"] in ("result", "error"):
            return event
        elif event["kind"] == "log":
            log.log(event["level"], "%s", event["message"])
        elif event["kind"] == "progress":
            progress(event)
        if time.monotonic() >= next_call:
            meanwhile()
            next_call = time.monotonic() + 0.2
    return None


def _next_line(driver: Driver) -> str | None:
    """Empty if the driver has said nothing for a moment."""
    try:
        return driver.lines.get(timeout=0.2)
    except queue.Empty:
        return ""
