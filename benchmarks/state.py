"""What a save costs where a recipe reaches much Python data or a large library, beside the same recipe without."""

import contextlib
import json
import logging
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

from benchmarks.measuring import ROUNDS, Rounds, extra_memory
from keepbest.checkpoint.encoding import Encoder
from keepbest.training.loop import TrainingRun
from tests.support.projects import Project

SAVES = 11
ROWS = '[{"id": n, "text": f"row {n}", "weight": n / 3} for n in range(1_000_000)]'
HOLDS = {
    "a plain recipe": "pass",
    "a large library on the path": "import large_library as found; self.held = found, found.m0.Block0()",
    "a million dicts on the recipe": f"self.rows = {ROWS}",
    "a State of a million dicts": f"self.kept = keepbest.State(rows={ROWS})",
}
RECIPE = """
    def setup(self, run):
        super().setup(run)
        self.count = 0
        {}
    def train_step(self, batch):
        self.count += 1
        return super().train_step(batch)
"""


def write_library(folder: Path) -> None:
    """As large as timm: 300 modules, 3,000 classes, 12,000 functions and a table of settings in each module."""
    (package := folder / "large_library").mkdir(parents=True)
    block = "class Block{0}(nn.Module):\n    def forward(self, x):\n        return x\n"
    function = "def model{0}(**options):\n" + "    options = dict(options, depth={0})\n" * 10 + "    return Block0()\n"
    for number in range(300):
        table = {f"model{n}": {"size": [3, 224, 224], "crop": 0.9} for n in range(40)}
        parts = [*map(block.format, range(10)), *map(function.format, range(40))]
        (package / f"m{number}.py").write_text(
            "\n".join(["from torch import nn", f"TABLE = {json.dumps(table)}", *parts])
        )
    (package / "__init__.py").write_text("".join(f"from . import m{number}\n" for number in range(300)))


def save_costs(folder: Path) -> None:
    """CPU seconds of all threads, from the start of a save until it is committed. The first save is shown apart."""
    write_library(folder / "libraries")
    sys.path.append(str(folder / "libraries"))
    logging.disable(logging.INFO)
    project, saves = Project(folder / "project", folder / "store"), Rounds()
    small, large = list(HOLDS)[:2], list(HOLDS)[2:]
    for number, name in enumerate(small * ROUNDS + large):  # The two that are compared take turns.
        costs, memory, encoded = {"_save": [], "validate": []}, [], []

        def measured(method, costs=costs, memory=memory):
            original = getattr(TrainingRun, method)

            def call(run):
                found, began = [], time.process_time()
                memory.append(extra_memory(lambda: (found.append(original(run)), run._writer.wait())))
                costs[method].append(time.process_time() - began)
                return found[0]

            return mock.patch.object(TrainingRun, method, call)

        def counted(encoder, value, path=(), encode=Encoder.encode, encoded=encoded):
            encoded += [1] * (path == ("rows",))
            return encode(encoder, value, path)

        counting = mock.patch.object(Encoder, "encode", counted) if "State" in name else contextlib.nullcontext()
        with measured("_save"), measured("validate"), counting:
            project.train(run=f"run{number}", recipe=project.add(RECIPE.format(HOLDS[name])), epochs=SAVES)
        saves.setdefault(name, []).append(statistics.median(costs["_save"][1:]))
        print(
            f"{name}: a save {saves[name][-1]:.3f} s (the first {costs['_save'][0]:.2f} s), a validation "
            f"{statistics.median(costs['validate'][1:]):.3f} s, "
            f"{statistics.median(memory[3::2]) / 1e6:.0f} MB more memory in a save"
            + (f", encoded {len(encoded)} time(s) in {SAVES} saves" if encoded else ""),
            flush=True,
        )
    saves.report("a save with a large library", "a large library on the path", "a plain recipe", 1.2)
    logging.disable(logging.NOTSET)
