"""Starting and resuming on ten million examples, beside the start of a plain DataLoader."""

import itertools
import time
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from benchmarks.measuring import extra_memory, take_turns, timed
from tests.support.projects import Project

LARGE, TINY, BATCH = 10_000_000, 256, 32
KINDS = {"tensors": "a TensorDataset", "own": "a class that holds tensors", "names": "a class that holds file names"}
DATASETS = """
import torch

class Own:
    def __init__(self, x, y): self.x, self.y = x, y
    def __len__(self): return len(self.y)
    def __getitem__(self, index): return self.x[index], self.y[index]

class Named(Own):
    def __getitem__(self, index): return torch.full((8,), len(self.x[index]) / 20), self.y[index]

def make(kind, x, y): return {"tensors": torch.utils.data.TensorDataset, "own": Own, "names": Named}[kind](x, y)
"""
RECIPE = """
    def setup(self, run):
        from benchmarks.starting import CONTENTS
        from kinds import make
        self.splits = {split: make(*held) for split, held in CONTENTS.items()}  # So snapshots meet the data.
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

Content = tuple[str, Any, torch.Tensor]  # The kind of data set, its inputs and its labels.
CONTENTS: dict[str, Content] = {}  # By split. They are made ahead, since neither contender is timed on that.


def start(folder: Path) -> None:
    """keepbest's time is that of a whole job of one step, less that of the same job on a tiny data set."""
    for kind in KINDS:
        project = Project(folder / kind, folder / f"{kind}-store")
        (project.folder / "kinds.py").write_text(DATASETS)
        _compare(project, kind)


def _content(kind: str, size: int) -> Content:
    inputs = [f"images/{index}.jpg" for index in range(size)] if kind == "names" else torch.rand(size, 8)
    return kind, inputs, torch.randint(3, (size,))


def _compare(project: Project, kind: str) -> None:
    large, tiny, CONTENTS["val"] = (_content(kind, size) for size in (LARGE, TINY, TINY))
    recipe, numbers, runs, kinds = project.add(RECIPE), itertools.count(), dict[int, str](), dict[str, Any]()
    exec(DATASETS, kinds)

    def job(content: Content, steps: int) -> float:
        """With two steps, it resumes the run that took one."""
        CONTENTS["train"] = content
        if steps == 1:
            runs[id(content)] = f"run-{next(numbers)}"
        given = {"recipe": recipe, "run": runs[id(content)], "epochs": None, "steps": steps, "batch_size": BATCH}
        return timed(lambda: project.train(**given))

    def plain() -> float:
        """The iterator outlives the timing, since freeing its indices is no part of a start."""
        began = time.perf_counter()
        next(_batches := iter(DataLoader(kinds["make"](*large), BATCH, shuffle=True)))
        return time.perf_counter() - began

    found = take_turns(
        {
            "start": lambda: job(large, 1) - job(tiny, 1),
            "resume": lambda: job(large, 2) - job(tiny, 2),
            "DataLoader": plain,
        }
    )
    for what in ("start", "resume"):
        found.report(f"{what}, {KINDS[kind]}", what, "DataLoader", 2)
    ours, theirs = extra_memory(lambda: job(large, 1)), extra_memory(plain)
    print(f"extra memory at a start: {ours / 1e6:.0f} MB; DataLoader: {theirs / 1e6:.0f} MB", flush=True)
