"""A checkpoint's weights as files that need no keepbest."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from keepbest.errors import InputError, listing
from keepbest.recipes.side_files import FILES_SUFFIX
from keepbest.store.runs import StoredCheckpoint
from keepbest.tensors.loading import read_state


def export(checkpoint: StoredCheckpoint, folder: Path, item: str | None) -> list[str]:
    """One item as model.safetensors, or else every module under its name. Returns the files' names."""
    kinds = {name: found.kind for name, found in checkpoint.manifest.items.items()}
    modules = [name for name, kind in kinds.items() if kind == "module" and len(checkpoint.item(name).files) > 1]
    if item is not None and checkpoint.item(item).kind != "module":
        raise InputError(f'"{item}" is no module, and export writes weights. The modules: {listing(modules)}.')
    if not modules:
        raise InputError(f"{checkpoint} holds no module with weights, only {listing(checkpoint.item_names)}.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not empty. Choose a new folder.")
    names = {name: name.replace("/", "_") for name in modules} if item is None else {item: "model"}
    if len(names) == 1:
        names = dict.fromkeys(names, "model")
    main = next((name for name, stem in names.items() if stem == "model"), None)
    # The main model's config, and files that belong to no model, such as a tokenizer's.
    others = {name + FILES_SUFFIX for name in modules if name != main}
    side_files = [name for name, kind in kinds.items() if kind == "files" and name not in others]
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".keepbest-") as partial:  # Whole, or not there.
            for name, stem in names.items():
                write_weights(read_state(checkpoint, name), Path(partial, f"{stem}.safetensors"), checkpoint.saved.id)
            for file, data in (entry for name in side_files for entry in read_state(checkpoint, name).items()):
                Path(partial, Path(file).name).write_bytes(data.numpy().tobytes())
            folder.mkdir(exist_ok=True)
            for file in os.listdir(partial):
                shutil.move(Path(partial, file), folder)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from None
    return sorted(os.listdir(folder))


def write_weights(state: Mapping[str, Any], file: Path, checkpoint_id: str = "") -> None:
    """A tied weight is written under each of its names, so that a strict `load_state_dict` takes the file."""
    if others := [name for name, value in state.items() if not isinstance(value, torch.Tensor)]:
        raise InputError(
            f"safetensors cannot hold {listing(others)}, which is no tensor. Use keepbest.load_checkpoint."
        )
    first_names = {id(tensor): name for name, tensor in reversed(list(state.items()))}
    tensors = {name: tensor if first_names[id(tensor)] == name else tensor.clone() for name, tensor in state.items()}
    safetensors.torch.save_file(tensors, file, {"format": "pt", "keepbest.checkpoint": checkpoint_id})
