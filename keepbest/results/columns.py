"""Per-example results in memory, and their slices: the examples that have the same value of a key."""

from collections.abc import Set
from typing import Any

import numpy as np

from keepbest.errors import InputError

# By (key, role): "value" and "count" make a mean, "note" is shown, and "input0"... fed a whole-split metric.
Columns = dict[tuple[str, str], np.ndarray]

ID = ("", "id")  # What people call an example: its own id, or its position in the split.
KEY = ("", "key")  # What pairs it across evaluations: a hash of its id, or of its content.
GROUP = ("", "group")  # A hash that is the same for examples that belong together, where some do.

MISSING = "(missing)"
MOST_VALUES = 100


def label_of(value: Any) -> str | None:
    """None for a missing value. 3 and 3.0 are one, since pandas makes floats of a column that has gaps."""
    value = value.item() if hasattr(value, "item") else value
    if value is None or type(value).__name__ in ("NAType", "NaTType") or value != value or value == "":
        return None
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def groups(column: np.ndarray) -> dict[str, np.ndarray]:
    """The rows of each slice, by label: numbers in order, then text, and the missing last."""
    rows: dict[str, list[int]] = {}
    for row, value in enumerate(column.tolist()):
        rows.setdefault(label_of(value) or MISSING, []).append(row)
    order = sorted(
        rows, key=lambda label: (label == MISSING, not label.isdecimal(), len(label) * label.isdecimal(), label)
    )
    return {label: np.array(rows[label]) for label in order}


def lots_of(columns: Columns, count: int) -> np.ndarray:
    """Each example's lot. That depends on its group or its key alone, which is what pairs two evaluations."""
    return (columns[GROUP if GROUP in columns else KEY] % np.uint64(count)).astype(int)


def refuse_too_many(key: str, labels: Set[str | None]) -> None:
    if len(labels - {None}) > MOST_VALUES:
        raise InputError(
            f'The slice "{key}" has over {MOST_VALUES} different values, which is the limit. '
            "Return a coarser key from eval_step, such as a bucket of the value."
        )
