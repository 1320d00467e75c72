"""Numbers as people read them, the same in the terminal, in Prefect and in the report."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from keepbest.errors import shortened
from keepbest.store.records import Overlap

# The recipe as it is now or as it was named; the copy that a run keeps; and for a champion, the code that its
# challenger was scored with, or its own copy with the data files that it was trained with.
CodeUsed = Literal["current", "stored", "challenger", "original"]
CODE_NAMES: dict[CodeUsed, str] = {
    "current": "the current recipe",
    "stored": "the copy of the recipe kept with its run",
    "challenger": "the challenger's recipe",
    "original": "its own recipe and data files as they were",
}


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


def key_and_value(name: str, value: Any, width: int) -> str:
    return f"{name}={shortened(json.dumps(value, ensure_ascii=False), width)}"


def reference(checkpoint: Mapping[str, Any]) -> str:
    suffix = checkpoint["uri"].rpartition("/step-")[2].lstrip("0123456789")  # Of a step that was saved again.
    return f"{checkpoint['experiment']}/{checkpoint['run']}@step={checkpoint['step']}{suffix}"


def slice_table(key: str, slices: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    """The header and the rows, from an evaluation's JSON."""
    names = list(dict.fromkeys(name for one in slices.values() for name in one["metrics"]))
    rows = [
        [shortened(label, 60), f"{one['examples']:,}", *(_cell(one, name) for name in names)]
        for label, one in slices.items()
    ]
    return [key, "examples", *names], rows


def suite_table(evaluations: Sequence[Mapping[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """Checkpoints by the scores of each split."""
    names = list(dict.fromkeys(name for one in evaluations for name in one["metrics"]))
    cells: dict[str, dict[str, str]] = {}
    for one in evaluations:
        cells.setdefault(reference(one["checkpoint"]), {}).update({name: _cell(one, name) for name in one["metrics"]})
    return ["checkpoint", *names], [[label, *(own.get(name, "") for name in names)] for label, own in cells.items()]


def health_table(history: Sequence[Mapping[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """The last two weeks of what `monitor` has found, oldest first."""
    days = history[-14:]
    names = list(dict.fromkeys(name for day in days for name in day["metrics"]))
    rows = [
        [
            day["as_of"][:10],
            day["holder"],
            *(number(day["metrics"][name]) if name in day["metrics"] else "" for name in names),
            ", ".join(day["missed_floors"]),
        ]
        for day in days
    ]
    return ["as of", "holder", *names, "missed floors"], rows


def _cell(scores: Mapping[str, Any], name: str) -> str:
    bounds = scores["intervals"].get(name)
    return number(scores["metrics"].get(name)) + (f" ({interval(bounds)})" if bounds else "")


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


def overlap_in_words(found: Overlap) -> str:
    return (
        f"{found.examples:,} of {found.of:,} validation examples are also in the training data, "
        f"of which {found.training:,} examples were searched"
    )
