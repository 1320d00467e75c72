"""A driver as a Ray Job on the user's cluster: submitting or finding the Ray Job, and following its log."""

import asyncio
import contextlib
import logging
import os
import queue
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ray.job_submission import JobSubmissionClient

from keepbest.config.schema import Config
from keepbest.errors import InputError
from keepbest.executors.launch.lease import Lease
from keepbest.executors.launch.running import DRIVER_ENVIRONMENT
from keepbest.planning.spec import SHIPPED_JOB, DriverOrder, Job
from keepbest.recipe.source import Bundle
from keepbest.store.documents import Record, checksum
from keepbest.system.logs import chatter
from keepbest.system.secrets import hide
from keepbest.system.startup import SAME_HASHES

log = logging.getLogger(__name__)

OUTAGE_SECONDS = 120
_QUIET_SECONDS = 60  # Ray's log stream has no pings, so after this long a silence it is opened anew.
_POLL_SECONDS = 1.0


class RemoteDriver:
    def __init__(self, request: DriverOrder) -> None:
        request = request.but(job=(job := _to_share(request.job)))
        address = str(job.ray_address)
        try:
            self._client = _connect(address)
            live = [found for found in self._client.list_jobs() if not found.status.is_terminal()]
        except Exception as error:  # Ray raises plain and unrelated types here.
            raise InputError(
                f"Cannot use the Ray cluster at {address}: {str(error).splitlines()[0][:200]} Give the address of "
                "its dashboard, such as http://head:8265, and RAY_AUTH_TOKEN if it has one."
            ) from None
        key, flow_run = _identity(job), job.flow_run.id if job.flow_run else ""
        earlier = next((found for found in live if (found.metadata or {}).get("keepbest.job") == key), None)
        self._id = str(earlier.submission_id) if earlier else f"keepbest-{job.kind}-{uuid.uuid4().hex[:12]}"
        self._lease = Lease(job.storage, self._id, job.grace_seconds)
        if earlier and (earlier.metadata or {}).get("keepbest.flow_run") != flow_run and self._lease.is_being_renewed():
            raise InputError(f"Another flow is running this very job, as {self._id}. Wait, or choose another run name.")
        leased = request.do == "run" and self._lease.hold()
        if earlier:
            log.info("Reattached to the Ray job %s, which has gone on meanwhile.", self._id)
        else:
            self._submit(
                request.but(job=job.but(lease=self._id if leased else None)),
                {"keepbest.job": key, "keepbest.flow_run": flow_run},
            )
            log.info("Submitted the Ray job %s to %s", self._id, address)
        self.lines: queue.Queue[str | None] = queue.Queue()
        self._ending = "was still running"
        threading.Thread(target=self._follow, name="keepbest-job-output", daemon=True).start()

    def ask_to_stop(self) -> None:
        """Ray sends SIGTERM, and waits for as long as the job's environment tells it to."""
        with contextlib.suppress(OSError, RuntimeError):  # Unheard, the job stops when its lease runs out.
            self._client.stop_job(self._id)

    def close(self) -> str:
        self._lease.release()
        return f"({self._id}) {self._ending}"

    def _submit(self, request: DriverOrder, metadata: dict[str, str]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            # This very keepbest goes along, with the job in it, so the cluster's own version does not matter.
            package = Path(folder, "keepbest")
            shutil.copytree(Path(__file__).parents[2], package, ignore=shutil.ignore_patterns("__pycache__"))
            (package / SHIPPED_JOB).write_bytes(request.to_bytes())
            try:
                self._client.submit_job(
                    entrypoint="exec python -P -m keepbest.system.startup keepbest.executors.driver --shipped",
                    submission_id=self._id,
                    runtime_env=_runtime_env(request.job, package),
                    metadata=metadata,
                )
            except (OSError, RuntimeError, ValueError, TypeError) as error:
                self._lease.release()
                reason = str(error).strip().splitlines()[-1][:300]
                raise InputError(f"The cluster did not take the job: {reason} Check cluster.runtime_env.") from None

    def _follow(self) -> None:
        self._ending = Follower(self._client, self._id, self.lines.put).follow()
        self.lines.put(None)


class Follower:
    """Reads a Ray Job's log. Ray streams the log from its start, so a new connection skips what was seen."""

    def __init__(self, client: Any, job: str, give_line: Callable[[str], None]) -> None:
        self._client, self._job, self._give_line = client, job, give_line
        self._seen, self._partial = 0, ""
        self._failing_since: float | None = None

    def follow(self) -> str:
        """Returns how the job ended, in words."""
        while True:
            try:
                try:
                    asyncio.run(self._tail())
                except Exception as error:  # Its status alone says whether the cluster is there.
                    chatter(f"The job's log was cut: {error!r}\n")
                info, self._failing_since = self._client.get_job_info(self._job), None
                if info.status.is_terminal():
                    self._take(self._client.get_job_logs(self._job), 0)
                    return f"ended as {info.status}: {(info.message or '').partition(chr(10))[0][:300]}"
            except Exception as error:  # Ray raises plain and unrelated types.
                chatter(f"No answer from the cluster: {error!r}\n")
                self._failing_since = self._failing_since or time.monotonic()
                if time.monotonic() - self._failing_since > OUTAGE_SECONDS:
                    return f"could not be reached for {OUTAGE_SECONDS} seconds"
            time.sleep(_POLL_SECONDS)

    async def _tail(self) -> None:
        position = 0
        async with asyncio.timeout(_QUIET_SECONDS) as patience:
            async for text in self._client.tail_job_logs(self._job):
                patience.reschedule(asyncio.get_running_loop().time() + _QUIET_SECONDS)
                self._take(text, position)
                position += len(text)

    def _take(self, text: str, position: int) -> None:
        *lines, self._partial = (self._partial + text[max(self._seen - position, 0) :]).split("\n")
        self._seen = max(self._seen, position + len(text))
        for line in lines:
            self._give_line(line + "\n")


def _to_share(part: Any) -> Any:
    """Anyone who can reach a cluster can read its jobs. Its nodes have their own secrets and private files."""
    if isinstance(part, Bundle):
        return part.to_share()
    if isinstance(part, list):
        return [_to_share(one) for one in part]
    if not isinstance(part, Record | Config):
        return part
    changes = {"params": hide(part.params, "params")} if hasattr(part, "params") else {}
    return part.model_copy(update={name: _to_share(value) for name, value in part if name not in changes} | changes)


def _connect(address: str) -> JobSubmissionClient:
    """Ray's client would prefer an address in the environment to the one that it is given."""
    hidden = {name: os.environ.pop(name) for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS") if name in os.environ}
    try:
        return JobSubmissionClient(address)
    finally:
        os.environ.update(hidden)


def _identity(job: Job) -> str:
    """Equal for a job and its retry. Training is known by its run, so any later flow can pick it up."""
    about_the_caller = {"origins", "config_file", "user", "git"} | (
        {"flow_run"} if job.kind in ("train", "sweep") else set()
    )
    return checksum([job.model_dump_json(exclude=about_the_caller).encode()])


def _runtime_env(job: Job, package: Path) -> dict[str, Any]:
    own = job.runtime_env
    stop_wait = {"RAY_JOB_STOP_WAIT_TIME_S": str(int(job.resources.timeouts.stop_seconds) + 4)}
    return own | {
        "env_vars": SAME_HASHES | DRIVER_ENVIRONMENT | stop_wait | own["env_vars"],
        "py_modules": [str(package), *own.get("py_modules", [])],
    }
