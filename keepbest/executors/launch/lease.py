"""How a job on a cluster knows that its flow still lives: a small file in the store, which the flow rewrites."""

import contextlib
import time
import uuid

from keepbest.errors import AccessDeniedError, InputError, KeepbestError
from keepbest.store.location import Location
from keepbest.system.heartbeat import Heartbeat


class Lease:
    def __init__(self, storage: Location, name: str, grace_seconds: float) -> None:
        self._storage, self._file = storage, storage / f".jobs/{name}"
        self._grace, self._period = grace_seconds, min(5, grace_seconds / 8)
        self._heartbeat: Heartbeat | None = None

    def hold(self) -> bool:
        """False for someone who may only read the store; their job then runs to its end whatever becomes of them."""
        try:
            self._renew()
        except AccessDeniedError:
            return False
        self._heartbeat = Heartbeat("keepbest-lease", self._period, self._renew)
        return True

    def release(self) -> None:
        if self._heartbeat is not None:
            self._heartbeat.stop()
            self.remove()

    def remove(self) -> None:
        with contextlib.suppress(KeepbestError):
            self._file.delete()
            self._file.parent.remove_if_empty()

    def is_being_renewed(self) -> bool:
        return self._changes_within(2.5 * self._period)

    def check_visible(self) -> None:
        if self._file.read_if_present() is None:
            raise InputError(
                f"The cluster cannot see {self._storage}, which this flow has just written to. "
                "Use a bucket as the storage, or a folder that every node mounts at the same path."
            )

    def wait_until_lapsed(self) -> None:
        """By this machine's clock alone, so that clocks need not agree."""
        while self._changes_within(self._grace):
            pass
        self.remove()

    def _changes_within(self, seconds: float) -> bool:
        deadline, contents = time.monotonic() + seconds, set[bytes]()
        while len(contents) < 2 and time.monotonic() < deadline:
            with contextlib.suppress(KeepbestError):
                contents.add(self._file.read())
            time.sleep(self._period / 2)
        return len(contents) > 1

    def _renew(self) -> None:
        self._file.replace(uuid.uuid4().hex.encode())
