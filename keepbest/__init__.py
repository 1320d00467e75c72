"""Train in one job; in another, ask for the best checkpoint by name and evaluate it."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from keepbest.api import Checkpoint, RunInfo, load_checkpoint, resolve, runs
    from keepbest.checkpoint.items import State
    from keepbest.config.params import Params
    from keepbest.errors import DamagedCheckpointError, InputError, KeepbestError, StoreError
    from keepbest.executors.calls import evaluate, train
    from keepbest.integrations.own_loop.run_writer import RunWriter, open_run
    from keepbest.recipe.base import Recipe, Run
    from keepbest.store.data_files import files
    from keepbest.training.media import Histogram, Image

__version__ = "0.1.0"
__all__ = [
    "Checkpoint",
    "DamagedCheckpointError",
    "Histogram",
    "Image",
    "InputError",
    "KeepbestError",
    "Params",
    "Recipe",
    "Run",
    "RunInfo",
    "RunWriter",
    "State",
    "StoreError",
    "evaluate",
    "files",
    "load_checkpoint",
    "open_run",
    "resolve",
    "runs",
    "train",
]

# Names are imported on first use, so that resolving a reference never pays for torch.
_MODULES = {
    "api": ("Checkpoint", "RunInfo", "load_checkpoint", "resolve", "runs"),
    "executors.calls": ("evaluate", "train"),
    "config.params": ("Params",),
    "errors": ("DamagedCheckpointError", "InputError", "KeepbestError", "StoreError"),
    "recipe.base": ("Recipe", "Run"),
    "store.data_files": ("files",),
    "checkpoint.items": ("State",),
    "training.media": ("Histogram", "Image"),
    "integrations.own_loop.run_writer": ("RunWriter", "open_run"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"keepbest.{module}"), name)
    raise AttributeError(f"module 'keepbest' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
