"""Which quicker ways of fetching give a data set's examples unchanged.

The examples that decide it are the same on every worker and at every resume, so the decision is too.
"""

from collections.abc import Callable
from typing import Any

from torch.utils.data import StackDataset, Subset

from keepbest.data.batches import leaves
from keepbest.data.fetching import Fetcher, Request, Ways
from keepbest.data.hashing import rough_hash
from keepbest.data.ordering import is_default
from keepbest.recipes.randomness import OwnGenerators

_COMPARED = 16


def quickest_ways(dataset: Any, collate: Callable[[list[Any]], Any], generators: OwnGenerators) -> Ways:
    request = Request(range(0, len(dataset), len(dataset) // _COMPARED + 1), "")

    def tried(ways: Ways) -> tuple[object, frozenset[str]]:
        fetcher = Fetcher(dataset, lambda examples: examples, generators=generators, ways=ways)
        return _described(fetcher[request].batch), fetcher.seeded

    try:
        plain, seeded = tried(Ways())
        if not seeded:
            return Ways(in_one_go=_has_its_own_getitems(dataset) and tried(Ways(in_one_go=True)) == (plain, seeded))
        # A data set may put a generator back after drawing from it, as to transform an image and its mask alike.
        sparing, drawn_from = tried(Ways(sparing=True))
        return Ways(drawn_from, sparing=True) if sparing == plain and is_default(collate) else Ways(seeded)
    except Exception:  # Training may never ask for these examples, and tells of it if it does.
        return Ways()


def _has_its_own_getitems(dataset: Any) -> bool:
    """One that is inherited or forwarded knows nothing of what a later `__getitem__` does."""
    nearest = next(vars(kind) for kind in type(dataset).__mro__ if {"__getitem__", "__getitems__"} & vars(kind).keys())
    if "__getitems__" not in nearest or isinstance(dataset, StackDataset):
        return False
    return not isinstance(dataset, Subset) or _has_its_own_getitems(dataset.dataset)


def _described(examples: Any) -> object:
    """A hash alone takes a tensor and an array for the same, and `collate` may not."""
    return type(examples), [
        (type(one), rough_hash(one), [(type(leaf), getattr(leaf, "dtype", None)) for leaf in leaves(one).values()])
        for one in examples
    ]
