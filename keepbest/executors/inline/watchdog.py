"""The process that times an inline job's stop. Nothing inside the job could, as a hung step may hold Python's lock.

`python -m keepbest.executors.inline.watchdog ORDERS` reads the number of each signal that the job's process gets, one
byte each, and writes it back. It adds `OVERDUE` at the deadline, and `EXIT` if the job does not answer that.
"""

import contextlib
import json
import math
import os
import select
import signal
import sys
import time
from collections.abc import Collection

OVERDUE, EXIT = 0, 255  # No signal has these numbers.
STOPS = (signal.SIGINT, signal.SIGTERM)

_UNWINDING_SECONDS, _EXITING_SECONDS = 3, 1


def lateness(seconds: float) -> str:
    return f"Stopped without a last save, which did not finish within {seconds:g} seconds."


def main(job: int, seconds: float, fatal: list[int], scratch: str, claim: tuple[str, str] | None) -> None:
    """Only the `fatal` signals allow it to end the process `job`. `claim` is the URI of a run, and its token."""
    for number in STOPS:  # A scheduler may send its signal to every process.
        signal.signal(number, signal.SIG_IGN)
    heard: set[int] = set()
    _listen(heard, until=STOPS)
    _listen(heard, seconds)
    os.write(1, bytes([OVERDUE]))
    _listen(heard, _UNWINDING_SECONDS)
    if claim:
        _record_stop(*claim, lateness(seconds))
    if not heard & set(fatal):
        _say("warning: The job is in code that cannot be interrupted. It stops as soon as that returns.")
        _listen(heard, until=fatal)
    _say(f"error: {lateness(seconds)} It was in code that cannot be interrupted, so its process is ended.")
    _clear_up(job, scratch)
    os.write(1, bytes([EXIT]))
    _listen(heard, _EXITING_SECONDS)
    if os.getppid() == job:
        os.kill(job, signal.SIGKILL)


def _listen(heard: set[int], seconds: float = math.inf, until: Collection[int] = ()) -> None:
    """This process ends as soon as the job does."""
    deadline = time.monotonic() + seconds
    while not heard & set(until) and (left := deadline - time.monotonic()) > 0:
        if select.select([0], [], [], min(left, 3600))[0]:
            if not (numbers := os.read(0, 256)):
                sys.exit()
            heard.update(numbers)
            os.write(1, numbers)


def _record_stop(uri: str, token: str, message: str) -> None:
    """The journal then shuts the job out, should it wake up."""
    from keepbest.errors import KeepbestError, SupersededError
    from keepbest.store import liveness
    from keepbest.store.journal import RunJournal
    from keepbest.store.location import Location
    from keepbest.store.writer import owned

    try:
        folder = Location(uri)
        RunJournal(folder).append(
            "finish",
            lambda state: owned(state, folder, token).but(status="stopped", message=message, ended=time.time()),
        )
        liveness.heartbeat_file(folder, token).delete()
        liveness.stop_file(folder, token).delete()
    except SupersededError:
        pass  # It is no longer this job's to record.
    except KeepbestError as error:
        _say(f"warning: The stop could not be recorded in the store. {error}")


def _clear_up(job: int, scratch: str) -> None:
    """Processes from before this one are the caller's own."""
    import shutil

    import psutil

    this = psutil.Process()
    for process in psutil.Process(job).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process != this and process.create_time() >= this.create_time():
                process.kill()
    shutil.rmtree(scratch, ignore_errors=True)


def _say(line: str) -> None:
    with contextlib.suppress(OSError):
        print(line, file=sys.stderr, flush=True)


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError):
        main(**json.loads(sys.argv[1]))
