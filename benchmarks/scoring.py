"""A whole evaluation, intervals included, against a bare loop that computes the score alone."""

import importlib
import os
import statistics
import time
from pathlib import Path
from typing import Any

import psutil
import torch

import keepbest
from benchmarks import scored
from benchmarks.measuring import extra_memory, report
from keepbest.executors import calls
from tests.support.ranks import on_ranks

# By recipe: the examples, the batch, and the target for CPU time.
WORK = {
    "Masks": (600, 8, 3),
    "Logits": (600, 8, 3),
    "PaddedLogits": (600, 8, 3),
    "Bleu": (1000, 32, 3),
    "Auroc": (1_000_000, 512, 6),
}
ROUNDS = 3


def scoring(folder: Path) -> None:
    for name in os.environ.get("RECIPES", " ".join(WORK)).split():
        whole, batch, target = WORK[name]
        config = {"experiment": name, "run": "first", "recipe": f"{scored.__file__}:{name}", "storage": str(folder)}
        keepbest.train(
            config | {"seed": 0, "steps": 1, "batch_size": 8, "device": "cpu", "validation": {"every_steps": 1}}
        )
        for size in (whole, whole // 10):
            rounds = [
                [on_ranks(1, _measure, work, name, str(folder), size, batch)[0] for work in (_evaluate, _bare)]
                for _ in range(ROUNDS)
            ]
            ours, bare = ([*map(statistics.median, zip(*side, strict=True))] for side in zip(*rounds, strict=True))
            assert abs(ours[3] - bare[3]) <= 1e-4 * bare[3], "The two scores differ."
            is_whole = size == whole
            report(f"{name}, {size:,}: CPU", ours[0], bare[0], "bare", target if is_whole else None)
            report("    peak memory", ours[1] / 1e6, bare[1] / 1e6, "bare", 1.5 if is_whole else None, "MB")
            print(f"    of which above the start: {ours[2] / 1e6:.0f} MB, and {bare[2] / 1e6:.0f} MB", flush=True)


def _measure(context: Any, work: Any, *arguments: Any) -> tuple[float, int, int, float]:
    """In a process of its own, on one thread, with the libraries imported."""
    importlib.import_module("torchmetrics.text")
    scores, began, before = [], time.process_time(), psutil.Process().memory_info().rss
    extra = extra_memory(lambda: scores.append(work(*arguments)))
    return time.process_time() - began, before + extra, extra, scores[0]


def _evaluate(name: str, storage: str, size: int, batch: int) -> float:
    overrides = {"params.size": size, "batch_size": batch, "cpus_per_worker": 1, "device": "cpu"}
    result = calls.evaluate_here(f"{name}/first@latest", storage, overrides, force=True)
    assert result["intervals"]["test_m"], result["reasons"]
    return float(result["metrics"]["test_m"])


@torch.no_grad()
def _bare(name: str, storage: str, size: int, batch: int) -> float:
    recipe = getattr(scored, name)()
    recipe.params, recipe.model = recipe.Params(size=size), recipe.network().eval()
    recipe.model.load_state_dict(keepbest.resolve(f"{name}/first@latest", storage).state_dict("model"))
    metric = recipe.metrics("test")["m"]
    for examples in torch.utils.data.DataLoader(recipe.dataset("test"), batch, collate_fn=recipe.collate):
        metric.update(*recipe.eval_step(examples)["m"])
    return float(metric.compute())
