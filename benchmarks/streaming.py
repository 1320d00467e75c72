"""Time and memory of evaluation and prediction as the data grows tenfold."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measuring import extra_memory, timed
from keepbest.data.parquet import ParquetRows, list_parquet
from keepbest.evaluation.prediction import predict_checkpoint
from keepbest.evaluation.task import Task, evaluate_checkpoint
from keepbest.jobs.planning import find_checkpoint, plan_evaluation
from keepbest.recipes.inspection import load_recipe
from keepbest.store.location import Location
from tests.support.projects import Project
from tests.support.ranks import on_ranks

WIDTH = 256  # So an example is 1 kB, and a million of them are 1 GB.
RECIPE = f"""
    def setup(self, run): self.model = run.prepare(nn.Linear({WIDTH}, 3))
    def dataset(self, split):
        class Generated:
            def __len__(_): return self.params.scored
            def __getitem__(_, index): return {{"x": np.full({WIDTH}, index / 1e6, np.float32), "y": index % 3}}
        return Generated()
    def train_step(self, batch): pass
    def eval_step(self, batch):
        logits = self.model(batch["x"])
        loss = nn.functional.cross_entropy(logits, batch["y"], reduction="none")
        return {{"loss": loss, "accuracy": logits.argmax(1) == batch["y"]}}
"""


def stream(folder: Path) -> None:
    project = Project(folder / "project", folder / "store")
    project.train(recipe=project.add(RECIPE), epochs=1)
    for count in (100_000, 1_000_000):
        source = _write_input(folder / f"{count}.parquet", count)
        job = plan_evaluation(
            find_checkpoint("toy", project.storage), None, {"params.scored": count, "batch_size": 512}
        )
        for what in ("evaluate", "predict a split", "predict Parquet"):
            seconds, extra = on_ranks(1, _measure, what, job, source, Location(str(folder / f"{what} {count}")))[0]
            print(f"{what}, {count:,} examples: {seconds:.1f} s, {extra / 1e6:.0f} MB extra", flush=True)


def _write_input(file: Path, count: int) -> Location:
    pixels = np.random.default_rng(0).random(50_000 * WIDTH, np.float32)
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(pixels, WIDTH)})
    with pq.ParquetWriter(file, table.schema, use_dictionary=False) as writer:
        for _ in range(count // len(table)):
            writer.write_table(table)
    return Location(str(file))


def _measure(place: Any, what: str, job: Any, source: Location, out: Location) -> tuple[float, int]:
    recipe = load_recipe(job.bundle)
    task, seconds = Task.of(job, recipe), []

    def work() -> None:
        if what == "evaluate":
            evaluate_checkpoint(recipe, task, place, dict)
        else:
            rows = ParquetRows(list_parquet(source), 0, 1) if "Parquet" in what else None
            predict_checkpoint(recipe, task, out, "part", place, dict, rows)

    extra = extra_memory(lambda: seconds.append(timed(work)))
    return seconds[0], extra
