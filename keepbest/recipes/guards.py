"""Values that stand for something else: a flag for the hook that was added, a path for the folder that was made.

Such a value must never be put back without what it stands for, or the recipe would not make that again.
"""

import enum
import itertools
import os
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

from keepbest.recipes.datasets import is_dataset
from keepbest.recipes.habits import Habits, name_of
from keepbest.recipes.reach import Spot, holds_arrays

_SWITCHES = (".requires_grad", ".training")  # torch's own, which mean the same whatever else comes back.
_MOST_LOOKS = 200


def is_flag(path: str, value: Any) -> bool:
    return isinstance(value, bool | np.bool_ | str | enum.Enum) and not path.endswith(_SWITCHES)


def guards_among(paths: Iterable[str], spots: Mapping[str, Spot], made: Iterable[str], habits: Habits) -> list[str]:
    """Those that could stand for what was `made`: all flags, and other plain values that the code acts upon."""
    names = habits.guards_of(made)

    def is_guard(path: str, spot: Spot) -> bool:
        plain = spot.kind == "data" and not (holds_arrays(spot.value) or spot.in_metric or path.endswith(_SWITCHES))
        return is_flag(path, spot.value) or (plain and name_of(path) in names)

    return [path for path in paths if is_guard(path, spots[path])]


def caches_among(paths: Iterable[str], spots: Mapping[str, Spot], habits: Habits) -> set[str]:
    """What only the fetching of examples touches, with its guards. A counter or a history by itself is no cache."""

    def is_fetched(path: str) -> bool:
        if path.startswith("self."):  # A helper may have a `__getitem__` too.
            above = spots[path].parent
            while above and not is_dataset(spots[above].value):
                above = spots[above].parent
            if not above:
                return False
        return spots[path].kind != "stateful" and name_of(path.partition("[")[0]) in habits.only_in_fetching

    def is_history(value: Any) -> bool:
        return isinstance(value, list | deque) and all(isinstance(entry, int) for entry in value)

    fetched = [path for path in paths if is_fetched(path)]
    values = {path: spots[path].value for path in fetched}
    caches = {p for p, v in values.items() if not (isinstance(v, int | float | str | np.generic) or is_history(v))}
    return caches | set(guards_among(fetched, spots, caches, habits)) if caches else caches


def places_named_in(value: Any) -> list[str]:
    """The files and folders that a value names. For one that is yet to be written, its folder."""
    waiting, found = deque([value]), set[str]()
    for _ in range(_MOST_LOOKS):
        inner = waiting.popleft() if waiting else None
        if isinstance(inner, Mapping | list | tuple | deque | set):
            waiting += itertools.islice(inner.values() if isinstance(inner, Mapping) else inner, _MOST_LOOKS // 10)
        elif isinstance(inner, PurePath) or (isinstance(inner, str) and os.sep in inner):
            places = (os.fspath(inner), os.path.dirname(inner))
            found.update(itertools.islice(filter(os.path.exists, places), 1))
    return sorted(found)
