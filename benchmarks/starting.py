"""Starting and resuming on ten million examples, beside the start of a plain DataLoader."""

import itertools
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.measuring import extra_memory, take_turns, timed
from tests.support.projects import Project

LARGE, TINY, BATCH = 10_000_000, 256, 32
RECIPE = """
    def setup(self, run):
        from benchmarks.starting import DATA
        self.splits = dict(DATA)  # As an attribute, the data is in every snapshot of the recipe.
        self.model = run.prepare(nn.Linear(8, 3))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
    def dataset(self, split): return self.splits[split]
    def train_step(self, batch):
        self.optimizer.zero_grad()
        self.eval_step(batch)["loss"].mean().backward()
        self.optimizer.step()
    def eval_step(self, batch):
        return {"loss": nn.functional.cross_entropy(self.model(batch[0]), batch[1], reduction="none")}
"""


class OwnClass:
    def __init__(self, x: torch.Tensor, y: torch.Tensor) -> None:
        self.x, self.y = x, y

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.x[index], self.y[index]


DATA: dict[str, OwnClass | TensorDataset] = {}  # Made ahead, since neither contender is timed on making its data.


def start(folder: Path) -> None:
    """keepbest's time is that of a whole job of one step, less that of the same job on a tiny data set."""
    for kind in (OwnClass, TensorDataset):
        _compare(Project(folder / kind.__name__, folder / f"{kind.__name__}-store"), kind)


def _compare(project: Project, kind: type[OwnClass | TensorDataset]) -> None:
    large, tiny, DATA["val"] = (kind(torch.rand(size, 8), torch.randint(3, (size,))) for size in (LARGE, TINY, TINY))
    recipe, numbers = project.add(RECIPE), itertools.count()
    names: dict[int, str] = {}

    def job(data: OwnClass | TensorDataset, steps: int) -> float:
        DATA["train"] = data
        if steps == 1:
            names[len(data)] = f"run-{next(numbers)}"
        given = {"recipe": recipe, "run": names[len(data)], "epochs": None, "steps": steps, "batch_size": BATCH}
        return timed(lambda: project.train(**given))

    def plain() -> None:
        next(iter(DataLoader(large, BATCH, shuffle=True)))

    found = take_turns(
        {
            "start": lambda: job(large, 1) - job(tiny, 1),
            "resume": lambda: job(large, 2) - job(tiny, 2),
            "DataLoader": lambda: timed(plain),
        }
    )
    for what in ("start", "resume"):
        found.report(f"{what}, {kind.__name__}", what, "DataLoader", 2)
    ours, theirs = extra_memory(lambda: job(large, 1)), extra_memory(plain)
    print(f"extra memory, {kind.__name__}: {ours / 1e6:.0f} MB; DataLoader: {theirs / 1e6:.0f} MB", flush=True)
