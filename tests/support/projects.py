"""A user's project folder, and its jobs run through the product's own code but without Ray or Prefect."""

import contextlib
import dataclasses
import json
import shutil
from pathlib import Path

import torch

import keepbest
from keepbest.errors import KeepbestError, RecipeError
from keepbest.evaluation.prediction import predict_checkpoint
from keepbest.evaluation.task import Task, candidates, evaluate_checkpoint
from keepbest.jobs.comparing import Scored
from keepbest.jobs.planning import find_checkpoint, plan_evaluation, plan_training
from keepbest.jobs.preparing import prepare_run
from keepbest.recipes.inspection import load_recipe
from keepbest.recipes.recipe import WorkerContext
from keepbest.store.evaluations import evaluations_of, keep_evaluation
from keepbest.store.location import Location
from keepbest.store.pins import pinned
from keepbest.store.resolution import follow
from keepbest.store.runs import read_run, run_folder
from keepbest.training.assignment import Surroundings
from keepbest.training.attempt import train_attempt
from tests.support.ranks import on_ranks

RECIPES = Path(__file__).parents[1] / "recipes"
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


class Project:
    """The toy recipe has ten steps an epoch. In keyword overrides, `__` stands for a dot."""

    def __init__(self, folder, storage):
        self.folder, self.storage = folder, str(storage)
        shutil.copytree(RECIPES, folder, ignore=shutil.ignore_patterns("__pycache__"))
        self.config = folder / "config.yaml"
        self.config.write_text(json.dumps(CONFIG))

    def plan(self, **overrides):
        return plan_training(self.config, {"storage": self.storage} | self._dotted(overrides), "unnamed")

    def train(self, *, forked=False, surroundings=None, **overrides):
        """Returns the run. `forked` gives even one worker a process of its own, which may then be killed."""
        job = self.plan(**overrides)
        if (prepared := prepare_run(job)) is not None:
            claim, assignment = prepared.claim()
            try:
                with pinned(prepared.parent) if prepared.parent else contextlib.nullcontext():
                    arguments = (job.bundle, assignment, surroundings or Surroundings(_ignore, bool))
                    ending = _on_workers(job.config, forked, _train, *arguments)
            except Exception as error:
                with contextlib.suppress(KeepbestError):
                    claim.give_up("failed", str(error))
                raise
            claim.finish(ending.outcome, ending.message, ending.seconds)
        return read_run(job.folder)

    def evaluate(self, ref="toy", reuse=False, **overrides):
        """With `reuse`, a stored evaluation is returned if it still holds."""
        return evaluate_here(self._reading_job(ref, overrides), reuse)

    def predict(self, out, ref="toy", **overrides):
        job = self._reading_job(ref, overrides)
        return _on_workers(job.resources, False, _predict, job.bundle, _task(job), out)

    def _reading_job(self, ref, overrides):
        return plan_evaluation(find_checkpoint(ref, self.storage), None, {"device": "cpu"} | self._dotted(overrides))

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


def evaluate_here(job, reuse=False):
    task, checkpoint = _task(job), follow(job.checkpoint)
    known = candidates(checkpoint, task) if reuse else {}
    task = dataclasses.replace(task, known=tuple(stored.record for stored in known.values()))
    scored = _on_workers(job.resources, False, _evaluate, job.bundle, task)
    return known[scored.reused] if scored.reused else keep_evaluation(checkpoint.run, scored.record, scored.table)


def score_here(checkpoint, job):
    known = [stored.record for stored in evaluations_of(follow(job.checkpoint).run)]
    try:
        stored = evaluate_here(job, reuse=True)
    except OSError as error:
        raise RecipeError(str(error)) from error
    return Scored(stored, stored.record in known, stored.record.snapshot)


def _task(job):
    return Task.of(job, load_recipe(job.bundle))


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def _on_workers(resources, forked, work, *arguments):
    if resources.workers == 1 and resources.device != "gpu" and not (forked or resources.loader_workers):
        torch.set_num_threads(1)
        return work(WorkerContext(), *arguments)
    options = resources.model_dump(include={"device", "strategy", "loader_workers"})
    return on_ranks(resources.workers, work, *arguments, timeout=resources.timeouts.collective_seconds, **options)[0]


def _train(context, bundle, assignment, surroundings):
    return train_attempt(load_recipe(bundle), assignment, context, surroundings)


def _evaluate(context, bundle, task):
    return evaluate_checkpoint(load_recipe(bundle), task, context, _ignore)


def _predict(context, bundle, task, out):
    return predict_checkpoint(load_recipe(bundle), task, out, "part", context, _ignore)


def _ignore(**fields):
    pass
