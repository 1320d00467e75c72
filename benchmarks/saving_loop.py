"""The training loop while it saves 0.5 GB every 30 seconds, beside a bare DDP loop that saves as often with DCP."""

import itertools
import shutil
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import keepbest
from benchmarks.cnn import BATCH, SmallCNN, images, small_cnn, step
from benchmarks.measuring import Rounds

SECONDS, ROUNDS, STRIDE = 30, 8, 50


def large_state() -> nn.Module:
    return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(30)))


def rate_after(save: Callable[[], object], steps: Iterator[Any], large: nn.Module, seconds: float) -> float:
    """One save, and then steps until the time is up. Every tensor changes first, so that all of it is written."""
    for weight in large.parameters():
        weight.data.add_(1e-3)
    dist.barrier()
    began, count, is_over = time.perf_counter(), 0, torch.zeros(1)
    save()
    while not is_over:
        count += sum(1 for _ in itertools.islice(steps, STRIDE))
        dist.broadcast(is_over.fill_(time.perf_counter() - began > seconds), 0)
    return count / (time.perf_counter() - began)


class Saving(SmallCNN):
    class Params(SmallCNN.Params):
        folder: str

    def setup(self, run: keepbest.Run) -> None:
        super().setup(run)
        self.large = run.prepare(large_state())  # Both sides save it from under DDP, and divide it between the ranks.

    def fit(self, run: keepbest.Run) -> None:
        """A first, shorter turn of each allocates its buffers, and leaves time for its files to be written.

        Each deletes the checkpoint before. The seed decides which goes first.
        """
        batches = run.batches()
        ours = (run.log(self.train_step(batch)) for batch in batches)
        next(ours)
        sides = {"ours": (run.save, ours), "bare": _bare(self.large, Path(self.params.folder), run.world_size)}
        for seconds in (SECONDS / 3, SECONDS):
            for name in sorted(sides, reverse=bool(run.seed % 2)):
                setattr(self.rates, name, rate_after(*sides[name], self.large, seconds))
        next(ours)
        run.save()


def _bare(large: nn.Module, folder: Path, workers: int) -> tuple[Callable[[], None], Iterator[Any]]:
    model, data = DistributedDataParallel(small_cnn()), images(own=True)
    optimizer = torch.optim.AdamW(model.parameters())
    loader = DataLoader(data, BATCH // workers, sampler=DistributedSampler(data))
    stager = DefaultStager(StagingOptions(False, False, use_async_staging=False, use_non_blocking_copy=False))
    group, numbers = dist.new_group(backend="gloo"), itertools.count()

    def save() -> None:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "large": large.state_dict()}
        number = next(numbers)
        with warnings.catch_warnings(action="ignore"):
            done: Any = dcp.async_save(
                state, checkpoint_id=folder / str(number), async_stager=stager, process_group=group
            )
        if dist.get_rank() == 0:
            done.add_done_callback(lambda _: shutil.rmtree(folder / str(number - 1), ignore_errors=True))

    return save, (step(model, optimizer, batch) for _ in itertools.count() for batch in loader)


def steps_per_second(folder: Path) -> None:
    """Each round has new models, since two copies of one loop can differ by a few percent for as long as they live."""
    from tests.support.projects import Project  # Here, or its random generators would count as the data set's own.

    project, found = Project(folder / "project", folder / "store"), Rounds(ours=[], bare=[])
    (project.folder / "cnn.py").write_text("from benchmarks.saving_loop import Saving")
    settings = {"recipe": "cnn.py:Saving", "workers": 2, "batch_size": BATCH, "epochs": 1000}
    checkpoint = {"keep_last": 1, "metric": None, "mode": None}
    for seed in range(ROUNDS):
        params = {"own_dataset": True, "folder": str(folder / f"store/dcp-{seed}")}
        project.train(seed=seed, checkpoint=checkpoint, params=params, **settings)
        for side, rate in project.weights(item="rates").items():
            found[side].append(rate)
        shutil.rmtree(folder / "store")
    found.report("small CNN, 2 workers, 0.5 GB every 30 s", "ours", "bare", 1.0, "steps/s", at_least=True)
