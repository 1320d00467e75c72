"""Whether a run's owner still lives. A wrong answer costs time, never data: the journal fences writers."""

import contextlib
import os
import socket
import time
import uuid
from pathlib import Path

import psutil

from keepbest.errors import InvalidFileError, MissingFileError
from keepbest.store.documents import Document
from keepbest.store.location import Location
from keepbest.store.records import Owner
from keepbest.system.home import seconds_setting

#: The tokens of this process's claims. One that is not here has ended, even if the store could not be told.
held_here: set[str] = set()


class Beat(Document):
    time: float
    lease: float  # How long the owner is to be believed alive after `time`.


def lease_seconds() -> float:
    return seconds_setting("KEEPBEST_LEASE_SECONDS", 60)


def this_process() -> Owner:
    return Owner(
        token=uuid.uuid4().hex[:16],
        since=time.time(),
        host=socket.gethostname(),
        machine=_machine(),
        pid=os.getpid(),
        process_start=psutil.Process().create_time(),
    )


def heartbeat_file(run: Location, token: str) -> Location:
    return run / f"heartbeats/{token}.json"


def stop_file(run: Location, token: str) -> Location:
    """Asks one owner to save and stop. Naming the owner keeps it from stopping a later one."""
    return run / f"heartbeats/{token}.stop"


def beat(run: Location, token: str) -> None:
    heartbeat_file(run, token).replace(Beat(time=time.time(), lease=lease_seconds()).to_bytes())


def last_beat(run: Location, owner: Owner) -> Beat:
    file = heartbeat_file(run, owner.token)
    with contextlib.suppress(MissingFileError, InvalidFileError):  # After a power cut, since heartbeats are not synced.
        return Beat.parse(file.read(), file)
    return Beat(time=owner.since, lease=lease_seconds())


def is_here(owner: Owner) -> bool:
    return owner.machine == _machine()


def is_alive(run: Location, owner: Owner) -> bool:
    if has_ended_here(owner):
        return False
    heartbeat, now = last_beat(run, owner), time.time()
    written = heartbeat.time if heartbeat.time <= now else min(heartbeat.time, last_written(run))  # A fast clock.
    return now < written + heartbeat.lease


def has_ended_here(owner: Owner) -> bool:
    given_up = owner.pid == os.getpid() and owner.token not in held_here
    return is_here(owner) and (given_up or not process_exists(owner))


def last_written(run: Location) -> float:
    """When its owner last wrote a heartbeat, or else anyone an entry, by the store's own clock."""
    files = (run / "heartbeats").files() or (run / "journal").files()
    return max((file.modified for file in files), default=0)


def process_exists(owner: Owner) -> bool:
    try:
        process = psutil.Process(owner.pid)
        same = abs(process.create_time() - owner.process_start) < 2  # Ids are reused.
        return same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True


def _machine() -> str:
    """Containers can share a host name and a kernel and still not see each other's processes."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.readlink("/proc/self/ns/pid")]
    return uuid.uuid5(uuid.NAMESPACE_OID, " ".join(parts)).hex[:16]
