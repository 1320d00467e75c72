"""Where an attempt's time went, and what held it up."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from keepbest.config.schema import Config

# "start" is the wait for the attempt's first batch, and "epoch" for that of a later epoch. "store" is part of a save.
Activity = Literal["start", "epoch", "batch", "validation", "saving", "store"]

_LEAST_SECONDS = 5
_SHARES = {"data": 0.25, "validation": 0.35, "saving": 0.15}  # Beyond these, an activity is worth a word.
_BUSY_PERCENT = 90


@dataclass
class Timings:
    """One worker's."""

    seconds: dict[Activity, float] = field(default_factory=lambda: defaultdict(float))
    counts: Counter[Activity] = field(default_factory=Counter)
    data: float = 0  # The waits for all batches together.
    total: float = 0  # This and the rest are known once the attempt has ended.
    cpu: float = 0  # How busy its node was, in percent.
    remedy: str = ""  # Its feed's, for batches that come slowly.

    @contextlib.contextmanager
    def of(self, activity: Activity) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[activity] += time.perf_counter() - began

    def waited(self, activity: Activity, seconds: float) -> None:
        self.seconds[activity] += seconds
        self.counts[activity] += 1
        self.data += seconds


def division(workers: Sequence[Timings]) -> dict[str, float]:
    """Rank 0's time. Where another waited longer for data, rank 0 waited for that one while it seemed to compute."""
    first = workers[0]
    spent = {
        "data": max(worker.data for worker in workers),
        "validation": first.seconds["validation"],
        "saving": first.seconds["saving"] + first.seconds["store"],
    }
    return spent | {"compute": max(first.total - sum(spent.values()), 0)}


def is_much(activity: str, seconds: float, total: float) -> bool:
    return seconds > max(_SHARES[activity] * total, _LEAST_SECONDS)


def advice(workers: Sequence[Timings], config: Config) -> tuple[str, ...]:
    spent = division(workers)
    causes = {
        "data": _about_data(workers),
        "validation": _about_validation(workers[0]),
        "saving": _about_saving(workers[0], config),
    }
    return tuple(cause for activity, cause in causes.items() if is_much(activity, spent[activity], workers[0].total))


def _about_data(workers: Sequence[Timings]) -> str:
    rank = max(range(len(workers)), key=lambda rank: workers[rank].data)
    slowest, seconds, counts = workers[rank], workers[rank].seconds, workers[rank].counts
    usual = min((seconds[kind] / count for kind in ("epoch", "batch") if (count := counts[kind])), default=0)
    if seconds["start"] - usual > slowest.data / 2:
        return (
            f"The first batch took {seconds['start']:.0f} s, and the others came quickly. Such a wait comes once at "
            "each start, as when a resume reads a stream up to its place."
        )
    if seconds["epoch"] - usual * counts["epoch"] > slowest.data / 2:
        return (
            f"The first batch of each epoch took {seconds['epoch'] / counts['epoch']:.2g} s, and the others came "
            "quickly. Make the epochs longer, or do less as one begins, such as filling a buffer."
        )
    if slowest.data > 2 * min(worker.data for worker in workers):
        return (
            f"Worker {rank} waited for data far longer than another did, and held all of them up. Look at its share "
            "of the data, and at its node's disk and network."
        )
    if slowest.cpu >= _BUSY_PERCENT:
        return (
            f"Batches came slowly while the cores were {slowest.cpu:.0f}% busy, so more loaders would not help. "
            "Decode and tokenize ahead of time, or use a machine with more cores."
        )
    return f"Batches came slowly. {slowest.remedy}"


def _about_validation(first: Timings) -> str:
    seconds, count = first.seconds["validation"], first.counts["validation"]
    if count <= 1:
        return f"The one validation took {seconds:.0f} s. Use a smaller split, or a quicker eval_step."
    return (
        f"{count:,} validations took {seconds / count:.2g} s each. Validate less often (validation.every_steps), or on "
        "other workers (validation.detached)."
    )


def _about_saving(first: Timings, config: Config) -> str:
    seconds, count = first.seconds, max(first.counts["saving"], 1)
    fewer = "Validate less often, since each validated step is saved" if first.counts["validation"] >= count else ""
    fewer = fewer or "Save less often (checkpoint.every_steps)"
    if not config.checkpoint.background:
        return "Training stood still while each checkpoint was written. Set checkpoint.background=true."
    if seconds["store"] > seconds["saving"]:
        remedy = f"{fewer}, or use a faster store" if count > 1 else "Use a faster store"
        return f"Training waited {seconds['store']:.0f} s for the store to take its checkpoints. {remedy}."
    return (
        f"Checking the recipe's state and copying it aside took {seconds['saving'] / count:.2g} s for each save, so a "
        f"faster store would not help. {fewer if count > 1 else 'Keep less in its attributes'}."
    )
