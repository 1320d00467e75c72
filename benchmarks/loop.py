"""The training loop: beside a bare DDP loop, and over 100,000 steps."""

import collections
import itertools
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import keepbest
from benchmarks.measuring import ROUNDS, Rounds, report, timed
from keepbest.store.location import Location
from tests.support.projects import Project

STEPS, TURN, BATCH = 600, 20, 64


def small_cnn() -> nn.Module:
    block = [nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*block, nn.Flatten(), nn.Linear(800, 10))


class OwnDataset(TensorDataset):
    """keepbest cannot know what a class of the user's does, so it fetches by example and watches for randomness."""


def images(own: bool) -> TensorDataset:
    kind = OwnDataset if own else TensorDataset
    return kind(torch.rand(STEPS * BATCH, 1, 28, 28), torch.randint(10, (STEPS * BATCH,)))


def step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Any) -> torch.Tensor:
    loss = F.cross_entropy(model(batch[0]), batch[1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def in_turns(
    run: keepbest.Run, ours: Callable[[], object], bare: Callable[[], object], count: int
) -> list[tuple[float, float]]:
    """The seconds that each loop took for each turn but the first."""
    # What keepbest does by the clock must not come due during the other loop's turns, at keepbest's expense.
    away, turns = 0.0, []
    run._pacer._clock = lambda: time.monotonic() - away  # type: ignore[attr-defined]
    for _ in range(count):
        turns.append((timed(ours), timed(bare)))
        away += turns[-1][1]
    return turns[1:]


class SmallCNN(keepbest.Recipe):
    class Params(keepbest.Params):
        own_dataset: bool

    def setup(self, run: keepbest.Run) -> None:
        self.model = run.prepare(small_cnn())
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.rates = keepbest.State()

    def dataset(self, split: str) -> TensorDataset:
        return images(self.params.own_dataset)

    def train_step(self, batch: Any) -> dict[str, Any]:
        return {"loss": step(self.model, self.optimizer, batch)}

    def fit(self, run: keepbest.Run) -> None:
        """The two loops take turns in the same processes, since a shared machine's speed drifts by the second."""
        model, data = DistributedDataParallel(small_cnn()), images(self.params.own_dataset)
        optimizer = torch.optim.AdamW(model.parameters())
        loader = iter(DataLoader(data, BATCH // run.world_size, sampler=DistributedSampler(data)))
        batches = run.batches()

        def ours() -> None:
            for batch in itertools.islice(batches, TURN):
                run.log(self.train_step(batch))
                assert not run.validation_due and (not run.checkpoint_due or run.step == STEPS)

        def bare() -> None:
            for batch in itertools.islice(loader, TURN):
                step(model, optimizer, batch)

        turns = in_turns(run, ours, bare, STEPS // TURN)
        self.rates.ours, self.rates.bare = (TURN * len(turns) / sum(side) for side in zip(*turns, strict=True))


def steps_per_second(folder: Path) -> None:
    """Ours logs every step, writes its curves and listens for a stop. Neither saves while it is timed.

    Each round has new models, since two copies of one loop can differ by a few percent for as long as they live.
    """
    project = Project(folder / "project", folder / "store")
    (project.folder / "cnn.py").write_text("from benchmarks.loop import SmallCNN")
    settings = {"recipe": "cnn.py:SmallCNN", "workers": 2, "batch_size": BATCH, "epochs": 1, "checkpoint": None}
    for name, own in (("TensorDataset", False), ("OwnDataset", True)):
        found = Rounds(ours=[], bare=[])
        for seed in range(ROUNDS):
            project.train(run=f"{name}-{seed}", seed=seed, params__own_dataset=own, **settings)
            for side, rate in project.weights(f"{name}-{seed}", "rates").items():
                found[side].append(rate)
        found.report(f"small CNN, 2 workers, {name}", "ours", "bare", 0.97, "steps/s", at_least=True)


def long_run(folder: Path) -> None:
    """100,000 tiny steps and 200 checkpoints, followed live into MLflow."""
    from keepbest.tracking.mlflow.client import Mlflow
    from keepbest.tracking.mlflow.runs import RunMirror

    project = Project(folder / "project", folder / "store")
    recipe = project.add("""
    def setup(self, run): self.model = run.prepare(nn.Linear(8, 3))
    def setup_training(self, run): pass
    def train_step(self, batch): return {"loss": self.model(batch["x"]).sum()}
""")
    mirror, reads, read = RunMirror(Mlflow(), project.plan().folder), collections.Counter[str](), Location.read

    def counting(file: Location) -> bytes:
        data = read(file)
        reads[file.uri] += 1
        return data

    settings = {"recipe": recipe, "epochs": None, "steps": 100_000, "batch_size": 2, "checkpoint__every_steps": 500}
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(project.train, forked=True, **settings)
        while not training.done():
            time.sleep(2)
            with mock.patch.object(Location, "read", counting):
                mirror.update()
    times = [point.time for point in training.result().history()["train_loss"]]
    rates = [1000 / (times[start + 999] - times[start]) for start in range(0, 100_000, 1000)]
    first, last = statistics.median(rates[:20]), statistics.median(rates[-20:])
    report("last 20,000 of 100,000 steps", last, first, "the first 20,000", None, "steps/s")
    history = [count for uri, count in reads.items() if "/journal/" in uri or "/curves/" in uri]
    print(f"following it took {sum(history)} reads of {len(history)} journal entries and curve segments")
