"""The commands that set a project up, and keep its services sound."""

import contextlib
import re
import shlex
from importlib import resources
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from keepbest.cli import terminal
from keepbest.cli.options import Json, Storage
from keepbest.errors import InputError, KeepbestError
from keepbest.store.finding import experiments
from keepbest.store.location import open_storage
from keepbest.system.logs import log_stream
from keepbest.tracking.servers import addresses


def init(folder: Annotated[Path, Parameter(help="Where to write it.")], /) -> None:
    """Write a working project: a recipe, a config and prefect.yaml."""

    def packaged(path: str) -> str:
        return (resources.files("keepbest") / path).read_text("utf-8")

    files = {
        "recipe.py": packaged("examples/digits.py"),
        "config.yaml": re.sub(r"(?m)^recipe: .*:", "recipe: recipe.py:", packaged("configs/digits.yaml")),
        "prefect.yaml": packaged("prefect.yaml").replace("configs/digits.yaml", "config.yaml"),
    }
    if existing := [name for name in files if (folder / name).exists()]:
        raise InputError(f"{folder} already has {', '.join(existing)}, and nothing was written. Choose another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_text(content, "utf-8")
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
    print(f"Wrote {', '.join(files)} in {folder}. Next:\n\n  cd {shlex.quote(str(folder))}")
    print("  keepbest train config.yaml\n  keepbest evaluate digits@best\n  keepbest up")
    print("\nWith --inline, train and evaluate start no Prefect or Ray, and are quicker.")


def sync(
    experiment: Annotated[str | None, Parameter(help="Default: every experiment in the store.")] = None,
    /,
    *,
    storage: Storage = None,
    json: Json = False,
) -> None:
    """Bring MLflow level with the store: runs, curves, checkpoints, evaluations and aliases."""
    root = open_storage(storage)
    names = [experiment] if experiment else experiments(root)
    addresses.keep_libraries_quiet()
    uri = addresses.without_password(addresses.mlflow_uri())
    with terminal.messages(), contextlib.redirect_stdout(log_stream()), contextlib.redirect_stderr(log_stream()):
        from mlflow.exceptions import MlflowException

        from keepbest.tracking.mlflow.client import Mlflow, explain
        from keepbest.tracking.mlflow.sync import sync_experiment

        try:
            mlflow = Mlflow()
            counts = {name: sync_experiment(mlflow, root, name) for name in names}
        except MlflowException as error:
            raise KeepbestError(
                f"Cannot sync with MLflow at {uri}: {explain(error)}. Check MLFLOW_TRACKING_URI."
            ) from error
    if json:
        terminal.show_json({"mlflow": uri, "experiments": counts, "changes": mlflow.changes})
        return
    terminal.show_table(
        [(name, *found.values()) for name, found in counts.items()], ("experiment", "runs", "evaluations", "aliases")
    )
    print(f"{mlflow.changes} changes made in MLflow at {uri}" if mlflow.changes else f"MLflow at {uri} was up to date.")
