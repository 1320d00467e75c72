"""Failed checks, the counts of what was done, and the final table."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

_COLUMNS = ("kills", "pauses", "takeovers", "store faults", "rounds", "commits", "seconds", "CPU seconds")


class BrokenPromiseError(Exception):
    """A check has failed."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise BrokenPromiseError(complaint)


class Cell(NamedTuple):
    """A row of the table."""

    path: str
    store: str
    workload: str


class Tally:
    def __init__(self) -> None:
        self.counts = defaultdict[Cell, Counter[str]](Counter)
        self.landings = Counter[tuple[str, str, str]]()  # By path, victim and moment.
        self.failures: dict[Cell, str] = {}

    def show(self) -> None:
        rows = [
            (*cell, *(counts[name] for name in _COLUMNS), "FAILED" if cell in self.failures else "passed")
            for cell, counts in self.counts.items()
        ]
        for path in dict.fromkeys(cell.path for cell in self.counts):
            total = sum((counts for cell, counts in self.counts.items() if cell.path == path), Counter[str]())
            rows.append((path, "all", "all", *(total[name] for name in _COLUMNS), ""))
        _show_table([(*Cell._fields, *_COLUMNS, "checks"), *rows])
        _show_table([("path", "victim", "moment", "kills"), *((*key, n) for key, n in sorted(self.landings.items()))])
        print()
        for cell, complaint in self.failures.items():
            print(f"FAILED: {', '.join(cell)}: {complaint.splitlines()[0]}")
        if not self.failures:
            print("PASSED: nothing lost, the same bits, no process left.")


def _show_table(rows: Sequence[Sequence[object]]) -> None:
    widths = [max(len(str(value)) for value in column) for column in zip(*rows, strict=True)]
    print()
    for row in rows:
        print("  ".join(f"{value:{width}}" for value, width in zip(row, widths, strict=True)).rstrip())
