"""Timing contenders in turn, and measuring a process's peak memory."""

import ctypes
import gc
import platform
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


class Rounds(dict[str, list[float]]):
    """Each contender's result in each round."""

    def median(self, name: str) -> float:
        return statistics.median(self[name])

    def figures(self) -> dict[str, object]:
        return {name: {"median": self.median(name), "rounds": values} for name, values in self.items()}

    def report(
        self, what: str, ours: str, peer: str, target: float | None, unit: str = "s", *, at_least: bool = False
    ) -> None:
        """The ratio of the medians, and the least and the greatest ratio within one round."""
        ratios = [one / other for one, other in zip(self[ours], self[peer], strict=True)]
        report(what, self.median(ours), self.median(peer), peer, target, unit, at_least=at_least)
        print(f"    by round: {min(ratios):.2f} to {max(ratios):.2f}, mean {statistics.mean(ratios):.3f}", flush=True)


def take_turns(contenders: Mapping[str, Callable[[], float]], rounds: int = ROUNDS, *, warm_up: bool = True) -> Rounds:
    """So that a slow spell of the machine falls on all of them."""
    results = Rounds({name: [] for name in contenders})
    for _ in range(rounds + warm_up):
        for name, measure in contenders.items():
            gc.collect()
            results[name].append(measure())
    for name, values in results.items():
        del values[:warm_up]
        print(f"    {name}: {' '.join(f'{value:.3f}' for value in values)}", flush=True)
    return results


def hold_the_heap_steady() -> None:
    """glibc gives the top of its heap back and takes it again, and those page faults slow either loop by chance."""
    if platform.libc_ver()[0] == "glibc":
        for trim_or_mmap_threshold, size in ((-1, 2**30), (-3, 2**25)):
            ctypes.CDLL(None).mallopt(trim_or_mmap_threshold, size)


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
