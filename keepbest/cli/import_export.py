"""The commands that bring checkpoints in and take them out."""

import logging
import shlex
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from keepbest.cli import terminal
from keepbest.cli.options import Json, Ref, Storage
from keepbest.cli.show import chosen
from keepbest.cli.upkeep import one_run
from keepbest.errors import InputError, listing
from keepbest.store.location import expanded, open_storage
from keepbest.store.pins import pinned
from keepbest.store.runs import StoredCheckpoint
from keepbest.store.upkeep.copy import copy_run
from keepbest.tracking.servers import addresses

log = logging.getLogger(__name__)


def import_(
    path: Annotated[
        str, Parameter(help="A torch, safetensors or Lightning file; a Hugging Face folder; a Ray Train run.")
    ],
    name: Annotated[str, Parameter(help="The new run: EXPERIMENT/RUN.")],
    /,
    *,
    metric: Annotated[str | None, Parameter(help="Any number that it holds, by which @best is to choose.")] = None,
    mode: Annotated[Literal["min", "max"] | None, Parameter(help="Whether lower or higher is better.")] = None,
    storage: Storage = None,
    json: Json = False,
) -> None:
    """Copy another tool's checkpoints into a new run. Nothing in them is executed, and the source is not changed."""
    from keepbest.integrations.importer.run import import_run

    with terminal.messages():
        run = import_run(path, name, storage, metric, mode)
    if json:
        terminal.show_json(run.to_json() | {"checkpoints": [found.to_json() for found in run.checkpoints]})
        return
    last = run.checkpoints[-1]
    rows = [
        ("steps", listing(saved.step for saved in run.state.checkpoints)),
        ("items", listing(last.item_names)),
        ("scores", listing(last.saved.metrics)),
        (
            "next",
            shlex.join(["keepbest", "evaluate", f"{run}@{'best' if run.best else 'latest'}", "recipe=FILE.py:CLASS"]),
        ),
    ]
    print(f"Imported {run} into {run.folder}")
    terminal.show_table(rows, indent="  ")


def export(
    ref: Ref,
    folder: Annotated[str, Parameter(help="A new folder on this machine.")],
    /,
    *,
    format: Annotated[
        Literal["safetensors", "mlflow", "onnx"],
        Parameter(help="Weights; an MLflow model that needs no store; or a module that needs no Python."),
    ] = "safetensors",
    item: Annotated[str | None, Parameter(help="One module to export. Default: all, and for ONNX the model.")] = None,
    merge: Annotated[
        bool, Parameter(help="Fold a peft adapter into its base, for a plain Transformers model.")
    ] = False,
    storage: Storage = None,
    json: Json = False,
) -> None:
    """Write a checkpoint's weights as plain files, a folder for from_pretrained, an MLflow model or ONNX."""
    if "://" in (folder := expanded(folder)):
        raise InputError(f"export writes to a folder on this machine, not to {folder}. Upload it afterwards.")
    target = Path(folder).expanduser().absolute()
    if (merge and format != "safetensors") or (item and format == "mlflow"):
        raise InputError(f"--format {format} takes no {'--merge' if merge else '--item'}, since it runs the recipe.")
    checkpoint, _ = chosen(ref, storage)
    addresses.keep_libraries_quiet()
    from keepbest.integrations.exporter import export
    from keepbest.integrations.exporter.new_folder import whole_or_absent

    with terminal.messages(), whole_or_absent(target) as partial:
        if format == "mlflow":
            _export_for_mlflow(checkpoint, partial)
        elif format == "onnx":
            from keepbest.jobs.export import export_onnx

            export_onnx(checkpoint, partial, item)
        else:
            export.export(checkpoint, partial, target, item, merge=merge)
        files = sorted(path.relative_to(partial).as_posix() for path in partial.rglob("*") if path.is_file())
    if json:
        terminal.show_json({"checkpoint": checkpoint.to_json(), "folder": str(target), "files": files})
    else:
        shown = dict.fromkeys(file.partition("/")[0] for file in files) if format == "mlflow" else files
        print(f"Exported {checkpoint} to {target}: {', '.join(shown)}")


def _export_for_mlflow(checkpoint: StoredCheckpoint, folder: Path) -> None:
    """The model is loaded once, which shows that it is whole."""
    from keepbest.pyfunc import load
    from keepbest.recipe.tracebacks import users_code
    from keepbest.tracking.mlflow import model_folder

    if checkpoint.start.recipe is None:
        raise InputError(f"{checkpoint.run} has no recipe whose predict_step could answer. Export its weights or ONNX.")
    with pinned(checkpoint):
        model_folder.write_contents(folder, checkpoint)
    model_folder.write_description(folder, checkpoint, model_folder.best_description(checkpoint), stands_alone=True)
    with users_code("Loading the exported model"):
        model = load(folder / model_folder.POINTER)
    if private := model.private_files:
        raise InputError(
            f"The run keeps only the checksum of {listing(private)}, so the model cannot hold it. Train with an "
            "include that names it."
        )
    if outside := model.outside_files:
        log.warning("The recipe's setup reads %s, which the model needs and does not hold.", listing(outside, 5))


def copy(
    run: Annotated[str, Parameter(help="EXPERIMENT/RUN.")],
    to: Annotated[str, Parameter(help="The other store: a folder or s3://bucket/prefix.")],
    /,
    *,
    storage: Storage = None,
    json: Json = False,
) -> None:
    """Copy a run into another store, with the weights that it shares, so that its folder works alone."""
    with terminal.messages():
        copied = copy_run(one_run(run, storage), open_storage(to))
    terminal.show_json(copied.to_json()) if json else print(f"Copied {copied} to {copied.folder}")
