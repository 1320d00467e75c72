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
from keepbest.store.names import check_name
from keepbest.system.logs import log_stream
from keepbest.tracking.servers import addresses


def init(folder: Annotated[Path, Parameter(help="Where to write it.")], /) -> None:
    """Write a working project: a recipe, a config and prefect.yaml."""

    def packaged(path: str) -> str:
        return (resources.files("keepbest") / path).read_text("utf-8")

    # A deployment is known by its flow and its name, so two projects on one server need names of their own.
    name = re.sub(r"[^\w.-]+", "-", folder.resolve().name).strip("-.") or "project"
    files = {
        "recipe.py": packaged("examples/digits.py"),
        "config.yaml": re.sub(r"(?m)^recipe: .*:", "recipe: recipe.py:", packaged("configs/digits.yaml")),
        "prefect.yaml": packaged("cli/project.yaml").replace("PROJECT", name),
    }
    if existing := [file for file in files if (folder / file).exists()]:
        raise InputError(f"{folder} already has {', '.join(existing)}, and nothing was written. Choose another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file, content in files.items():
            (folder / file).write_text(content, "utf-8")
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
    print(f"Wrote {', '.join(files)} in {folder}. Next:\n\n  cd {shlex.quote(str(folder))}")
    print("  keepbest train config.yaml\n  keepbest evaluate digits@best\n  keepbest up")
    print("\nWith --inline, train and evaluate start no Prefect or Ray, and are quicker.")
    print("Projects that share a store need experiments of their own: change digits in config.yaml and prefect.yaml.")


def sync(
    experiment: Annotated[str | None, Parameter(help="Default: every experiment in the store.")] = None,
    /,
    *,
    tensorboard: Annotated[
        str | None, Parameter(help="A folder for TensorBoard too. Later jobs and syncs keep it up to date.")
    ] = None,
    take_over: Annotated[bool, Parameter(help="Give this store the name that another has in MLflow.")] = False,
    storage: Storage = None,
    json: Json = False,
) -> None:
    """Bring MLflow, and any folder for TensorBoard, level with the store."""
    from keepbest.results.tensorboard.view import View

    if take_over and not experiment:
        raise InputError("Name the experiment to take over: keepbest sync EXPERIMENT --take-over.")
    root = open_storage(storage)
    names = [experiment] if experiment else experiments(root)
    view = View.of(root) if tensorboard is None else View.set_up(root, tensorboard)
    if view and root.first_names():  # A store that is not mounted looks like one whose runs have all been removed.
        with terminal.messages():
            for name in names if experiment else sorted({*names, *view.experiments()}):
                view.sync(root / check_name(name, "an experiment"))
    addresses.keep_libraries_quiet()
    uri = addresses.without_password(addresses.mlflow_uri())
    with terminal.messages(), contextlib.redirect_stdout(log_stream()), contextlib.redirect_stderr(log_stream()):
        from mlflow.exceptions import MlflowException

        from keepbest.tracking.mlflow.client import Mlflow, explain
        from keepbest.tracking.mlflow.sync import sync_experiment

        try:
            mlflow = Mlflow(takes_over=take_over)
            counts = {name: sync_experiment(mlflow, root, name) for name in names}
        except MlflowException as error:
            raise KeepbestError(
                f"Cannot sync with MLflow at {uri}: {explain(error)}. Check MLFLOW_TRACKING_URI."
            ) from error
    if json:
        folder = view and str(view.folder)
        terminal.show_json({"mlflow": uri, "tensorboard": folder, "experiments": counts, "changes": mlflow.changes})
        return
    terminal.show_table(
        [(name, *found.values()) for name, found in counts.items()], ("experiment", "runs", "evaluations", "aliases")
    )
    print(f"{mlflow.changes} changes made in MLflow at {uri}" if mlflow.changes else f"MLflow at {uri} was up to date.")
    if view:
        print(f"This view is up to date, and jobs keep it so: tensorboard --logdir {shlex.quote(str(view.folder))}")
