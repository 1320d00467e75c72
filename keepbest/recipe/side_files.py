"""Tokenizers, Transformers configs and peft's settings, which a checkpoint carries along so that it can be exported."""

import copy
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from keepbest.checkpoint.items import Files
from keepbest.distributed.wrappers import unwrap
from keepbest.internals.torch import child_table
from keepbest.internals.transformers import has_code

FILES_SUFFIX = "-files"
CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTERS = "adapters.json"  # Our own record of a peft model's adapters.
LAYERS = "layers.json"  # Our own record of each layer's class, which no config shows to have been replaced.


class _SideFiles(Files):
    """An object's files as they are at each save, since a vocabulary or a config may change in training."""

    __slots__ = ("_files", "_look", "_source")

    def __init__(self, source: Any) -> None:
        super().__init__()
        self._source, self._look, self._files = source, "", dict[str, Any]()

    def state_dict(self) -> dict[str, Any]:
        if isinstance(self._source, nn.Module):
            return Files.of(_module_files(self._source)).state_dict()
        # Writing a tokenizer out takes too long to do at every save. Its repr shows its special and added tokens.
        if (look := repr((self._source, getattr(self._source, "chat_template", None)))) != self._look:
            self._look, self._files = look, Files.of(_saved_by(self._source)).state_dict()
        return self._files


def side_files(objects: Mapping[str, Any]) -> dict[str, Files]:
    """An item `<name>-files` for each object that knows `save_pretrained`. Of models, only their configs."""
    found = {
        name + FILES_SUFFIX: _SideFiles(value)
        for name, value in objects.items()
        if isinstance(value, nn.Module) or _is_pretrained(value)
    }
    return {name: files for name, files in found.items() if files.state_dict()}


def _is_pretrained(value: Any) -> bool:
    return not isinstance(value, type) and callable(getattr(value, "save_pretrained", None))


def _module_files(module: nn.Module) -> dict[str, bytes]:
    """Those of a model inside a wrapper are in a folder that is named as its keys begin."""
    return {
        f"{path}/{name}" if path else name: data
        for path, model in _models(module, "")
        for name, data in _model_files(model).items()
    }


def _models(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    module = unwrap(module)
    if _is_pretrained(module) and (_base_config(module) is not None or _has_adapters(module)):
        yield path, module
        return
    for name, child in module.named_children():
        yield from _models(child, f"{path}.{name}" if path else name)


def _model_files(model: Any) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    base: Any = unwrap(model.get_base_model()) if hasattr(type(model), "get_base_model") else model
    if (config := copy.deepcopy(_base_config(base))) is not None:
        config.architectures = [_class_name(base)]
        config.dtype = getattr(base, "dtype", None)
        # save_pretrained refuses some configs that train and load well, so it is only for those with code to copy.
        files |= _saved_by(config) if has_code(config) else {CONFIG: config.to_json_string().encode()}
        files |= {} if _has_adapters(model) else {LAYERS: json.dumps(layers_of(base)).encode()}
    if hasattr(getattr(base, "generation_config", None), "to_json_string"):
        files["generation_config.json"] = base.generation_config.to_json_string().encode()
    if _has_adapters(model):
        layers = _tuned_layers(model)
        record = {
            "configs": {name: config.to_dict() for name, config in model.peft_config.items()},
            "active": model.active_adapters if base is not model else layers[0].active_adapters,
            "wrapped": base is not model,
            "merged": any(vars(inner).get("merged_adapters") for inner in layers),
        }
        files[ADAPTERS] = json.dumps(record, default=lambda v: sorted(v) if isinstance(v, set) else str(v)).encode()
    return files


def layers_of(module: nn.Module, path: str = "") -> dict[str, str]:
    """By path, as its weights are named."""
    found: dict[str, str] = {}
    for name, child in unwrap(module).named_children():
        found |= {path + name: _class_name(unwrap(child))} | layers_of(child, f"{path}{name}.")
    return found


def _class_name(module: nn.Module) -> str:
    """FSDP swaps a module's class for a subclass of its own."""
    return next(kind for kind in type(module).__mro__ if "fsdp" not in kind.__module__).__name__


def _base_config(model: Any) -> Any:
    config = getattr(model, "config", None)
    return config if _is_pretrained(config) else None


def _has_adapters(model: Any) -> bool:
    """peft leaves its configs on a base model even after it has merged and unloaded them."""
    if not getattr(model, "peft_config", None):
        return False
    return hasattr(type(model), "get_base_model") or bool(_tuned_layers(model))


def _tuned_layers(model: nn.Module) -> list[Any]:
    return [
        inner for inner in model.modules() if "base_layer" in child_table(inner) and hasattr(inner, "active_adapters")
    ]


def _saved_by(value: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        value.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir()) if path.is_file()}
