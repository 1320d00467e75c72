"""A detached validation beside an ordinary one. Steps and validations sleep, as a host does while its GPU works."""

import itertools
import json
import time
from pathlib import Path
from typing import Any

import torch

import keepbest
from benchmarks.measuring import take_turns, timed
from keepbest.store.location import Location
from keepbest.store.runs import read_run
from tests.support.commands import command

STEPS_BETWEEN, EXAMPLES, BATCH = 20, 400, 8


class Sleepy(keepbest.Recipe):
    class Params(keepbest.Params):
        seconds: float = 2  # Of one validation, and of the steps between two.

    def setup(self, run: keepbest.Run) -> None:
        self.model = run.prepare(torch.nn.Linear(8, 1))

    def setup_training(self, run: keepbest.Run) -> None:
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05)

    def dataset(self, split: str) -> Any:
        x = torch.randn(EXAMPLES, 9, generator=torch.Generator().manual_seed(len(split)))
        return torch.utils.data.TensorDataset(x[:, :8], x.sum(1))

    def train_step(self, batch: Any) -> dict[str, Any]:
        time.sleep(self.params.seconds / STEPS_BETWEEN)
        self.optimizer.zero_grad()
        (loss := self._losses(batch).mean()).backward()
        self.optimizer.step()
        return {"loss": loss}

    def eval_step(self, batch: Any) -> dict[str, Any]:
        time.sleep(self.params.seconds * len(batch[0]) / EXAMPLES)
        return {"loss": self._losses(batch)}

    def _losses(self, batch: Any) -> torch.Tensor:
        return (self.model(batch[0]).squeeze(1) - batch[1]) ** 2


def inline(folder: Path) -> None:
    _compare(folder, 15, 2, "--inline")


def on_ray(folder: Path) -> None:
    """For longer, since both ways spend some twenty seconds on starting Ray."""
    _compare(folder, 20, 4)


def _compare(folder: Path, validations: int, seconds: float, *options: str) -> None:
    config = {
        "experiment": "sleepy",
        "recipe": f"{__file__}:Sleepy",
        "params": {"seconds": seconds},
        "seed": 1,
        "steps": validations * STEPS_BETWEEN,
        "batch_size": BATCH,
        "checkpoint": {"every_steps": STEPS_BETWEEN, "metric": "val_loss", "mode": "min"},
    }
    (file := folder / "sleepy.yaml").write_text(json.dumps(config))
    numbers, results = itertools.count(), []

    def train(detached: str) -> None:
        name = f"run-{next(numbers)}"
        run = command("train", file, f"run={name}", f"validation.detached={detached}", "--json", *options).json
        history = read_run(Location(run["uri"])).history()["val_loss"]
        results.append((run["best"]["step"], run["best"]["metrics"], [point[:2] for point in history]))

    contenders = {"detached": lambda: timed(lambda: train("true")), "ordinary": lambda: timed(lambda: train("false"))}
    take_turns(contenders, 3, warm_up=False).report(f"{validations} validations", "detached", "ordinary", 0.65)
    assert all(result == results[0] for result in results) and len(results[0][2]) == validations, results
    print(f"All {len(results)} runs have the same {validations} scores, and their best at step {results[0][0]}.")
