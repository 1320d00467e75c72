"""`python -m keepbest.executors.driver`: run jobs on Ray, and report the end of each as an event.

Each line of standard input is a request, and the end of that input stops the driver. On a cluster, with
`--shipped`, the one job is a file inside the package, and the lapse of its flow's lease stops it.
"""

import contextlib
import logging
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from importlib import resources
from typing import TYPE_CHECKING, Any, NoReturn, TextIO, cast

from keepbest.errors import KeepbestError, StoppedError
from keepbest.executors.launch.lease import Lease
from keepbest.executors.ray.forking import server
from keepbest.planning.spec import SHIPPED_JOB, DriverOrder, Job
from keepbest.system import events, logs, secrets
from keepbest.system.stopping import Stops

if TYPE_CHECKING:
    from keepbest.executors.ray.executor import RayExecutor
    from keepbest.jobs.executor import Executor


class Output:
    """The driver's output, through which Ray forwards the workers'. It notes their ends, and outlives a closed pipe."""

    def __init__(self, stream: TextIO) -> None:
        self._ended: list[str] = []
        self._stream = stream
        self._partial = threading.local()

    def wait_for_workers(self, attempt: str, workers: int) -> None:
        """Ray forwards the workers' output with a delay, and their last lines may matter most."""
        deadline = time.monotonic() + 1.5
        while self._ended.count(attempt) < workers and time.monotonic() < deadline:
            time.sleep(0.02)

    def write(self, text: str) -> int:
        # Whole lines only: `print` writes a line and its end separately, and an event could come between.
        lines, newline, self._partial.text = (getattr(self._partial, "text", "") + text).rpartition("\n")
        if newline:
            if (event := events.decode(lines)) and event["kind"] == "end":
                self._ended.append(event["attempt"])
            # Only this process knows which parameters the recipe calls secret. An event's sender has redacted it.
            shown = (line if events.decode(line) else secrets.redact(line) for line in lines.split("\n"))
            with contextlib.suppress(OSError):
                self._stream.write("\n".join(shown) + newline)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def main() -> NoReturn:
    if sys.platform == "linux" and os.environ.get("RAY_ADDRESS") == "local":
        server.start()
    channel, stops, status = events.Channel(sys.stdout), Stops(), 1
    channel.listen_to("keepbest")
    sys.stdout = output = Output(sys.stdout)
    sys.stderr = Output(sys.stderr)
    _redirect_logs()
    try:
        try:
            stops.listen()
            _serve(channel, stops, output)
            status = 0
        except BaseException as error:
            with stops.ignored():
                channel.send("error", **events.describe_error(_explained(error)))
    finally:
        os._exit(status)  # Not `ray.shutdown`, which takes seconds: Ray ends a job's actors with its driver.


def _redirect_logs() -> None:
    """Libraries that were imported first hold the stream that hides no secret."""
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        for handler in getattr(logger, "handlers", ()):
            if isinstance(handler, logging.StreamHandler) and vars(handler).get("stream") is sys.__stderr__:
                handler.stream = sys.stderr


def _serve(channel: events.Channel, stops: Stops, output: Output) -> None:
    requests = _shipped() if "--shipped" in sys.argv else _from_standard_input()
    # Imported only now, so that a stop during these seconds is already heard.
    from keepbest.executors.ray.executor import RayExecutor
    from keepbest.jobs.dispatch import needs_ray_data, perform

    executor = RayExecutor(stops, output.wait_for_workers)
    for request in requests:
        job = request.job
        secrets.learn(request.secrets)
        executor.expect(job, uses_ray_data=needs_ray_data(job, executor))
        if request.do == "check":
            _check_and_warm_up(job, executor, channel)
            continue
        result = _describe(request, executor) if request.do == "describe" else perform(job, executor)
        if job.ray_address or "--shipped" in sys.argv:  # A cluster gets its room back at once.
            executor.renew()
        channel.send("result", value=result)
        if stops.since is not None:  # It came too late to stop this job.
            return


def _check_and_warm_up(job: Job, executor: "RayExecutor", channel: events.Channel) -> None:
    """The flow starts its servers once it has this answer. Meanwhile an embedded Ray starts its workers."""
    from keepbest.executors import machine
    from keepbest.jobs.dispatch import refuse_bad_input
    from keepbest.jobs.sweep import checked_study, lanes_of

    logs.log.setLevel(logging.ERROR)  # The job itself will say all that there is to say.
    needs_workers = refuse_bad_input(job, executor)
    if needs_workers and job.kind == "sweep" and not job.ray_address:
        machine.side_by_side(job.resources, job.design.parallel)
    channel.send("result", value={})
    if needs_workers and not job.ray_address:
        lanes: list[Executor] = [executor]
        changes: dict[str, Any] = {}
        if job.kind == "sweep":
            with (code := executor.code(job.bundle)).entered():
                study = checked_study(job, code)
            lanes, changes = lanes_of(job, study, executor)
        for lane in lanes:
            cast("RayExecutor", lane).start(job.resources.model_copy(update=changes))
    logs.log.setLevel(logging.INFO)


def _describe(request: DriverOrder, executor: "RayExecutor") -> dict[str, Any]:
    """An autoscaler is asked for the fewest workers, since a node that is not there cannot be examined."""
    from keepbest.executors.ray import capacity, cluster, nodes
    from keepbest.jobs.claim import checked_recipe

    job = request.job
    assert job.kind == "train"
    with (code := executor.code(job.bundle)).entered():
        checked_recipe(job, code)
    if cluster.is_embedded():
        return {"description": capacity.describe(executor.find_room(job.resources))}
    found = executor.find_room(job.resources.sized(job.resources.sizes[0]), even_if_busy=True)
    return {"description": capacity.describe(found), "nodes": nodes.examine(request.marker)}


def _explained(error: BaseException) -> KeepbestError:
    if isinstance(error, KeepbestError | KeyboardInterrupt):
        return error if isinstance(error, KeepbestError) else StoppedError("Stopped.")
    traceback.print_exception(error)
    return KeepbestError(f"The job failed unexpectedly:\n{traceback.format_exception_only(error)[-1].strip()}")


def _shipped() -> Iterator[DriverOrder]:
    request = DriverOrder.model_validate_json((resources.files("keepbest") / SHIPPED_JOB).read_bytes())
    if (job := request.job).lease:
        lease = Lease(job.storage, job.lease, job.grace_seconds)
        lease.check_visible()
        _stop_after(lease.wait_until_lapsed)
    return iter([request])


def _from_standard_input() -> Iterator[DriverOrder]:
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    # Through a copy, so that nothing else in this process, such as a debugger, takes a request for its own input.
    pipe = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _stop_after(lambda: list(map(lines.put, pipe)))
    return map(DriverOrder.model_validate_json, iter(lines.get, None))


def _stop_after(wait: Callable[[], object]) -> None:
    def watch() -> None:
        wait()
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    threading.Thread(target=watch, name="keepbest-parent", daemon=True).start()


if __name__ == "__main__":
    main()
