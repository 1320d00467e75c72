"""Which Prefect and MLflow to use: the user's own, those of a running `keepbest up`, or embedded ones."""

import json
import os
import re
import shlex
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from keepbest.system.home import home, home_folder
from keepbest.tracking.servers import passwords

PREFECT_PORT = 4200
MLFLOW_PORT = 5000
_MLFLOW_VARIABLES = "MLFLOW_TRACKING_URI", "MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD"

# Each of these libraries reports home by default. A user's own setting wins.
_QUIET = {
    "DO_NOT_TRACK": "true",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "ORT_DISABLE_TELEMETRY": "1",
}


def keep_libraries_quiet() -> None:
    """Call before importing Prefect, MLflow or onnxruntime."""
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    for name in ("NO_PROXY", "no_proxy"):  # Embedded servers must not be reached through a proxy.
        hosts = os.environ.get(name) or os.environ.get(name.swapcase()) or ""
        if any(key.lower() in ("http_proxy", "all_proxy") for key in os.environ) and "127.0.0.1" not in hosts:
            os.environ[name] = f"{hosts},127.0.0.1".lstrip(",")


def up_lock() -> FileLock:
    """Held by `keepbest up` for as long as it runs, which makes its note of addresses trustworthy."""
    return FileLock(home_folder("up") / "lock")


def note_addresses(addresses: dict[str, str]) -> None:
    ever = sorted({*_note().get("ever", ()), *addresses.values()})  # A shell may still name any of them.
    (home_folder("up") / "addresses.new").write_text(json.dumps(addresses | {"ever": ever}))
    (home_folder("up") / "addresses.new").replace(home_folder("up") / "addresses.json")


def running_service(name: str) -> str | None:
    """The address of "prefect" or "mlflow", if `keepbest up` runs it now."""
    address = last_address(name)
    try:
        if address:
            with up_lock().acquire(blocking=False):
                return None
    except Timeout:
        return address
    return None


def last_address(name: str) -> str | None:
    return _note().get(name)


def _note() -> dict[str, Any]:
    try:
        return dict(json.loads((home() / "up/addresses.json").read_text()))
    except (OSError, ValueError):
        return {}


def is_of_up(name: str, url: str, credentials: str) -> bool:
    """Whether a client's settings name the server that `up` runs, or are left from an earlier `keepbest env`."""
    server = url.rstrip("/").removesuffix("/api").replace("://localhost:", "://127.0.0.1:")
    was_exported = credentials.startswith(f"{passwords.USER}:") and server in _note().get("ever", ())
    return was_exported or (server == last_address(name) and running_service(name) is not None)


def client_variables(credentials: str, prefect: str, mlflow: str | None = None) -> dict[str, str]:
    """What points Prefect's and MLflow's own clients at these servers."""
    variables = {"PREFECT_API_URL": f"{prefect}/api", "PREFECT_API_AUTH_STRING": credentials}
    if mlflow:
        variables |= dict(zip(_MLFLOW_VARIABLES, (mlflow, *credentials.split(":")), strict=True))
    return variables


def own_mlflow() -> str | None:
    """The user's own server or database, if the environment names one."""
    uri = os.environ.get("MLFLOW_TRACKING_URI")
    return None if not uri or is_of_up("mlflow", uri, _mlflow_credentials()) else uri


def forget_mlflow_of_up() -> None:
    """Takes what `keepbest env` says of MLflow out of this process's environment, and leaves the user's own."""
    if not own_mlflow():
        os.environ.pop("MLFLOW_TRACKING_URI", None)
    _, user, password = _MLFLOW_VARIABLES
    if f"{passwords.USER}:{os.environ.get(password)}" == passwords.credentials():
        del os.environ[password]
        if os.environ.get(user) == passwords.USER:
            del os.environ[user]


def _mlflow_credentials() -> str:
    return ":".join(os.environ.get(name, "") for name in _MLFLOW_VARIABLES[1:])


def embedded_mlflow_file() -> Path:
    return home() / "mlflow/mlflow.db"


def embedded_mlflow_uri() -> str:
    return f"sqlite:///{embedded_mlflow_file()}"


def mlflow_is_in_use() -> bool:
    return bool(own_mlflow()) or embedded_mlflow_file().exists()


def mlflow_uri() -> str:
    """`keepbest up` shows the embedded database, so writing to that takes neither its server nor its password."""
    return own_mlflow() or embedded_mlflow_uri()


def mlflow_ui() -> str:
    """Where links point. For the embedded MLflow they work while `keepbest up` runs."""
    uri = without_password(mlflow_uri())
    return uri.rstrip("/") if uri.startswith("http") else last_address("mlflow") or f"http://127.0.0.1:{MLFLOW_PORT}"


def serving_lines(model: str, alias: str) -> list[str]:
    """Shell commands. The embedded database serves whether or not `keepbest up` runs."""
    uri = without_password(mlflow_uri())
    serve = ["mlflow", "models", "serve", "-m", f"models:/{model}@{alias}", "--env-manager", "local", "--port", "5001"]
    return [f"export MLFLOW_TRACKING_URI={shlex.quote(uri)}", shlex.join(serve)]


def without_password(text: str) -> str:
    """A URL, or any text that has URLs in it."""
    return re.sub(r"://[^/\s]*@", "://", text)


def prefect_server_environment(folder: Path) -> dict[str, str]:
    """For a Prefect server on an embedded database, whatever the user's own Prefect settings are."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
    return inherited | {
        "PREFECT_HOME": str(folder),
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{folder / 'prefect.db'}",
        "PREFECT_SERVER_DATABASE_TIMEOUT": "60",  # Several commands may each have a server on this file.
        # A worker that starts a retry asks for the last minute's events, and may obey the old cancel among them.
        # It waits 3 s for a flow that it cancels, so that event is too old to be replayed.
        "PREFECT_SERVER_EVENTS_MAXIMUM_WEBSOCKET_BACKFILL": "PT2S",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_UI_STATIC_DIRECTORY": str(folder / "ui"),
        "PREFECT__SERVER_FINAL": "1",
    }


def prefect_client_environment(url: str, credentials: str) -> dict[str, str]:
    """For the worker of `keepbest up`, and so for the flows that it runs."""
    return {
        "PREFECT_WORKER_QUERY_SECONDS": "1",
        **os.environ,
        **client_variables(credentials, url),
        "KEEPBEST_HOME": str(home()),
        "PREFECT_HOME": str(home_folder("prefect")),
        "PREFECT_UI_URL": url,
    }
