"""Tokenizers and Transformers configs, which a checkpoint carries along so that it can be exported."""

import copy
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from keepbest.tensors.items import Files
from keepbest.tensors.wrappers import unwrap

FILES_SUFFIX = "-files"


def side_files(objects: Mapping[str, Any]) -> dict[str, Files]:
    """An item `<name>-files` for each object that knows `save_pretrained`. Of a model, only its config."""
    found = {}
    for name, value in objects.items():
        value = unwrap(value) if isinstance(value, nn.Module) else value
        if isinstance(value, type) or not callable(getattr(value, "save_pretrained", None)):
            continue
        with tempfile.TemporaryDirectory() as folder:
            if isinstance(value, nn.Module):
                _save_configs(value, folder)
            else:
                value.save_pretrained(folder)
            files = {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir()) if path.is_file()}
        if files:
            found[name + FILES_SUFFIX] = Files.of(files)
    return found


def _save_configs(model: Any, folder: str) -> None:
    if hasattr(getattr(model, "config", None), "save_pretrained"):
        config = copy.deepcopy(model.config)
        # FSDP swaps a model's class for a subclass of its own.
        config.architectures = [next(kind for kind in type(model).__mro__ if "fsdp" not in kind.__module__).__name__]
        config.dtype = model.dtype
        config.save_pretrained(folder)
    if hasattr(getattr(model, "generation_config", None), "to_json_file"):
        model.generation_config.to_json_file(Path(folder, "generation_config.json"))
