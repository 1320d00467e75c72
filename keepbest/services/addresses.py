"""Which Prefect and MLflow to use: the user's own, those of a running `keepbest up`, or embedded ones."""

import json
import os
import re
import shlex
from pathlib import Path

from filelock import FileLock, Timeout

from keepbest.system.home import home, home_folder

PREFECT_PORT = 4200
MLFLOW_PORT = 5000

# Each of these libraries reports home by default. A user's own setting wins.
_QUIET = {
    "DO_NOT_TRACK": "true",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
}


def keep_libraries_quiet() -> None:
    """Call before importing Prefect or MLflow."""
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
    (home_folder("up") / "addresses.new").write_text(json.dumps(addresses))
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
    try:
        return json.loads((home() / "up/addresses.json").read_text()).get(name)  # type: ignore[no-any-return]
    except (OSError, ValueError):
        return None


def embedded_mlflow_file() -> Path:
    return home() / "mlflow/mlflow.db"


def embedded_mlflow_uri() -> str:
    return f"sqlite:///{embedded_mlflow_file()}"


def mlflow_is_in_use() -> bool:
    return bool(os.environ.get("MLFLOW_TRACKING_URI")) or embedded_mlflow_file().exists()


def mlflow_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or running_service("mlflow") or embedded_mlflow_uri()


def mlflow_ui() -> str:
    """Where links point. For the embedded MLflow they work while `keepbest up` runs."""
    uri = without_password(mlflow_uri())
    return uri.rstrip("/") if uri.startswith("http") else last_address("mlflow") or f"http://127.0.0.1:{MLFLOW_PORT}"


def serving_lines(model: str, alias: str) -> list[str]:
    """Shell commands. The embedded database serves whether or not `keepbest up` runs."""
    uri = without_password(os.environ.get("MLFLOW_TRACKING_URI") or embedded_mlflow_uri())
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


def prefect_client_environment(url: str) -> dict[str, str]:
    """For the worker of `keepbest up`, and so for the flows that it runs."""
    return {"PREFECT_WORKER_QUERY_SECONDS": "1", **os.environ} | {
        "KEEPBEST_HOME": str(home()),
        "PREFECT_HOME": str(home_folder("prefect")),
        "PREFECT_API_URL": f"{url}/api",
        "PREFECT_UI_URL": url,
    }
