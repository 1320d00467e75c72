"""Timing contenders in turn, and measuring a process's peak memory."""

import gc
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

ROUNDS = 5


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def medians(
    contenders: Mapping[str, Callable[[], float]], rounds: int = ROUNDS, *, warm_up: bool = True
) -> dict[str, float]:
    """They take turns, so that a slow spell of the machine falls on all of them."""
    results: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + warm_up):
        for name, measure in contenders.items():
            gc.collect()
            results[name].append(measure())
    for name, values in results.items():
        print(f"    {name}: {' '.join(f'{value:.3f}' for value in values[warm_up:])}", flush=True)
    return {name: statistics.median(values[warm_up:]) for name, values in results.items()}


def extra_memory(work: Callable[[], object]) -> int:
    """How far the resident memory of this process rises above where it stands. Linux only."""

    def status(field: str) -> int:
        return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


def report(
    what: str, ours: float, theirs: float, peer: str, target: float | None, unit: str = "s", *, at_least: bool = False
) -> None:
    ratio = ours / theirs
    met = target is not None and (ratio >= target if at_least else ratio <= target)
    verdict = "" if target is None else f" (target {target:g}: {'met' if met else 'MISSED'})"
    print(f"{what}: {ours:.4g} {unit}; {peer}: {theirs:.4g} {unit}; ratio {ratio:.3f}{verdict}", flush=True)
