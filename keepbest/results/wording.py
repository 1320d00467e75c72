"""Numbers as people read them, the same in the terminal, in Prefect and in the report."""

from collections.abc import Mapping, Sequence
from typing import Literal

CodeUsed = Literal["current", "stored"]  # The recipe as it is now or as it was named, or the copy that a run keeps.


def number(value: float | None, *, signed: bool = False) -> str:
    if value is None:
        return "not finite"
    style = ".4f" if value == 0 or 0.01 <= abs(value) < 1000 else ".4g"
    return format(value, ("+" if signed else "") + style)


def interval(bounds: Sequence[float] | None, *, signed: bool = False) -> str:
    return "none" if bounds is None else f"{number(bounds[0], signed=signed)} to {number(bounds[1], signed=signed)}"


def score_rows(
    metrics: Mapping[str, float | None], intervals: Mapping[str, Sequence[float] | None]
) -> list[tuple[str, str, str]]:
    return [(name, number(value), interval(intervals.get(name))) for name, value in metrics.items()]


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{max(seconds, 1):.0f} s"
