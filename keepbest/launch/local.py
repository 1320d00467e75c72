"""A driver as a child process of the flow."""

import contextlib
import os
import queue
import subprocess
import sys
import tempfile
import threading

from keepbest.jobs.spec import Request
from keepbest.system.processes import Child
from keepbest.system.secrets import learnt
from keepbest.system.startup import SAME_HASHES

# Read when Ray is imported, so they are set before the driver starts.
DRIVER_ENVIRONMENT = {
    "PYTHONUNBUFFERED": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would build an environment per worker.
    "RAY_TRAIN_V2_ENABLED": "1",
}


class LocalDriver:
    def __init__(self, ray_address: str | None, stop_seconds: float) -> None:
        # Ray keeps sockets in here, and a socket's path may have only about 100 bytes.
        scratch = tempfile.mkdtemp(prefix="kb-", dir=None if len(tempfile.gettempdir()) < 24 else "/tmp")
        environment = SAME_HASHES | dict(os.environ) | DRIVER_ENVIRONMENT | {"RAY_ADDRESS": ray_address or "local"}
        if not ray_address:
            environment |= {"KEEPBEST_SCRATCH": scratch, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # Loopback only.
        self._child = Child(
            [sys.executable, "-P", "-m", "keepbest.system.startup", "keepbest.launch.driver"],
            grace=stop_seconds + 4,
            scratch=scratch,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self.lines: queue.Queue[str | None] = queue.Queue()
        threading.Thread(target=self._read, name="keepbest-driver-output", daemon=True).start()

    def give(self, request: Request) -> None:
        pipe = self._child.process.stdin
        assert pipe is not None
        with contextlib.suppress(OSError, ValueError):  # A driver that has died already says why in its output.
            pipe.write(request.but(secrets=learnt()).to_bytes() + b"\n")
            pipe.flush()

    def ask_to_stop(self) -> None:
        self._child.ask_to_stop()

    def close(self) -> str:
        self._child.kill()
        code = self._child.process.returncode
        return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"

    def _read(self) -> None:
        # The output ends when the driver and all that it started have ended, which the guard sees to.
        process = self._child.process
        assert process.stdout is not None and process.stdin is not None
        with contextlib.suppress(OSError), process.stdout, process.stdin:
            for line in process.stdout:
                self.lines.put(line.decode(errors="replace"))
        self.lines.put(None)
