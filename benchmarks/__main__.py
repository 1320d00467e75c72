"""`python -m benchmarks [NAME...]`: measure keepbest beside its peers. Run it with nothing else running."""

import contextlib
import importlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

from tests.support.isolation import isolate

# By name: the function, and what it is given.
BENCHMARKS = {
    "pause": ("pausing.in_the_loop", ["folder"]),
    "folder": ("checkpoints.pause_and_folder", ["folder"]),
    "s3": ("checkpoints.s3", ["bucket"]),
    "memory-folder": ("checkpoints.memory", ["store"]),
    "memory-s3": ("checkpoints.memory", ["bucket"]),
    "frozen": ("checkpoints.frozen", ["folder"]),
    "growth-folder": ("checkpoints.growth", ["store"]),
    "growth-s3": ("checkpoints.growth", ["bucket"]),
    "fetch": ("fetching.fetch", []),
    "steps": ("loop.steps_per_second", ["folder"]),
    "steps-saving": ("saving_loop.steps_per_second", ["folder"]),
    "detached": ("detached.inline", ["folder"]),
    "detached-ray": ("detached.on_ray", ["folder"]),
    "state": ("state.save_costs", ["folder"]),
    "long-run": ("loop.long_run", ["folder"]),
    "resolve-folder": ("resolving.resolve_many", ["folder", "store"]),
    "resolve-s3": ("resolving.resolve_many", ["folder", "bucket"]),
    "streaming": ("streaming.stream", ["folder"]),
    "scoring": ("scoring.scoring", ["folder"]),
    "resume-stream": ("streaming.resume", ["folder"]),
    "large-start": ("starting.start", ["folder"]),
    "journal": ("upkeep.journal", ["folder"]),
    "ls": ("upkeep.listing", ["folder"]),
    "metrics": ("upkeep.many_metrics", ["folder"]),
    "printing": ("upkeep.printing", ["folder"]),
    "shared-base": ("upkeep.shared_base", ["folder"]),
    "year": ("upkeep.year", ["folder"]),
    "sweep": ("searching.sweep", ["folder"]),
    "dry-run": ("searching.dry_run", ["folder"]),
    "tune": ("searching.tune", ["folder"]),
    "average": ("searching.average", ["folder"]),
    "promotions": ("deciding.promotions", []),
    "inline": ("commands.inline", ["folder"]),
    "glued": ("commands.glued", ["folder"]),
    "first-step": ("first_step.first_step", ["folder"]),
    "second-job": ("commands.second_job", ["folder"]),
    "retrain": ("commands.retrain", ["folder"]),
}


def measure(name: str) -> None:
    target, needs = BENCHMARKS[name]
    module, function = target.split(".")
    print(f"\n== {name}", flush=True)
    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(temporary):
        os.environ["KEEPBEST_HOME"] = f"{temporary}/home"
        given = {"folder": Path(temporary), "store": f"{temporary}/other-store", "bucket": "s3://keepbest/bench"}
        run = getattr(importlib.import_module(f"benchmarks.{module}"), function)
        if "bucket" not in needs:
            run(*map(given.get, needs))
            return
        from tests.support.s3 import Servers

        with Servers(Path(temporary)) as servers:
            os.environ["AWS_ENDPOINT_URL"] = servers.url("minio")
            run(*map(given.get, needs))


def main() -> None:
    names = sys.argv[1:] or list(BENCHMARKS)
    if unknown := set(names) - set(BENCHMARKS):
        sys.exit(f"No benchmark is called {', '.join(unknown)}. There are: {', '.join(BENCHMARKS)}.")
    if any("bucket" in BENCHMARKS[name][1] for name in names) and not shutil.which("minio"):
        sys.exit("This needs minio on PATH; conda-forge has it as minio-server.")
    isolate()
    for name in names:
        measure(name)


if __name__ == "__main__":
    main()
