"""The jobs that are put through it, as a user's project folder."""

import hashlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.support.projects import CONFIG, RECIPES

EXPERIMENT, METRIC = "toy", "val_loss"
KEEP_BEST, KEEP_LAST, SAVE_EVERY = 2, 2, 3

# The toy recipes, with frozen weights for the experiment's pool, and a line in a file for all that they begin.
_RECIPES = """
import os
from streams import Streamed
from torch import nn
from toy import Toy

class Watched:
    def setup(self, run):
        super().setup(run)
        self.base = nn.Linear(128, 128).requires_grad_(False)

    def train_step(self, batch):
        pulse(self.run.rank)
        return super().train_step(batch)

    def eval_step(self, batch):
        pulse("scoring")
        return super().eval_step(batch)

    def dataset(self, split):
        pulse(split)
        return super().dataset(split)

def pulse(what):
    with open(os.environ["KEEPBEST_CHAOS_PULSE"], "a") as file:
        file.write(f"{what} {os.getpid()}\\n")

class Indexed(Watched, Toy): pass
class Stream(Watched, Streamed): pass
"""
_SWEEP = {
    "name": "s",
    "space": {"params.lr": {"low": 1e-3, "high": 0.3, "log": True}},
    "search": "random",
    "trials": 4,
    "prune": {"after_steps": 2 * SAVE_EVERY},
}

#: One is resumed by a replay, and one from its own state.
STREAMS = ("Augmented", "Stateful")


def make_project(folder: Path) -> None:
    shutil.copytree(RECIPES, folder, ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "watched.py").write_text(_RECIPES)


@dataclass(frozen=True)
class Workload:
    """An epoch has about ten steps."""

    epochs: int
    workers: int = 1
    stream: str | None = None
    is_sweep: bool = False
    is_detached: bool = False
    is_night: bool = False  # A `retrain`, which has a champion to beat.
    background: bool = True

    def first_night(self, project: Path, storage: str) -> list[str]:
        """It leaves a poor champion."""
        return [*self.arguments(project, storage), "as_of=2026-03-01", "epochs=1", "params.lr=0.001", "--inline"]

    def arguments(self, project: Path, storage: str) -> list[str]:
        text = json.dumps(self._config())
        file = project / f"{hashlib.sha256(text.encode()).hexdigest()[:8]}.yaml"
        if not file.exists():
            file.write_text(text)
        return ["sweep" if self.is_sweep else "retrain" if self.is_night else "train", str(file), "--storage", storage]

    def _config(self) -> dict[str, Any]:
        saving = {"every_steps": SAVE_EVERY, "keep_best": KEEP_BEST, "keep_last": KEEP_LAST}
        config: dict[str, Any] = {
            **CONFIG,
            "experiment": EXPERIMENT,
            "recipe": "watched.py:Indexed",
            "epochs": self.epochs,
            "workers": self.workers,
            "cpus_per_worker": 1,
            "retries": 20,
            "params": {"scored": 6},
            "validation": {"every_steps": 2 * SAVE_EVERY},
            "checkpoint": {"metric": METRIC, "mode": "min", "background": self.background, **saving},
        }
        if self.stream:
            config |= {"recipe": "watched.py:Stream", "params": {"kind": self.stream}}
        if self.is_sweep:
            config |= {"run": None, "sweep": _SWEEP}
        if self.is_detached:
            config |= {"validation": config["validation"] | {"detached": True}, "evaluate": {"workers": 1}}
        if self.is_night:
            rule = {"split": "test", "metric": "test_loss", "mode": "min"}
            config |= {"run": "night-{as_of}", "as_of": "2026-03-02", "params": {"scored": 120}, "promote": rule}
        return config
