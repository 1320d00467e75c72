"""A checkpoint's weights as files that need no keepbest."""

import logging
import os
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from keepbest.checkpoint.loading import read_state
from keepbest.errors import InputError, listing
from keepbest.integrations.exporter.adapters import in_peft_layout, merged
from keepbest.integrations.exporter.pretrained import UNUSED_SUFFIX, for_from_pretrained
from keepbest.integrations.importer.files import write_files
from keepbest.recipe.side_files import ADAPTER_CONFIG, ADAPTERS, CONFIG, FILES_SUFFIX
from keepbest.store.runs import StoredCheckpoint

log = logging.getLogger(__name__)


def export(checkpoint: StoredCheckpoint, folder: Path, final: Path, item: str | None, *, merge: bool = False) -> None:
    """One item as model.safetensors, or else every module under its name. `final` is where the folder will be."""
    kinds = {name: found.kind for name, found in checkpoint.manifest.items.items()}
    modules = [name for name, kind in kinds.items() if kind == "module" and len(checkpoint.item(name).files) > 1]
    if item is not None and checkpoint.item(item).kind != "module":
        raise InputError(f'"{item}" is no module, and export writes weights. The modules: {listing(modules)}.')
    if not modules:
        raise InputError(f"{checkpoint} holds no module with weights, only {listing(checkpoint.item_names)}.")
    item = _to_merge(checkpoint, modules, item) if merge else item
    names = {name: name.replace("/", "_") for name in modules} if item is None else {item: "model"}
    if len(names) == 1:
        names = dict.fromkeys(names, "model")
    _write_tokenizers(checkpoint, modules, folder)
    for name, stem in names.items():
        _write_module(checkpoint, name, stem, folder, final, merge)
    if len(modules) > 1:
        _say_which(names, modules)


def _to_merge(checkpoint: StoredCheckpoint, modules: list[str], item: str | None) -> str:
    found = [name for name in modules if any(file.endswith(ADAPTERS) for file in _files_of(checkpoint, name))]
    chosen = item or ("model" if "model" in found else found[0] if len(found) == 1 else None)
    if chosen is None or chosen not in found:
        lacking = f'"{item}" of {checkpoint}' if item else checkpoint
        advice = f"Choose with --item, from {listing(found)}" if found else "Export it without --merge"
        problem = "has several peft models" if found and not item else "has no peft adapter together with its base"
        raise InputError(f"{lacking} {problem}. {advice}.")
    return chosen


def _say_which(names: Mapping[str, str], modules: list[str]) -> None:
    main = next((name for name, stem in names.items() if stem == "model"), None)
    others = [name for name in modules if name != main]
    parts = [f'The folder\'s model is "{main}".'] if main else []
    parts += [
        f'"{name}" is in {names[name]}.safetensors.' if name in names else f'"{name}" is left out.' for name in others
    ]
    log.info(
        "%s For a folder whose model is %s, export with --item %s.",
        " ".join(parts),
        "that one" if len(others) == 1 else "another",
        " or --item ".join(others),
    )


def _write_tokenizers(checkpoint: StoredCheckpoint, modules: list[str], folder: Path) -> None:
    """Files that belong to no model. Those whose names are taken by then get a folder of their own."""
    owners = [
        name.removesuffix(FILES_SUFFIX) for name, item in checkpoint.manifest.items.items() if item.kind == "files"
    ]
    written: dict[str, bytes] = {}
    for owner in sorted(set(owners) - set(modules), key=lambda owner: (owner != "tokenizer", owner)):
        files = _files_of(checkpoint, owner)
        if ADAPTER_CONFIG in files or any(written.get(name, data) != data for name, data in files.items()):
            write_files(files, folder / _folder_name(owner))
        else:
            written |= files
    write_files(written, folder)


def _write_module(checkpoint: StoredCheckpoint, name: str, stem: str, folder: Path, final: Path, merge: bool) -> None:
    state, files = read_state(checkpoint, name), _files_of(checkpoint, name)
    unused = read_state(checkpoint, name + UNUSED_SUFFIX) if name + UNUSED_SUFFIX in checkpoint.manifest.items else {}
    state = unused | state
    if ADAPTER_CONFIG in files and not (folder / ADAPTER_CONFIG).exists() and stem in ("model", "adapter_model"):
        stem = "adapter_model"  # It was imported, so it has peft's layout already.
        write_files(files, folder)
    if stem != "model":
        write_weights(state, folder / f"{stem}.safetensors", checkpoint.saved.id)
        return
    what = f'"{name}" of {checkpoint}'
    _write_model(
        state, {k: v for k, v in files.items() if "/" not in k}, folder, final, what, checkpoint.saved.id, merge, unused
    )
    for path in sorted({file.partition("/")[0] for file in files if "/" in file}):  # Models inside a wrapper.
        inner, place = _under(state, f"{path}."), _folder_name(path)
        if inner:
            files_of_inner, name_of_inner = _under(files, f"{path}/"), f"{path} in {what}"
            _write_model(
                inner, files_of_inner, folder / place, final / place, name_of_inner, checkpoint.saved.id, merge
            )


def _write_model(
    state: dict[str, Any],
    files: dict[str, bytes],
    folder: Path,
    final: Path,
    what: str,
    checkpoint_id: str,
    merge: bool,
    unused: Container[str] = (),
) -> None:
    if ADAPTERS in files and not merge:
        weights, files = in_peft_layout(state, files, final, what)
    else:
        if ADAPTERS in files:
            state, files = merged(state, files, what)
        if CONFIG in files:
            state, files = for_from_pretrained(state, files, unused, what)
        weights = {"model.safetensors": state}
    write_files(files, folder)
    for file, tensors in weights.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        write_weights(tensors, folder / file, checkpoint_id)


def _files_of(checkpoint: StoredCheckpoint, owner: str) -> dict[str, bytes]:
    name = next((name for name in (owner + FILES_SUFFIX, owner) if _is_files(checkpoint, name)), None)
    return {file: data.numpy().tobytes() for file, data in read_state(checkpoint, name).items()} if name else {}


def _is_files(checkpoint: StoredCheckpoint, name: str) -> bool:
    return name in checkpoint.manifest.items and checkpoint.item(name).kind == "files"


def _under(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}


def _folder_name(name: str) -> str:
    return name.replace("/", "_").lstrip(".")


def write_weights(state: Mapping[str, Any], file: Path, checkpoint_id: str = "") -> None:
    """A tied weight is written under each of its names, so that a strict `load_state_dict` takes the file."""
    if others := [name for name, value in state.items() if not isinstance(value, torch.Tensor)]:
        raise InputError(
            f"safetensors cannot hold {listing(others)}, which is no tensor. Use keepbest.load_checkpoint."
        )
    first_names = {tensor.data_ptr(): name for name, tensor in reversed(list(state.items()))}
    tensors = {k: (v if first_names[v.data_ptr()] == k else v.clone()).contiguous() for k, v in state.items()}
    file.touch()  # The library puts a private file in its place, so this one shows the mode that the umask gives.
    mode = file.stat().st_mode
    try:
        safetensors.torch.save_file(tensors, file, {"format": "pt", "keepbest.checkpoint": checkpoint_id})
    except safetensors.SafetensorError as error:  # It has no other kind for a full disk.
        raise OSError(str(error).rpartition("error: ")[2]) from None
    if file.stat().st_mode != mode:  # A file system without modes may refuse to set one.
        os.chmod(file, mode)
