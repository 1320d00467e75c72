"""Numbers as people read them, the same in the terminal, in Prefect and in the report."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from keepbest.errors import listing, shortened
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


def score_rows(scores: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    """From an evaluation's JSON."""
    why = {name: f"none: {reason}" for name, reason in scores["reasons"].items()}
    return [
        (name, "none" if value is None else number(value), why.get(name) or interval(scores["intervals"].get(name)))
        for name, value in scores["metrics"].items()
    ]


def examples_scored(scores: Mapping[str, Any]) -> str:
    return f"{scores['examples']:,} examples" + (f" in {scores['groups']:,} groups" if scores["groups"] else "")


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
    value, bounds = scores["metrics"].get(name), scores["intervals"].get(name)
    return "none" if value is None else number(value) + (f" ({interval(bounds)})" if bounds else "")


def slice_notes(slices: Mapping[str, Any]) -> list[str]:
    """Why cells of a `slice_table` have no score or no interval."""
    labels: dict[tuple[str, str], list[str]] = {}
    for label, one in slices.items():
        for name_and_reason in one["reasons"].items():
            labels.setdefault(name_and_reason, []).append(shortened(label, 60))
    return [f"{name} has no interval on {listing(some, 5)}: {reason}." for (name, reason), some in labels.items()]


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
