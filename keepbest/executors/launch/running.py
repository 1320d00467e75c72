"""Giving a job to a driver, following the job to its end, and stopping the job when the flow is interrupted."""

import contextlib
import logging
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from keepbest.errors import KeepbestError
from keepbest.executors.launch.ready import fork_of_ready
from keepbest.planning.spec import DriverOrder, Job
from keepbest.system import events
from keepbest.system.logs import chatter, log_file, progress
from keepbest.system.processes import Child
from keepbest.system.secrets import learnt
from keepbest.system.startup import SAME_HASHES

log = logging.getLogger(__name__)

# Read when Ray is imported, so they are set before the driver starts.
DRIVER_ENVIRONMENT = {
    "PYTHONUNBUFFERED": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would build an environment per worker.
    "RAY_TRAIN_V2_ENABLED": "1",
}


def driver_environment(ray_address: str | None = None) -> dict[str, str]:
    loopback_only = {} if ray_address else {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    return SAME_HASHES | dict(os.environ) | DRIVER_ENVIRONMENT | {"RAY_ADDRESS": ray_address or "local"} | loopback_only


class Driver(Protocol):
    lines: queue.Queue[str | None]  # Its output, and then None once it has ended.

    def ask_to_stop(self) -> None: ...

    def close(self) -> str:
        """End whatever is left of the job. Returns how the driver ended, in words."""


class LocalDriver:
    """A driver as a child process of the flow."""

    def __init__(self, ray_address: str | None, stop_seconds: float) -> None:
        # Ray keeps sockets in here, and a socket's path may have only about 100 bytes.
        scratch = tempfile.mkdtemp(prefix="kb-", dir=None if len(tempfile.gettempdir()) < 24 else "/tmp")
        environment = driver_environment(ray_address) | ({} if ray_address else {"KEEPBEST_SCRATCH": scratch})
        self._child = Child(
            fork_of_ready(environment)
            or [sys.executable, "-P", "-m", "keepbest.system.startup", "keepbest.executors.driver"],
            grace=stop_seconds + 4,
            scratch=scratch,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self.lines: queue.Queue[str | None] = queue.Queue()
        threading.Thread(target=self._read, name="keepbest-driver-output", daemon=True).start()

    def give(self, request: DriverOrder) -> None:
        pipe = self._child.process.stdin
        assert pipe is not None
        with contextlib.suppress(OSError, ValueError):  # A driver that has died already says why in its output.
            pipe.write(request.but(secrets=learnt()).to_bytes() + b"\n")
            pipe.flush()

    def ask_to_stop(self) -> None:
        self._child.ask_to_stop()

    def close(self) -> str:
        self._child.kill()
        code = self._child.process.returncode or 0
        return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"

    def _read(self) -> None:
        # The output ends when the driver and all that it started have ended, which the guard sees to.
        process = self._child.process
        assert process.stdout is not None and process.stdin is not None
        with contextlib.suppress(OSError), process.stdout, process.stdin:
            for line in process.stdout:
                self.lines.put(line.decode(errors="replace"))
        self.lines.put(None)


_idle: dict[tuple[str | None, str], LocalDriver] | None = None


@contextlib.contextmanager
def keeping_workers() -> Iterator[None]:
    """Within it, a driver that has done a job waits for the next, with its Ray and its workers."""
    global _idle
    if _idle is not None:
        yield
        return
    _idle = {}
    try:
        yield
    finally:
        idle, _idle = _idle, None
        for driver in idle.values():
            driver.close()


def run_job(job: Job, meanwhile: Callable[[], object] = lambda: None) -> dict[str, Any]:
    """The job's result. `meanwhile` is called a few times a second, on this thread."""
    return ask(DriverOrder(do="run", job=job), meanwhile)


def ask(request: DriverOrder, meanwhile: Callable[[], object] = lambda: None) -> dict[str, Any]:
    job, driver, last = request.job, _start(request), None
    try:
        last = _listen(driver, meanwhile, float("inf"), "trial" if job.kind == "sweep" else None)
    except BaseException:  # Ctrl-C, or the SIGTERM by which Prefect cancels. A second one cuts the wait short.
        if job.kind not in ("train", "sweep"):  # Its driver says whether there is a step to save.
            log.warning("Stopping.")
        driver.ask_to_stop()
        word = _listen(driver, lambda: None, time.monotonic() + job.resources.timeouts.stop_seconds + 3)
        if word and word["kind"] == "error" and word["message"] != "Stopped.":
            log.info("%s", word["message"])
        raise
    finally:
        if _idle is not None and isinstance(driver, LocalDriver) and last and last["kind"] == "result":
            _idle[job.ray_address, job.resources.request] = driver
        else:
            ending = driver.close()
    if last is None:
        advice = {"train": " Train again with the same run name to resume.", "sweep": " The same command resumes it."}
        raise KeepbestError(
            f"The job's driver {ending}, with no result.{advice.get(job.kind, '')} Its output is in {log_file()}."
        )
    if last["kind"] == "error":
        raise events.rebuild_error(last)
    return dict(last["value"])


def _start(request: DriverOrder) -> Driver:
    if (job := request.job).is_submitted:
        from keepbest.executors.launch.submit import RemoteDriver  # Imports Ray, which a flow otherwise has no use for.

        return RemoteDriver(request)
    driver = (_idle or {}).pop((job.ray_address, job.resources.request), None)
    while _idle:  # Their workers would hold room that this job needs.
        _idle.popitem()[1].close()
    driver = driver or LocalDriver(job.ray_address, job.resources.timeouts.stop_seconds)
    driver.give(request)
    return driver


def _listen(
    driver: Driver, meanwhile: Callable[[], object], deadline: float, unit: str | None = None
) -> dict[str, Any] | None:
    """With a `unit`, progress that is counted in any other is dropped."""
    next_call, has_flooded = 0.0, False
    while time.monotonic() < deadline and (line := _next_line(driver)) is not None:
        event = events.decode(line)
        if event is None:
            chatter(line)
        elif event["kind"] in ("result", "error"):
            return event
        elif event["kind"] == "log":
            log.log(event["level"], "%s", event["message"], extra={"hung": event.get("hung")})
        elif event["kind"] == "flood":
            chatter(event["text"] + "\n")
            if not has_flooded:
                log.info("The recipe prints more than can be shown. The lines that are left out are in %s.", log_file())
            has_flooded = True
        elif event["kind"] == "progress" and unit in (None, event["unit"]):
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
