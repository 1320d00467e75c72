"""Examples that are in two splits. Scores on those say nothing about new data."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from keepbest.data.batches import leaves
from keepbest.data.fetching import BatchRequest, Fetcher
from keepbest.data.fingerprint import example_hash
from keepbest.data.sampler import shuffled
from keepbest.errors import InputError

_SECONDS_EACH = 5.0


class Overlap(NamedTuple):
    shared: list[int]  # Positions in the second data set.
    compared: int  # Of its examples.
    of_training: float  # The share of the first that they were compared with.


def overlap(training: Any, other: Any) -> Overlap | None:
    """Among as many examples of each as a few seconds allow. None if their content cannot be hashed."""
    try:
        seen, theirs = dict(_hashes(training)), dict(_hashes(other))
    except InputError:
        return None
    known = set(seen.values())
    return Overlap(sorted(at for at, found in theirs.items() if found in known), len(theirs), len(seen) / len(training))


def _hashes(dataset: Any) -> Iterator[tuple[int, int]]:
    fetcher, order = Fetcher(dataset, list), shuffled(len(dataset), 0, 0)
    deadline = time.monotonic() + _SECONDS_EACH
    for start in range(0, len(order), 32):
        indices = order[start : start + 32].tolist()
        for index, example in zip(indices, fetcher[BatchRequest(indices, "")].batch, strict=True):
            yield index, example_hash(_inputs(example))
        if time.monotonic() > deadline:
            return


def _inputs(example: Any) -> Any:
    """Its arrays, since an index or a name beside them would make two copies of one example differ."""
    arrays = [
        leaf for leaf in leaves(example).values() if hasattr(leaf, "shape") and torch.Size(leaf.shape).numel() > 1
    ]
    return arrays or example
