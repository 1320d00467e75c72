"""Time and memory of evaluation and prediction as the data grows tenfold, and of resuming a stream."""

import importlib
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measuring import extra_memory, take_turns, timed
from keepbest.executors import calls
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
        for what in ("evaluate", "predict a split", "predict Parquet"):
            overrides = {"params.scored": count, "batch_size": 512, "cpus_per_worker": 1}
            out = str(folder / f"{what} {count}")
            seconds, extra = on_ranks(1, _measure, what, project.storage, overrides, source.uri, out)[0]
            print(f"{what}, {count:,} examples: {seconds:.1f} s, {extra / 1e6:.0f} MB extra", flush=True)


def _write_input(file: Path, count: int) -> Location:
    pixels = np.random.default_rng(0).random(50_000 * WIDTH, np.float32)
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(pixels, WIDTH)})
    with pq.ParquetWriter(file, table.schema, use_dictionary=False) as writer:
        for _ in range(count // len(table)):
            writer.write_table(table)
    return Location(str(file))


def _measure(context: Any, what: str, storage: str, overrides: Any, source: str, out: str) -> tuple[float, int]:
    importlib.import_module("keepbest.jobs.predict")  # So that imports do not count as memory.
    seconds = []

    def work() -> None:
        if what == "evaluate":
            calls.evaluate_here("toy", storage, overrides)
        else:
            calls.predict_here("toy", out, storage, overrides, None, source if "Parquet" in what else None)

    extra = extra_memory(lambda: seconds.append(timed(work)))
    return seconds[0], extra


STREAM = """
    class Lines(torch.utils.data.IterableDataset):
        def __init__(self): self.offset = 0
        def __iter__(self):
            with open(os.environ["LINES"], "rb") as file:
                file.seek(self.offset)
                for line in file:
                    self.offset += len(line)
                    yield np.array(line.split(), np.float32)
        def state_dict(self): return {"offset": self.offset}
        def load_state_dict(self, state): self.offset = state["offset"]
    class Replayed(torch.utils.data.IterableDataset):
        def __iter__(self): return iter(Variant.Lines())
    def dataset(self, split): return self.KIND()
    def train_step(self, batch): self.model(batch)
"""


def resume(folder: Path) -> None:
    """A whole call that resumes a run on a text file, takes one step and saves it."""
    np.savetxt(file := folder / "lines.txt", np.random.default_rng(0).random((1_020_000, 8)), "%.3f")
    os.environ["LINES"] = str(file)
    project = Project(folder / "project", folder / "store")

    def resumer(kind: str, examples: int) -> Callable[[], float]:
        given = {"run": f"{kind}-{examples}", "recipe": project.add(STREAM.replace("KIND", kind)), "epochs": None}
        given |= {"batch_size": 1000, "checkpoint__metric": None, "checkpoint__mode": None}
        steps = itertools.count(examples // 1000)
        project.train(steps=next(steps), **given)
        return lambda: timed(lambda: project.train(steps=next(steps), **given))

    cases = [(kind, examples) for kind in ("Lines", "Replayed") for examples in (1000, 1_000_000)]
    found = take_turns({f"{kind} {examples}": resumer(kind, examples) for kind, examples in cases})
    for kind, what, target in (("Lines", "with a state", 1.2), ("Replayed", "without one", None)):
        found.report(f"resuming a stream {what}", f"{kind} 1000000", f"{kind} 1000", target)
