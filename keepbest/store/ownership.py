"""One writer per run: claiming it, showing that its owner lives, and ending it."""

import contextlib
import errno
import logging
import socket
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from keepbest.errors import AccessDeniedError, InputError, KeepbestError, StoreError
from keepbest.store import liveness
from keepbest.store.deletion import erase
from keepbest.store.documents import storable
from keepbest.store.journal import RunJournal
from keepbest.store.location import Location
from keepbest.store.manifest import Manifest
from keepbest.store.pruning import Pruner
from keepbest.store.records import Mode, Outcome, RunState, Start
from keepbest.store.recovery import Sparing, refuse_half_copied
from keepbest.store.runs import StoredRun, read_run, start_file
from keepbest.store.writer import owned
from keepbest.system import secrets
from keepbest.system.heartbeat import Heartbeat

log = logging.getLogger(__name__)

_OUTAGES = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE, errno.ETIMEDOUT)


def check_writable(folder: Location) -> None:
    """Prove that a file can be created here, once only."""
    probe = folder / f".probe-{uuid.uuid4().hex}"
    absent = folder.absent_folders()
    try:
        probe.create(b"first")
        overwritten = probe.create(b"second")
    except StoreError as error:
        bad_path = folder.is_local and getattr(error.__cause__, "errno", None) not in _OUTAGES
        if isinstance(error, InputError) or not (bad_path or isinstance(error, AccessDeniedError)):
            raise
        reason = str(error).rpartition(": ")[2]
        raise InputError(
            f"Cannot write to {folder}: {reason} Check its permissions, or choose another storage."
        ) from error
    with contextlib.suppress(StoreError):
        probe.delete()
    for made in absent:
        made.remove_if_empty()
    if overwritten:
        raise InputError(
            f"The server behind {folder} ignores If-None-Match or its like, so two writers could overwrite each other. "
            "Use AWS S3, a recent MinIO, or a folder."
        )


def check_reachable(folder: Location, token: str, rank: int) -> None:
    """Prove that a worker sees the same store as the process that claimed the run, and may write to it."""
    if not start_file(folder, token).exists():
        raise InputError(
            f"Worker {rank} on {socket.gethostname()} cannot see {folder}, which the driver has just written. "
            "Use a bucket as the storage, or a folder that every node mounts at the same path."
        )
    check_writable(folder)


