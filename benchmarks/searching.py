"""A sweep beside one `train` and beside Ray Tune; and the memory that an average takes."""

import json
from pathlib import Path

from benchmarks.measuring import extra_memory, report, take_turns, timed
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
