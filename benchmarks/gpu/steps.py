"""Steps a second in bf16 on one worker, beside a bare loop that pins its batches and never waits for the device."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import keepbest
from benchmarks.cnn import OwnDataset, in_turns, small_cnn
from benchmarks.gpu.part import Note
from benchmarks.measuring import ROUNDS, Rounds
from keepbest.system import devices
from tests.support.projects import Project

_WORDS, _CLASSES = 1000, 10


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        self.embedding, self.head = nn.Embedding(_WORDS, width), nn.Linear(width, _CLASSES)
        blocks = (nn.TransformerEncoderLayer(width, width // 64, 4 * width, **options) for _ in range(layers))
        self.blocks = nn.Sequential(*blocks)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.embedding(tokens)).mean(1))


def step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Any) -> torch.Tensor:
    with torch.autocast(batch[0].device.type, torch.bfloat16):
        loss = F.cross_entropy(model(batch[0]), batch[1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


class Race(keepbest.Recipe):
    class Params(keepbest.Params):
        batch: int
        turn: int  # In steps.
        layers: int = 0  # Of a transformer. Without any, the model is the small CNN.
        width: int = 0
        length: int = 0

    def setup(self, run: keepbest.Run) -> None:
        self.model = run.prepare(self.new_model())
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)
        self.found = keepbest.State()

    def new_model(self) -> nn.Module:
        return Transformer(self.params.width, self.params.layers) if self.params.layers else small_cnn()

    def dataset(self, split: str) -> OwnDataset:
        count, length = self.params.batch * (self.params.turn * (ROUNDS + 1) + 1), self.params.length
        inputs = torch.randint(_WORDS, (count, length)) if self.params.layers else torch.rand(count, 1, 28, 28)
        return OwnDataset(inputs, torch.randint(_CLASSES, (count,)))

    def train_step(self, batch: Any) -> dict[str, Any]:
        return {"loss": step(self.model, self.optimizer, batch)}

    def fit(self, run: keepbest.Run) -> None:
        """Ours logs every step, writes its curves and listens for a stop. Neither saves while it is timed."""
        ours = (run.log(self.train_step(batch)) for batch in run.batches())
        next(ours)  # The variables that a loop begins with count as the recipe's state, and those of the race must not.
        turns, peaks = self._race(run, {"keepbest": ours, "bare": self._bare(run)})
        rates = [[self.params.turn / seconds for seconds in side] for side in zip(*turns, strict=True)]
        self.found.rates, self.found.peaks = dict(zip(("keepbest", "bare"), rates, strict=True)), peaks

    def _race(
        self, run: keepbest.Run, loops: dict[str, Iterator[Any]]
    ) -> tuple[list[tuple[float, float]], dict[str, int]]:
        peaks: dict[str, int] = {}

        def turn(name: str) -> None:
            if on_gpu := devices.is_gpu(run.device):
                torch.cuda.reset_peak_memory_stats(run.device)
                before = torch.cuda.memory_allocated(run.device)
            if sum(1 for _ in itertools.islice(loops[name], self.params.turn)) != self.params.turn:
                raise RuntimeError(f"The {name} loop ran out of batches.")
            devices.wait(run.device)
            if on_gpu:
                peaks[name] = torch.cuda.max_memory_allocated(run.device) - before

        return in_turns(run, lambda: turn("keepbest"), lambda: turn("bare"), ROUNDS + 1), peaks

    def _bare(self, run: keepbest.Run) -> Iterator[torch.Tensor]:
        model = self.new_model().to(run.device)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        pinned = devices.is_gpu(run.device)
        for batch in DataLoader(self.dataset("train"), self.params.batch, shuffle=True, pin_memory=pinned):
            yield step(model, optimizer, [tensor.to(run.device, non_blocking=True) for tensor in batch])


# On a GPU, the CNN's speed is that of the host, and the transformer's that of the device.
_ON_A_GPU = {
    "small CNN": {"batch": 64, "turn": 200},
    "transformer": {"batch": 32, "turn": 15, "layers": 6, "width": 768, "length": 256},
}
_ON_THE_CPU = {
    "small CNN": {"batch": 8, "turn": 10},
    "transformer": {"batch": 2, "turn": 10, "layers": 1, "width": 64, "length": 8},
}


def steps(folder: Path, note: Note) -> None:
    project, on_gpu = Project(folder / "project", folder / "store"), bool(devices.count())
    (project.folder / "race.py").write_text("from benchmarks.gpu.steps import Race")
    settings = {"recipe": "race.py:Race", "device": "gpu" if on_gpu else "cpu", "workers": 1, "checkpoint": None}
    for number, (name, params) in enumerate((_ON_A_GPU if on_gpu else _ON_THE_CPU).items()):
        project.train(run=f"race-{number}", epochs=1, batch_size=params["batch"], params=params, **settings)
        found = project.weights(f"race-{number}", "found")
        rates = Rounds(found["rates"])
        rates.report(f"{name} in bf16", "keepbest", "bare", None, "steps/s")
        figures = {"steps_per_second": rates.figures(), "ratio": rates.median("keepbest") / rates.median("bare")}
        note(**{name: {"sizes": params, **figures, "extra_device_bytes": found["peaks"] or None}})
