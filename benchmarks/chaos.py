"""Kill a worker, the driver or the flow at random moments, and compare the end with an unbroken run."""

import argparse
import collections
import contextlib
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.buckets import Servers
from tests.support.commands import eventually, finish, start
from tests.support.isolation import isolate
from tests.support.projects import Project, same_weights
from tests.support.stores import unreferenced_files
from tests.support.views import family, living, named

VICTIMS = {"worker": "RayTrainWorker", "driver": "keepbest.launch.driver", "flow": "keepbest train"}


def torment(project: Project, kills: int, generator: random.Random, tally: collections.Counter[str]) -> bool:
    settings = {"workers": 2, "epochs": 8 * kills, "retries": kills, "checkpoint.every_steps": 3}
    arguments = ["train", project.config, "--storage", project.storage, *(f"{k}={v}" for k, v in settings.items())]
    victims = generator.sample([*VICTIMS] * kills, 3 * kills)[:kills]
    flow = None
    for victim in victims:
        before = run.state.attempt if (run := project.run()) else 0
        flow = flow or start(*arguments, TOY_STEP_SECONDS=0.04)
        early = generator.random() < 0.25
        if not early:
            wait_for_training(project, flow, before)
        eventually(lambda: named(family(flow.pid), VICTIMS[victim]))  # noqa: B023
        time.sleep(generator.uniform(0, 3 if victim == "worker" or not early else 12))
        processes = family(flow.pid)
        generator.choice(eventually(lambda: named(family(flow.pid), VICTIMS[victim]))).kill()  # noqa: B023
        if victim != "worker":
            finish(flow)
            eventually(lambda: not living(processes), 60, "the job's processes to end")  # noqa: B023
            flow = None
        else:
            eventually(lambda: not named(living(processes), VICTIMS["worker"]), 60, "the other worker to end")  # noqa: B023
        run = project.run()
        assert not (flow is None and run and any(found.verify() for found in run.checkpoints)), (
            "a checkpoint is damaged"
        )
        tally[victim] += 1
        tally["while starting"] += early
        print(
            f"  killed the {victim}{' while starting' * early}; step {run.state.step if run else 0} is saved",
            flush=True,
        )

    if flow is not None:
        flow.terminate()
        finish(flow)
    outcome = finish(start(*arguments), 900)
    assert outcome.status == 0, outcome.err
    run, unbroken = project.run(), project.train(run="unbroken", **settings)
    checks = {
        "bit-identical weights": same_weights(project.weights(), project.weights("unbroken")),
        "the same best": (run.best.saved.step, run.best.saved.metrics)
        == (unbroken.best.saved.step, unbroken.best.saved.metrics),
        "every step logged once": [p[:2] for p in run.history()["train_loss"]]
        == [p[:2] for p in unbroken.history()["train_loss"]],
        "no damaged checkpoint": not run.state.damaged,
        "no leftover file": not unreferenced_files(run),
    }
    print(f"  {run.state.step} steps in {run.state.attempt} attempts:", checks, flush=True)
    return all(checks.values())


def wait_for_training(project: Project, flow: subprocess.Popen[str], attempts_before: int) -> None:
    def training() -> bool:
        assert flow.poll() is None, finish(flow).err
        return bool((run := project.run()) and run.state.attempt > attempts_before)

    eventually(training, 300, "training to start")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=15, help="on each store")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not shutil.which("minio"):
        sys.exit("This needs minio on PATH; conda-forge has it as minio-server.")
    isolate()
    generator, tally, passed = random.Random(options.seed), collections.Counter[str](), True
    with tempfile.TemporaryDirectory() as name, Servers(folder := Path(name)) as servers:
        os.environ.update(KEEPBEST_HOME=str(folder / "home"), AWS_ENDPOINT_URL=servers.url("minio"))
        try:
            for label, storage in (("folder", folder / "store"), ("MinIO", "s3://keepbest/chaos")):
                print(label, flush=True)
                passed &= torment(Project(folder / label, storage), options.kills, generator, tally)
        finally:
            for process in named(psutil.Process().children(), VICTIMS["flow"]):
                with contextlib.suppress(psutil.Error):
                    process.kill()
    print(dict(tally), "PASSED" if passed else "FAILED")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
