"""A user's project folder, whose jobs are inline calls."""

import json
import os
import shutil
import signal
from pathlib import Path

import torch

import keepbest
from keepbest.executors import calls
from keepbest.planning.jobs import find_checkpoint, plan_training
from keepbest.store.evaluations import read_evaluation
from keepbest.store.journal import RunJournal
from keepbest.store.location import Location
from keepbest.store.runs import read_run, run_folder
from tests.support.ranks import on_ranks

RECIPES = Path(__file__).parent / "recipes"
CONFIG = {
    "experiment": "toy",
    "run": "first",
    "recipe": "toy.py:Toy",
    "seed": 1,
    "epochs": 2,
    "batch_size": 6,
    "device": "cpu",
    "checkpoint": {"metric": "val_loss", "mode": "min"},
}
FRUGAL = {"retries": 0, "cpus_per_worker": 1}


class Project:
    """The toy recipe has ten steps an epoch. In keyword overrides, `__` stands for a dot."""

    def __init__(self, folder, storage):
        self.folder, self.storage = folder, str(storage)
        shutil.copytree(RECIPES, folder, ignore=shutil.ignore_patterns("__pycache__"))
        self.config = folder / "config.yaml"
        self.config.write_text(json.dumps(CONFIG))

    def plan(self, **overrides):
        return plan_training(self.config, {"storage": self.storage} | self._dotted(overrides)).named("unnamed")

    def train(self, *, forked=False, **overrides):
        """Returns the run. `forked` makes the call in a process of its own, which may then be killed."""
        arguments = (self.config, FRUGAL | {"storage": self.storage} | self._dotted(overrides))
        result = on_ranks(1, _train, *arguments)[0] if forked else keepbest.train(*arguments)
        return read_run(Location(result["uri"]))

    def sweep(self, block, *, dies_at=None, **overrides):
        """`dies_at` is an event of a run's journal, and how many of them the sweep's process lives to write."""
        given = FRUGAL | {"storage": self.storage, "sweep": {"name": "s", **block}} | self._dotted(overrides)
        return on_ranks(1, _sweep, self.config, given, *dies_at)[0] if dies_at else calls.sweep_here(self.config, given)

    def average(self, *refs, out="toy/soup", greedy=False, **overrides):
        return calls.average_here(refs, out, self.storage, self._scoring(overrides), greedy)

    def evaluate(self, ref="toy", reuse=False, **overrides):
        """With `reuse`, a stored evaluation is returned if it still holds."""
        result = calls.evaluate_here(ref, self.storage, self._scoring(overrides), force=not reuse)
        return read_evaluation(find_checkpoint(ref, self.storage).run, Location(result["uri"]))

    def predict(self, out, ref="toy", source=None, format="parquet", **overrides):
        return calls.predict_here(ref, out.uri, self.storage, self._scoring(overrides), None, source, format)

    def _scoring(self, overrides):
        return FRUGAL | {"device": "cpu"} | self._dotted(overrides)

    def run(self, name="first"):
        return read_run(run_folder(Location(self.storage), "toy", name))

    def weights(self, run="first", item="model"):
        return keepbest.resolve(f"toy/{run}@latest", self.storage).state_dict(item)

    def add(self, source):
        """A variation of the toy recipe: the body of a class. Returns its name, for `recipe=`."""
        name = f"variant{len(list(self.folder.glob('variant*')))}.py"
        imports = "import os, random, time, keepbest, numpy as np, torch\nfrom torch import nn\nfrom toy import Toy\n"
        (self.folder / name).write_text(f"{imports}class Variant(Toy):\n{source}\n")
        return f"{name}:Variant"

    def _dotted(self, overrides):
        dotted = {key.replace("__", "."): value for key, value in overrides.items()}
        if ".py:" in dotted.get("recipe", ""):
            dotted["recipe"] = str(self.folder / dotted["recipe"])
        return dotted


def _train(context, config, overrides):
    return keepbest.train(config, overrides)


def _sweep(context, config, overrides, event, count):
    seen, append = [], RunJournal.append

    def fatal(self, name, change):
        state = append(self, name, change)
        seen.append(name)
        if seen.count(event) == count:
            os.kill(os.getpid(), signal.SIGKILL)
        return state

    RunJournal.append = fatal
    return calls.sweep_here(config, overrides)


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
