"""All that a recipe's loop waits for in `run.save()`, beside `torch.distributed.checkpoint` in the same processes."""

import itertools
import shutil
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.utils.data import TensorDataset

import keepbest
from benchmarks.checkpoints import gpt2
from benchmarks.measuring import Rounds
from tests.support.projects import Project

ROUNDS = 11
_SIZES = {"0.6 GB": {"layers": 2, "vocabulary": 45_000}, "1.49 GB": {"layers": 12, "vocabulary": 50257}}


class Pausing(keepbest.Recipe):
    class Params(keepbest.Params):
        layers: int
        vocabulary: int
        folder: str

    def setup(self, run: keepbest.Run) -> None:
        self.model = run.prepare(gpt2(self.params.layers, self.params.vocabulary))
        self.optimizer = torch.optim.Adam(self.model.parameters(), fused=True)
        self.pauses = keepbest.State()

    def dataset(self, split: str) -> TensorDataset:
        return TensorDataset(torch.zeros(1000))

    def fit(self, run: keepbest.Run) -> None:
        """Every weight changes before each save, and each save is written before the next begins."""
        for parameter in self.model.parameters():
            parameter.grad = torch.full_like(parameter, 0.1)
        batches, found = run.batches(), Rounds(ours=[], peer=[])
        peer = self._peer(Path(self.params.folder))

        def ours() -> Callable[[], object]:
            run.save()
            return run._writer.wait  # type: ignore[attr-defined, no-any-return]

        for _ in itertools.islice(batches, ROUNDS + 1):
            for name, save in (("peer", peer), ("ours", ours)):
                self.optimizer.step()
                _meet()
                began = time.perf_counter()
                finish = save()
                _meet()  # The loop goes on when its slowest worker does.
                found[name].append(time.perf_counter() - began)
                finish()
        self.pauses.ours, self.pauses.peer = found["ours"][1:], found["peer"][1:]  # The first allocates the buffers.
        next(batches)
        run.save()

    def _peer(self, folder: Path) -> Callable[[], Callable[[], object]]:
        stager = DefaultStager(StagingOptions(False, False, use_async_staging=False, use_non_blocking_copy=False))
        group = dist.new_group(backend="gloo") if dist.is_initialized() else None

        def save() -> Callable[[], object]:
            state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
            with warnings.catch_warnings(action="ignore"):
                done: Any = dcp.async_save(state, checkpoint_id=folder, async_stager=stager, process_group=group)
            return lambda: (done.result(), _meet(), shutil.rmtree(folder, ignore_errors=True))

        return save


def _meet() -> None:
    if dist.is_initialized():
        dist.barrier()


def in_the_loop(folder: Path) -> None:
    project = Project(folder / "project", folder / "store")
    (project.folder / "pausing.py").write_text("from benchmarks.pausing import Pausing")
    checkpoint = {"keep_last": 1, "metric": None, "mode": None}
    for number, (size, workers) in enumerate((size, workers) for size in _SIZES for workers in (1, 2)):
        params = _SIZES[size] | {"folder": str(folder / "dcp")}
        project.train(
            recipe="pausing.py:Pausing", run=f"r{number}", workers=workers, checkpoint=checkpoint, params=params
        )
        Rounds(project.weights(f"r{number}", "pauses")).report(f"{size} on {workers} worker(s)", "ours", "peer", 1.0)
        shutil.rmtree(folder / "store")
