"""A sweep beside one `train` and beside Ray Tune; planning a large one; and the memory that an average takes."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.measuring import extra_memory, report, take_turns, timed
from keepbest.executors import calls
from keepbest.executors.ray.cluster import loopback_environment
from tests.support.commands import REPOSITORY, command, finish, start
from tests.support.projects import Project


def sweep(folder: Path, *, beside_tune: bool = False) -> None:
    """The digits config's 12 trials on 2 workers. The databases are there already."""
    config, results = REPOSITORY / "configs/digits.yaml", []

    def ours(verb: str) -> float:
        words = [verb, config, f"experiment=e{len(results)}", "--json"]
        return timed(lambda: results.append(command(*words, cwd=folder).json))

    def with_tune() -> None:
        (folder / "trials.json").write_text(json.dumps([one["values"] for one in results[-1]["trials"]]))
        script, offline = Path(__file__).parent / "glued/tune.py", loopback_environment(folder)
        outcome = finish(start(script, "trials.json", program="python", cwd=folder, **offline), 1800)
        assert outcome.status == 0, outcome.err

    ours("train")
    contenders = {"train": lambda: ours("train"), "sweep": lambda: ours("sweep"), "Ray Tune": lambda: timed(with_tune)}
    peer, target = ("Ray Tune", 0.5) if beside_tune else ("train", 2.5)
    found = take_turns({name: contenders[name] for name in ("sweep", peer)}, 3, warm_up=False)
    assert all(result["links"]["mlflow"] for result in results), "MLflow did not catch up"
    found.report("12 trials", "sweep", peer, target)


def tune(folder: Path) -> None:
    sweep(folder, beside_tune=True)


def dry_run(folder: Path) -> None:
    """The call behind `sweep --dry-run`. Starting Python and importing torch would hide how it grows."""
    project = Project(folder / "project", folder / "store")

    def rates(count: int) -> list[float]:
        return [(number + 1) / 10_000 for number in range(count)]

    designs: dict[str, Callable[[int], dict[str, Any]]] = {
        "a grid of two keys": lambda count: {"space": {"params.lr": rates(count // 20), "seed": [*range(20)]}},
        "a grid of one key": lambda count: {"space": {"params.lr": rates(count)}},
        "random, from a range": lambda count: {
            "space": {"params.lr": {"low": 1e-4, "high": 1.0, "log": True}},
            "search": "random",
            "trials": count,
        },
        "random, half of a grid": lambda count: {
            "space": {"params.lr": rates(count // 10), "seed": [*range(20)]},
            "search": "random",
            "trials": count,
        },
        "random, half of one list": lambda count: {
            "space": {"params.lr": rates(2 * count)},
            "search": "random",
            "trials": count,
        },
    }

    def listed(design: dict[str, Any]) -> float:
        return timed(lambda: calls.list_trials(project.config, {"storage": project.storage, "sweep": design}))

    for what, design in designs.items():
        found = take_turns({f"{count:,} settings": functools.partial(listed, design(count)) for count in (2000, 200)})
        found.report(f"{what}, 2,000 settings", "2,000 settings", "200 settings", 12)


def average(folder: Path) -> None:
    project = Project(folder / "project", folder / "store")
    recipe = project.add("""
    def setup(self, run):
        super().setup(run)
        self.large = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(48)))
    def train_step(self, batch):
        for weight in self.large.parameters(): weight.data.add_(1e-3)
        return super().train_step(batch)
""")
    project.train(
        recipe=recipe, epochs=None, steps=6, checkpoint={"every_steps": 1, "keep_last": None, "background": False}
    )
    for count in (2, 6):
        peak = extra_memory(lambda count=count: project.average(f"toy@top={count}", out=f"soups/{count}"))
        report(f"memory to average {count}", peak / 1e6, 48 * 2048 * 2048 * 4 / 1e6, "one model", None, "MB")
