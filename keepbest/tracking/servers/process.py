"""The process of a Prefect or MLflow server, behind its guard, on a socket that its parent has bound."""

import json
import os
import socket
import sys

import uvicorn
from starlette.types import ASGIApp

from keepbest.tracking.servers.guard import Guard


def _prefect() -> ASGIApp:
    from prefect.server.api.server import create_app

    return create_app()


def _mlflow(database: str, artifacts: str) -> ASGIApp:
    """What `mlflow server` runs. That command has no place for a guard."""
    from mlflow.server import constants, handlers

    os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = database
    os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = artifacts
    handlers.initialize_backend_stores(database, database, artifacts)
    from mlflow.server.fastapi_app import app

    return app  # type: ignore[no-any-return]


def main(descriptor: str, name: str, *arguments: str) -> None:
    listener = socket.socket(fileno=int(descriptor))
    listener.set_inheritable(False)
    settings = json.loads(os.environ.pop("KEEPBEST_GUARD"))
    guard = Guard(_prefect() if name == "Prefect" else _mlflow(*arguments), **settings)
    # At a higher level it would log each request, with the ticket of a link.
    config = uvicorn.Config(guard, log_level="warning", lifespan="on", timeout_graceful_shutdown=2)
    uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    main(*sys.argv[1:])
