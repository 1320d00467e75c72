"""A small CNN as a recipe that takes turns with a bare DDP loop.

It imports nothing of the tests, whose random generators would count as its data set's own.
"""

import itertools
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import keepbest
from benchmarks.measuring import hold_the_heap_steady, timed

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
        hold_the_heap_steady()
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
