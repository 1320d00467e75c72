"""Starting Prefect and MLflow servers on 127.0.0.1, over the embedded databases and behind a password."""

import base64
import http.client
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import FileLock

from keepbest.errors import InputError, KeepbestError
from keepbest.system.home import folder_with_room, home_folder
from keepbest.system.logs import log_file, log_stream
from keepbest.system.processes import Child
from keepbest.tracking.servers import addresses, passwords

_STARTUP_SECONDS = 300


class Server:
    def __init__(
        self, arguments: Sequence[str], port: int, environment: Mapping[str, str], folder: Path, **guard: str | None
    ) -> None:
        """`arguments` begin with its name. `guard` has the fields of its `Guard`. Port 0 is any that is free."""
        self.name, self.credentials, self._health = arguments[0], str(guard["credentials"]), str(guard["health"])
        # The port is bound here. While the server starts, another could take it and be trusted in its place.
        with listen(port) as listener:
            self._port = listener.getsockname()[1]
            self.child = start_module(
                ["keepbest.tracking.servers.process", str(listener.fileno()), *arguments],
                {**environment, "KEEPBEST_GUARD": json.dumps(guard)},
                cwd=folder,
                pass_fds=[listener.fileno()],
            )
        self.url = f"http://127.0.0.1:{self._port}"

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
            password = base64.b64encode(self.credentials.encode()).decode()
            connection.request("GET", quote(path), headers={"Authorization": f"Basic {password}"})
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()


def listen(port: int, advice: str = "Stop what uses it.") -> socket.socket:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise InputError(f"Port {port} is not free ({os.strerror(error.errno or 0).lower()}). {advice}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def start_module(arguments: Sequence[str], environment: Mapping[str, str], grace: float = 8, **options: Any) -> Child:
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log_stream(), "stderr": log_stream()}
    return Child(
        [sys.executable, "-P", "-m", "keepbest.system.startup", *arguments],
        grace=grace,
        env=environment,
        **(streams | options),
    )


def start_prefect(port: int = 0, credentials: str | None = None, mlflow: str | None = None) -> Server:
    """With a port, a full server with its UI and scheduler. Without, a lean one for a single command.

    It gets a password of its own unless it is given one. A browser that signs in to it signs in to `mlflow` too.
    """
    folder = home_folder("prefect") if port else folder_with_room("prefect")
    environment = addresses.prefect_server_environment(folder)
    credentials = credentials or passwords.new_credentials()
    guard = {"credentials": credentials, "health": "/api/health"}
    if port:
        environment |= {"PREFECT_SERVER_UI_API_URL": "/api", "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "10"}
        passwords.renew(ticket := passwords.ticket_file())
        guard |= {"ticket": str(ticket)} | ({"onward": passwords.signing_in(mlflow, credentials)} if mlflow else {})
    else:
        environment |= {"PREFECT__SERVER_EPHEMERAL": "1", "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false"}
    with FileLock(folder / "start.lock"):  # Two first starts would both create the tables.
        server = Server(["Prefect"], port, environment, folder, **guard)
        server.wait_until_ready()
    return server


def start_mlflow(port: int, credentials: str, onward: str | None = None) -> Server:
    """Returns at once. Its artifacts are in the same folder that clients use without it."""
    environment = {name: value for name, value in os.environ.items() if name != "MLFLOW_TRACKING_URI"}
    return Server(
        ["MLflow", addresses.embedded_mlflow_uri(), str(home_folder("mlflow/artifacts"))],
        port,
        environment | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
        home_folder("mlflow"),
        credentials=credentials,
        health="/health",
        onward=onward,
    )
