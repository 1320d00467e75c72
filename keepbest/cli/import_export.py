"""The commands that bring checkpoints in and take them out."""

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
from keepbest.store.upkeep.copy import copy_run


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
    item: Annotated[str | None, Parameter(help="One module to export. Default: all.")] = None,
    merge: Annotated[
        bool, Parameter(help="Fold a peft adapter into its base, for a plain Transformers model.")
    ] = False,
    storage: Storage = None,
    json: Json = False,
) -> None:
    """Write a checkpoint's weights as plain safetensors; for a Transformers model, a folder for from_pretrained."""
    if "://" in (folder := expanded(folder)):
        raise InputError(f"export writes to a folder on this machine, not to {folder}. Upload it afterwards.")
    target = Path(folder).expanduser().absolute()
    checkpoint, _ = chosen(ref, storage)
    from keepbest.integrations.exporter import export

    with terminal.messages():
        files = export.export(checkpoint, target, item, merge=merge)
    if json:
        terminal.show_json({"checkpoint": checkpoint.to_json(), "folder": str(target), "files": files})
    else:
        print(f"Exported {checkpoint} to {target}: {', '.join(files)}")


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
