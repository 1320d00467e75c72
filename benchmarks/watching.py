"""What it costs to see inside a run: a whole job, beside the same job on the last commit that logged only numbers."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.commands import checked_out
from benchmarks.measuring import report

BEFORE = "697121c51f725d51b7494100bdf97b1ce60e7a6d"
ROUNDS, TURNS, TURN_SECONDS = 15, 100, 0.2
WARM_STEPS = 1200  # By then the first pictures have reached MLflow, so what is imported for them is not timed.
# Otherwise glibc gives each step's memory back or keeps it by the luck of the heap, and a side's speed with it.
STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}

RECIPE = """
import os, torch, keepbest
from benchmarks.loop import images, small_cnn, step

class Watched(keepbest.Recipe):
    def setup(self, run):
        self.model = run.prepare(small_cnn())
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.counter = os.open(os.environ["COUNTER"], os.O_WRONLY)

    def dataset(self, split):
        return images(own=False)

    def train_step(self, batch):
        values = {"loss": step(self.model, self.optimizer, batch)}
        if self.run.step % 500 == 0 and hasattr(keepbest, "Image"):
            values["text"], values["grid"] = "word " * 200, keepbest.Image(batch[0])
            values["weights"] = keepbest.Histogram(self.optimizer.param_groups[0]["params"][-2])
        if self.run.rank == 0:
            os.pwrite(self.counter, self.run.step.to_bytes(8), 0)
        return values
"""
JOB = """
import sys, keepbest
from keepbest.store.location import open_storage
from keepbest.tracking.mlflow.publisher import Publisher

assert hasattr(keepbest, "Image") == (sys.argv[1] == "now")
if sys.argv[1] == "now":
    from keepbest.results.tensorboard.view import View
    View.set_up(open_storage(), "board")
with Publisher() as mlflow:
    assert mlflow.check() is None
    mlflow.follow(open_storage() / "cnn/runs" / sys.argv[2])
    size = {"workers": 2, "device": "cpu", "batch_size": 64, "steps": 10**6, "checkpoint": {"every_steps": 10**6}}
    keepbest.train({"experiment": "cnn", "run": sys.argv[2], "recipe": "cnn.py:Watched", "seed": 0, **size})
"""


class Job:
    """It stands still, with all its processes, except during its turns."""

    def __init__(self, process: psutil.Popen, counter: Path) -> None:
        self._counter, self.steps, self.seconds = counter, 0, 0.0
        while self._step() < WARM_STEPS:
            assert process.poll() is None, counter.with_name("log").read_text()
            time.sleep(0.1)
        self.processes = [process, *process.children(recursive=True)]
        self._each("suspend")

    def take_turn(self) -> None:
        step, began = self._step(), time.perf_counter()
        self._each("resume")
        time.sleep(TURN_SECONDS)
        self._each("suspend")
        self.seconds += time.perf_counter() - began
        self.steps += self._step() - step

    def _step(self) -> int:
        return int.from_bytes(self._counter.read_bytes())

    def _each(self, action: str) -> None:
        for process in self.processes:
            with contextlib.suppress(psutil.NoSuchProcess):  # MLflow starts some that end at once.
                getattr(process, action)()


@contextlib.contextmanager
def started(folder: Path, side: str, run: str, path: list[Path]) -> Iterator[Job]:
    (counter := folder / f"{side}-{run}").touch()
    given = {"COUNTER": counter, "KEEPBEST_HOME": folder / side, "PYTHONPATH": os.pathsep.join(map(str, path))}
    environment = os.environ | STEADY_HEAP | {name: str(value) for name, value in given.items()}
    with (folder / "log").open("a") as log:
        process = psutil.Popen([sys.executable, "-c", JOB, side, run], env=environment, stdout=log, stderr=log)
    try:
        yield Job(process, counter)
        assert process.poll() is None, (folder / "log").read_text()
    finally:
        for one in [*process.children(recursive=True), process] if process.poll() is None else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                one.kill()
        process.wait()


def steps_per_second(folder: Path) -> None:
    """Short turns cancel the machine's drift. What either job does by the clock comes twice as often for each step."""
    (folder / "cnn.py").write_text(RECIPE)
    paths = {"now": [Path(__file__).parents[1]], "before": [checked_out(BEFORE, folder / "earlier")]}
    rounds = []
    for number in range(ROUNDS):
        with contextlib.ExitStack() as stack:
            sides = sorted(paths, reverse=number % 2 == 1)
            jobs = {side: stack.enter_context(started(folder, side, f"r{number}", paths[side])) for side in sides}
            for job in [*jobs.values()] * TURNS:
                job.take_turn()
        now, before = (jobs[side].steps / jobs[side].seconds for side in paths)
        rounds.append((now / before, now, before))
        print(f"    {now:.1f} beside {before:.1f}", flush=True)
    assert list(folder.glob("board/cnn/*/events.*")) and list(folder.glob("now/store/cnn/runs/*/media/*.png"))
    # Rounds differ by far more than the sides do, so each side's own median could come from any spell of the machine.
    _, now, before = sorted(rounds)[ROUNDS // 2]
    report("with all that is logged and shown", now, before, "before", 0.99, "steps/s", at_least=True)
    print(f"    by round: {min(rounds)[0]:.3f} to {max(rounds)[0]:.3f}", flush=True)
