"""Whole commands, beside each other and beside the same job glued by hand."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.measuring import take_turns, timed
from keepbest.executors.launch.running import keeping_workers, run_job
from keepbest.executors.ray.cluster import loopback_environment
from keepbest.planning.jobs import find_checkpoint, plan_evaluation
from keepbest.store.evaluations import read_evaluation
from keepbest.store.location import Location
from tests.support.commands import REPOSITORY, command, finish, start
from tests.support.ports import Ports

GLUED = Path(__file__).parent / "glued/digits.py"


def retrain(folder: Path) -> None:
    """A night with a champion to score, beside its training alone. Each has another seed, so nothing is reused."""
    config, seeds = REPOSITORY / "configs/digits.yaml", itertools.count()

    def timer(name: str) -> Callable[[], float]:
        return lambda: _timer(folder, "-m", "keepbest", name, config, f"seed={next(seeds)}")()

    timer("retrain")()
    found = take_turns({name: timer(name) for name in ("retrain", "train")}, 3, warm_up=False)
    found.report("a night", "retrain", "train", 1.4)


def glued(folder: Path) -> None:
    """Both use the same Prefect server and MLflow database, and each command starts a Ray of its own."""
    config = REPOSITORY / "configs/digits.yaml"
    ours = [("train", config, "epochs=10", "checkpoint.every_epochs=1"), ("evaluate", "digits@latest", "--force")]
    with Ports() as ports, servers(folder, ports.take(), ports.take()) as addresses:
        offline = loopback_environment(folder) | addresses
        steps = {
            "keepbest": [_timer(folder, "-m", "keepbest", *words) for words in ours],
            "glued by hand": [_timer(folder, GLUED, verb, **offline) for verb in ("train", "evaluate")],
        }
        contenders = {name: lambda both=both: sum(one() for one in both) for name, both in steps.items()}
        found = take_turns(contenders, 3, warm_up=False)
    found.report("train then evaluate", "keepbest", "glued by hand", 0.7)


def second_job(folder: Path) -> None:
    """What an evaluation on two started workers takes, beyond the scoring itself."""
    _timer(folder, "-m", "keepbest", "train", REPOSITORY / "configs/digits.yaml", "--inline")()
    checkpoint = find_checkpoint("digits@best", None)
    job = plan_evaluation(checkpoint, None, {"workers": 2}).but(force=True)

    def beyond() -> float:
        results: list[dict[str, Any]] = []
        whole = timed(lambda: results.append(run_job(job)))
        return whole - read_evaluation(checkpoint.run, Location(results[0]["folder"])).record.seconds

    with keeping_workers():
        print(f"the first job: {beyond():.1f} s")
        print(f"each later one: {take_turns({'later': beyond}, warm_up=False).median('later'):.2f} s (target 2)")


def inline(folder: Path) -> None:
    """How soon a mistake in a recipe shows."""
    assert command("init", folder / "mine").status == 0
    recipe = (folder / "mine/recipe.py").read_text()
    (folder / "mine/misshapen.py").write_text(recipe.replace("nn.Linear(64,", "nn.Linear(63,"))

    python = functools.partial(_timer, folder / "mine")
    train = ("-m", "keepbest", "train", "config.yaml", "workers=1")
    contenders = {
        "error": python(*train, "recipe=misshapen.py:Digits", "--inline", status=1),
        "importing torch": python("-c", "import torch, torch._dynamo"),
    }
    found = take_turns(contenders, 3)
    found.report("a shape error, inline", "error", "importing torch", 1.5)


def _timer(folder: Path, *arguments: object, status: int = 0, **environment: object) -> Callable[[], float]:
    def run() -> None:
        outcome = command(*arguments, program="python", cwd=folder, **environment)
        assert outcome.status == status and (not status or "shapes" in outcome.err), outcome.err

    return lambda: timed(run)


@contextlib.contextmanager
def servers(folder: Path, prefect: int, mlflow: int) -> Iterator[dict[str, str]]:
    process = start("up", "--prefect-port", prefect, "--mlflow-port", mlflow, cwd=folder)
    try:
        assert any("Ctrl-C" in line for line in process.stdout), finish(process).err
        yield command("env", "--json").json
    finally:
        process.terminate()
        process.wait(90)
