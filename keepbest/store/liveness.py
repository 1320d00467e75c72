"""Whether a run's owner still lives. A wrong answer costs time, never data: the journal fences writers."""

import contextlib
import os
import socket
import time
import uuid
from pathlib import Path

import psutil

from keepbest.store.documents import Document
from keepbest.store.location import Location
from keepbest.store.records import Owner
from keepbest.system.home import seconds_setting


class Heartbeat(Document):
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
    heartbeat_file(run, token).replace(Heartbeat(time=time.time(), lease=lease_seconds()).to_bytes())


def last_beat(run: Location, owner: Owner) -> Heartbeat:
    file = heartbeat_file(run, owner.token)
    data = file.read_if_present()  # Empty after a power cut, since heartbeats are not synced.
    return Heartbeat.parse(data, file) if data else Heartbeat(time=owner.since, lease=lease_seconds())


def is_here(owner: Owner) -> bool:
    return owner.machine == _machine()


def is_alive(run: Location, owner: Owner) -> bool:
    if is_here(owner) and not process_exists(owner):
        return False
    heartbeat = last_beat(run, owner)
    return time.time() < heartbeat.time + heartbeat.lease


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