def wait_until_free(folder: Location) -> StoredRun | None:
    """The run, once nobody writes to it. Refuses if its owner lives; outwaits one that died or is stopping.

    It comes with its strays listed, as a claim will record it.
    """
    began, first_beat = time.monotonic(), None
    while True:
        if (run := read_run(folder)) is None:
            erase(folder)
        if run is None or run.state.status != "running" or not liveness.is_alive(folder, run.state.owner):
            break
        owner, waited = run.state.owner, time.monotonic() - began
        beat = liveness.last_beat(folder, owner)
        if beat == first_beat and waited > beat.lease:  # Whatever the clocks say.
            break
        stopping = liveness.stop_file(folder, owner.token).read_if_present() is not None
        # On another machine, only a heartbeat that moves tells a live owner from one that has just died.
        proven = liveness.is_here(owner) or (first_beat is not None and beat != first_beat)
        if (proven and not stopping) or waited > 2 * liveness.lease_seconds():
            raise _busy(run.state)
        if first_beat is None:
            log.info("Waiting to see whether process %d on %s still writes to %s.", owner.pid, owner.host, run)
            first_beat = beat
        time.sleep(0.25)
    refuse_half_copied(folder, run.state if run else None)
    return run and StoredRun(folder, Sparing(folder).with_strays(run.state))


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
        **more: Any,
    ) -> None:
        """`previous` comes from `wait_until_free`. The claim fails if anyone else has claimed since.

        `more` are further fields of the run's state.
        """
        self.folder = folder
        self._journal = RunJournal(folder)
        self._previous: RunState | None = None
        start, params = _without_secrets(start), secrets.hide(params, "params")
        owner = liveness.this_process()
        self.token = owner.token
        record = f"starts/{self.token}.json"
        facts: dict[str, Any] = {"owner": owner, "start": record, "params": params, "metric": metric, "mode": mode}
        facts |= {"as_of": start.as_of, **more}

        def claim(state: RunState | None) -> RunState:
            self._previous = state
            if (previous and state is None) or (state and state.status == "removed"):
                raise InputError(f"The run at {folder} has just been removed. Start again to make a new one.")
            if state is None:
                names: dict[str, Any] = {"experiment": folder.parent.parent.name, "run": folder.name}
                return RunState(id=uuid.uuid4().hex, created=time.time(), status="running", **names, **facts)
            if previous is None or state.owner != previous.state.owner:
                raise _busy(state)
            if state.kept != previous.state.kept:
                self._previous = state = Sparing(folder).with_strays(state)
            return state.but(status="running", message="", ended=None, **facts)

        # Every manifest holds the parameters too, and has the lowest limit.
        Manifest(step=0, attempt=0, time=0, items={}, params=params).readable_bytes("the run's params")
        contents = {
            **(files or {}),
            record: start.but(metric=metric, mode=mode).readable_bytes("the run's config and snapshot"),
        }
        homes = {(folder / path).parent for path in (*contents, "journal/", "heartbeats/")}
        self._new_folders = {absent for home in homes for absent in home.absent_folders()}
        missing = [path for path in contents if not (folder / path).exists()]
        self._new_files = [path for path in missing if (folder / path).create(contents[path])]
        liveness.beat(folder, self.token)
        liveness.held_here.add(self.token)
        try:
            self.state = self._journal.append("claim", claim)
        except BaseException as error:
            liveness.held_here.discard(self.token)
            if isinstance(error, InputError):  # The code stays: the winner may have found its own copy already there.
                (folder / record).delete()
                liveness.heartbeat_file(folder, self.token).delete()
            raise
        self._heartbeat = Heartbeat("keepbest-heartbeat", liveness.lease_seconds() / 12, self._beat)

    def request_stop(self) -> None:
        liveness.stop_file(self.folder, self.token).replace(b"stop")

    def finish(
        self,
        outcome: Outcome,
        message: str = "",
        seconds: Mapping[str, float] | None = None,
        advice: Sequence[str] = (),
    ) -> StoredRun:
        changes = {
            "status": outcome,
            "message": storable(secrets.redact(message)[-4000:]),
            "seconds": dict(seconds or {}),
            "advice": tuple(advice),
        }
        try:
            self.state = self._journal.append(
                "finish", lambda state: owned(state, self.folder, self.token).but(ended=time.time(), **changes)
            )
        finally:
            self._release()
        pruner = Pruner(self.folder, is_owner=True)
        pruner.sweep(self.state, through_attempt=self.state.attempt)
        pruner.give_back(self.state)
        return StoredRun(self.folder, self.state)

    def give_up(self, outcome: Outcome, message: str, *, extending: bool = True, is_news: bool = False) -> None:
        """End a claim whose work did not complete.

        If no attempt began, the run is left as it was found. So is a finished one to which `extending` added nothing.
        A failure that `is_news` is recorded even before an attempt, in a run that has nothing else to show.
        """
        try:
            run = read_run(self.folder)
            state, previous = owned(run.state if run else None, self.folder, self.token), self._previous
            began = state.attempt != self.state.attempt or (is_news and not state.kept)
            if previous and (not began or (extending and previous.status == "finished")) and self._withdraw(previous):
                return
            if began:
                self.finish(outcome, message)
                return
        finally:
            self._release()
        for path in self._new_files:
            (self.folder / path).delete()
        self._journal.take_back_first()
        for made in sorted(self._new_folders, key=lambda made: made.uri, reverse=True):
            made.remove_if_empty()

    def _withdraw(self, previous: RunState) -> bool:
        """Put the earlier state back, unless something was committed since."""

        def change(found: RunState | None) -> RunState:
            state = owned(found, self.folder, self.token)
            if not {saved.id for saved in state.kept} <= {saved.id for saved in previous.kept}:
                raise _CommittedError
            failed = (new.but(from_step=None, withdrawn=True) for new in state.attempts[len(previous.attempts) :])
            still = {saved.id: saved for saved in state.kept}  # As they are now, since scores may have arrived.
            return previous.but(
                attempts=(*previous.attempts, *failed),
                checkpoints=tuple(still[saved.id] for saved in previous.checkpoints if saved.id in still),
                damaged=tuple(mark for mark in previous.damaged if mark.checkpoint.id in still),
                **{
                    field: getattr(state, field)
                    for field in ("pins", "pruned", "borrowed", "tags", "note", "trial", "removed_step", "removed")
                },
            )

        try:
            state = self._journal.append("withdraw", change)
        except _CommittedError:
            return False
        if state.attempt != previous.attempt:
            Pruner(self.folder, is_owner=True).sweep(state, through_attempt=state.attempt)
        return True

    def _beat(self) -> None:
        if start_file(self.folder, self.token).exists():  # A beat would bring a deleted run's folder back.
            liveness.beat(self.folder, self.token)

    def _release(self) -> None:
        liveness.held_here.discard(self.token)
        self._heartbeat.stop()
        with contextlib.suppress(KeepbestError):
            liveness.heartbeat_file(self.folder, self.token).delete()
            liveness.stop_file(self.folder, self.token).delete()


def _without_secrets(start: Start) -> Start:
    """The diff loses only known values, since code has many assignments that merely look like a secret's."""
    git = start.git
    if git and "diff" in git:
        git = git | {"diff": secrets.without(secrets.known(), git["diff"])}
    return start.but(
        config=secrets.hide(start.config), snapshot=secrets.hide(start.snapshot, "snapshot", by_name=False), git=git
    )


class _CommittedError(Exception):
    """The run holds a checkpoint that it did not when it was claimed."""


def _busy(state: RunState) -> InputError:
    return InputError(
        f"{state.experiment}/{state.run} is being trained by process {state.owner.pid} on {state.owner.host}. "
        "Wait for it, stop it, or choose another run name (run=NAME)."
    )
