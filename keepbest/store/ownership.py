"""One writer per run: claiming it, showing that its owner lives, and ending it."""

import contextlib
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keepbest.errors import InputError, KeepbestError, StoreError
from keepbest.store import liveness
from keepbest.store.location import Location
from keepbest.store.pruning import Pruner
from keepbest.store.records import Mode, Outcome, RunState, Start
from keepbest.store.runs import StoredRun, read_run, run_journal
from keepbest.store.writer import owned

log = logging.getLogger(__name__)


def check_writable(folder: Location) -> None:
    """Prove that a file can be created here, once only."""
    probe = folder / f".probe-{uuid.uuid4().hex}"
    places = (folder.uri, *map(str, Path(folder.uri).parents)) if folder.is_local else ()
    absent = [Location(place) for place in reversed(places) if not os.path.exists(place)]
    try:
        probe.create(b"first")
        overwritten = probe.create(b"second")
    except StoreError as error:
        reason = str(error).rpartition(": ")[2]
        raise InputError(
            f"Cannot write to {folder}: {reason} Check its permissions, or choose another storage."
        ) from error
    with contextlib.suppress(StoreError):
        probe.delete()
    for made in reversed(absent):
        made.remove_if_empty()
    if overwritten:
        raise InputError(
            f"The server behind {folder} ignores If-None-Match, so two writers could overwrite each other. "
            "Use AWS S3, a recent MinIO, or a folder."
        )


def check_reachable(folder: Location, token: str, rank: int) -> None:
    """Prove that a worker sees the same store as the process that claimed the run, and may write to it."""
    if (folder / f"starts/{token}.json").read_if_present() is None:
        raise InputError(
            f"Worker {rank} on {socket.gethostname()} cannot see {folder}, which the driver has just written. "
            "Use S3 as the storage, or a folder that every node mounts at the same path."
        )
    check_writable(folder)


def wait_until_free(folder: Location) -> StoredRun | None:
    """The run, once nobody writes to it. Refuses if its owner lives; outwaits one that died or is stopping."""
    deadline = time.monotonic() + 2 * liveness.lease_seconds()
    first_beat = None
    while True:
        run = read_run(folder)
        if run is None or run.state.status != "running" or not liveness.is_alive(folder, run.state.owner):
            return run
        owner = run.state.owner
        beat = liveness.last_beat(folder, owner)
        stopping = liveness.stop_file(folder, owner.token).read_if_present() is not None
        # On another machine, only a heartbeat that moves tells a live owner from one that has just died.
        proven = liveness.is_here(owner) or (first_beat is not None and beat != first_beat)
        if (proven and not stopping) or time.monotonic() > deadline:
            raise _busy(run.state)
        if first_beat is None:
            log.info("Waiting to see whether process %d on %s still writes to %s.", owner.pid, owner.host, run)
            first_beat = beat
        time.sleep(0.25)


class Claim:
    """The right to write a run, kept alive by a heartbeat until `finish` or `give_up`."""

    def __init__(
        self,
        folder: Location,
        previous: StoredRun | None,
        start: Start,
        *,
        files: Mapping[str, bytes] | None = None,
        params: dict[str, Any] | None = None,
        metric: str | None = None,
        mode: Mode | None = None,
    ) -> None:
        """`previous` comes from `wait_until_free`. The claim fails if anyone else has claimed since."""
        self.folder = folder
        self._journal = run_journal(folder)
        self._previous: RunState | None = None
        owner = liveness.this_process()
        self.token = owner.token
        record = f"starts/{self.token}.json"
        facts: dict[str, Any] = {"owner": owner, "start": record, "params": params, "metric": metric, "mode": mode}

        def claim(state: RunState | None) -> RunState:
            self._previous = state
            if state is None:
                names: dict[str, Any] = {"experiment": folder.parent.parent.name, "run": folder.name}
                return RunState(id=uuid.uuid4().hex, created=time.time(), status="running", **names, **facts)
            if previous is None or state.owner != previous.state.owner:
                (folder / record).delete()
                raise _busy(state)
            return state.but(status="running", message="", ended=None, **facts)

        for path, data in {**(files or {}), record: start.to_bytes()}.items():
            (folder / path).create(data)
        liveness.beat(folder, self.token)
        self.state = self._journal.append("claim", claim)
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._keep_beating, name="keepbest-heartbeat", daemon=True)
        self._heart.start()

    def request_stop(self) -> None:
        liveness.stop_file(self.folder, self.token).replace(b"stop")

    def finish(self, outcome: Outcome, message: str = "", seconds: Mapping[str, float] | None = None) -> StoredRun:
        changes = {"status": outcome, "message": message[-4000:], "seconds": dict(seconds or {})}
        try:
            self.state = self._journal.append(
                "finish", lambda state: owned(state, self.folder, self.token).but(ended=time.time(), **changes)
            )
        finally:
            self._release()
        Pruner(self.folder).sweep(self.state, through_attempt=self.state.attempt)
        return StoredRun(self.folder, self.state)

    def give_up(self, outcome: Outcome, message: str) -> None:
        """End a claim whose work did not complete. If no attempt began, the store is left as it was found."""
        paths = self.folder.walk() if self._previous is None else []  # A successor's files come too late for this list.
        run = read_run(self.folder)
        state = owned(run.state if run else None, self.folder, self.token)
        if state.attempt != self.state.attempt:
            self.finish(outcome, message)
            return
        self._release()
        if (previous := self._previous) is not None:
            self._journal.append("withdraw", lambda now: previous.but(pins=owned(now, self.folder, self.token).pins))
            return
        for path in sorted(paths, key=lambda path: path.startswith("journal/")):
            (self.folder / path).delete()
        inner = {"/".join(path.split("/")[:depth]) for path in paths for depth in range(1, path.count("/") + 1)}
        outer = [self.folder, self.folder.parent, self.folder.parent.parent]
        for folder in [*(self.folder / name for name in sorted(inner, reverse=True)), *outer]:
            folder.remove_if_empty()

    def _keep_beating(self) -> None:
        while not self._released.wait(liveness.lease_seconds() / 12):
            try:
                liveness.beat(self.folder, self.token)
            except KeepbestError as error:
                log.debug("Missed a heartbeat: %s", error)

    def _release(self) -> None:
        self._released.set()
        self._heart.join()
        with contextlib.suppress(KeepbestError):
            liveness.heartbeat_file(self.folder, self.token).delete()
            liveness.stop_file(self.folder, self.token).delete()


def _busy(state: RunState) -> InputError:
    return InputError(
        f"{state.experiment}/{state.run} is being trained by process {state.owner.pid} on {state.owner.host}. "
        "Wait for it, stop it, or choose another run name (run=NAME)."
    )
