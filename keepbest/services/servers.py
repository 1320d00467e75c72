"""Starting Prefect and MLflow servers on 127.0.0.1, over the embedded databases."""

import http.client
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import FileLock

from keepbest.errors import KeepbestError
from keepbest.services import addresses
from keepbest.system.home import folder_with_room, home_folder
from keepbest.system.logs import log_file, log_stream
from keepbest.system.processes import Child, reserved_port

_STARTUP_SECONDS = 300


class Server:
    def __init__(
        self, name: str, port: int, health: str, arguments: Sequence[str], environment: Mapping[str, str], folder: Path
    ) -> None:
        self.name, self.url = name, f"http://127.0.0.1:{port}"
        self._port, self._health = port, health
        self.child = start_module(arguments, environment, cwd=folder)

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _STARTUP_SECONDS
        while not self.answers(self._health):
            if self.child.process.poll() is not None or time.monotonic() > deadline:
                self.child.kill()
                raise KeepbestError(f"The embedded {self.name} server did not start. Its output is in {log_file()}.")
            time.sleep(0.05)

    def answers(self, path: str) -> bool:
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=5)
        try:
            connection.request("GET", quote(path))
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()


def start_module(arguments: Sequence[str], environment: Mapping[str, str], grace: float = 8, **options: Any) -> Child:
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log_stream(), "stderr": log_stream()}
    return Child(
        [sys.executable, "-P", "-m", "keepbest.system.startup", *arguments],
        grace=grace,
        env=environment,
        **(streams | options),
    )


def start_prefect(port: int | None = None) -> Server:
    """With a port, a full server with its UI and scheduler. Without, a lean one for a single command."""
    folder = home_folder("prefect") if port else folder_with_room("prefect")
    environment = addresses.prefect_server_environment(folder)
    if port is None:
        port = reserved_port()
        environment |= {"PREFECT__SERVER_EPHEMERAL": "1", "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false"}
    else:
        environment |= {"PREFECT_SERVER_UI_API_URL": "/api", "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "10"}
    arguments = [
        "uvicorn",
        "--factory",
        "prefect.server.api.server:create_app",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    arguments += ["--log-level", "warning", "--lifespan", "on", "--timeout-graceful-shutdown", "2"]
    with FileLock(folder / "start.lock"):  # Two first starts would both create the tables.
        server = Server("Prefect", port, "/api/health", arguments, environment, folder)
        server.wait_until_ready()
    return server


def start_mlflow(port: int) -> Server:
    """Returns at once. Its artifacts are in the same folder that clients use without it."""
    environment = {name: value for name, value in os.environ.items() if name != "MLFLOW_TRACKING_URI"}
    arguments = [
        "mlflow",
        "server",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--workers",
        "1",
        "--no-serve-artifacts",
    ]
    arguments += ["--backend-store-uri", addresses.embedded_mlflow_uri()]
    arguments += ["--default-artifact-root", str(home_folder("mlflow/artifacts"))]
    return Server(
        "MLflow",
        port,
        "/health",
        arguments,
        environment | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
        home_folder("mlflow"),
    )
