"""The training loop: beside a bare DDP loop, and over 100,000 steps."""

import collections
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from benchmarks.cnn import BATCH
from benchmarks.measuring import Rounds, report
from keepbest.store.location import Location
from tests.support.projects import Project

ROUNDS = 15


def steps_per_second(folder: Path) -> None:
    """Ours logs every step, writes its curves and listens for a stop. Neither saves while it is timed.

    Each round has new models, since two copies of one loop can differ by a few percent for as long as they live.
    """
    project = Project(folder / "project", folder / "store")
    (project.folder / "cnn.py").write_text("from benchmarks.cnn import SmallCNN")
    settings = {"recipe": "cnn.py:SmallCNN", "workers": 2, "batch_size": BATCH, "epochs": 1, "checkpoint": None}
    for name, own in (("TensorDataset", False), ("OwnDataset", True)):
        found = Rounds(ours=[], bare=[])
        for seed in range(ROUNDS):
            project.train(run=f"{name}-{seed}", seed=seed, params__own_dataset=own, **settings)
            for side, rate in project.weights(f"{name}-{seed}", "rates").items():
                found[side].append(rate)
        found.report(f"small CNN, 2 workers, {name}", "ours", "bare", 0.98, "steps/s", at_least=True)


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
