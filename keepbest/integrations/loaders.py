"""The examples behind another trainer's loaders, known as a recipe's are, whatever their batches and order."""

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader, Subset

from keepbest.data.fetching import generators_among, is_stream
from keepbest.data.fingerprint import example_hash, fingerprint_of
from keepbest.data.samples import SAMPLED, Examples, Marks, marks_of, steady_hash
from keepbest.internals.lightning import inner_sampler
from keepbest.state import rng
from keepbest.state.authors import OwnCode
from keepbest.state.snapshot import Scope, Snapshot

_OF_EVERYTHING = (data.SequentialSampler, data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler)


@dataclass(frozen=True)
class TrainingSample:
    digest: str
    marks: Marks
    is_steady: bool  # Whether an example is the same each time that it is fetched with one seed.


def generators_in(source: Any) -> rng.OwnGenerators:
    """Those of a loader, its sampler, its collate function and its data set."""
    scope = Scope(OwnCode(), lambda value: isinstance(value, nn.Module), hashes=lambda value: False, code=False)
    return generators_among(Snapshot({"dataset": source}, scope))


def dataset_of(source: Any) -> Any:
    """What a loader's sampler picks from its data set. Any other source, or a loader without batches, is its own."""
    if not isinstance(source, DataLoader) or source.batch_sampler is None:
        return source
    if is_stream(source.dataset) or isinstance(sampler := _sampler_of(source), _OF_EVERYTHING):
        return source.dataset
    if not isinstance(source.batch_sampler if sampler is None else sampler, Sized):  # It may never end.
        return source
    with rng.preserved(), generators_in([sampler, source.batch_sampler]).preserved():
        rng.seed_all(0)
        keys = itertools.chain.from_iterable(source.batch_sampler) if sampler is None else sampler
        return Subset(source.dataset, sorted(set(keys)))


def fingerprint(sources: Sequence[Any], limits: Sequence[int | None]) -> tuple[str | None, Marks]:
    """Of all the examples of validation data, or of its first ones; and a sample of them. An iterator has neither."""
    hashes, marks = list[int](), Marks()
    for source, limit in zip(sources, limits, strict=True):
        if is_stream(dataset := dataset_of(source)):
            found = [*itertools.islice(_marks_of_stream(source, dataset), limit)]
            marks |= dict(enumerate(found[:SAMPLED], len(hashes)))
            hashes += [whole for whole, *_ in found]
            continue
        examples = _examples(source, dataset)
        unsteady, positions = examples.glance[1], range(min(len(dataset), limit or len(dataset)))
        found = examples.each(lambda one, left=unsteady: _known_by(one, left), positions)  # type: ignore[misc]
        marks |= {len(hashes) + at: found[at][1:] for at in examples.sampled() if at in positions}
        hashes += [example_hash([at, one[0]]) if unsteady else one[0] for at, one in enumerate(found)]
    return fingerprint_of(np.array(hashes, np.uint64)) if hashes else None, marks


def sample_of(sources: Sequence[Any]) -> TrainingSample:
    """Of map-style training data. A stream or a sampler of the user's own is not touched, since that could move it."""
    hashes, marks, is_steady = list[Any](), Marks(), True
    for source in sources:
        is_known = isinstance(_sampler_of(source), (*_OF_EVERYTHING, data.SubsetRandomSampler))
        if is_stream(dataset := dataset_of(source) if is_known else source):
            is_steady = False
            continue
        examples = _examples(source, dataset)
        unsteady, positions = examples.glance[1], examples.sampled(SAMPLED)
        found = examples.each(lambda one, left=unsteady: (steady_hash(left, one), *marks_of(one)), positions)  # type: ignore[misc]
        marks |= dict(enumerate((one[1:] for one in found), len(marks)))
        hashes += [len(dataset), [one[0] for one in found]]
        is_steady &= not unsteady
    return TrainingSample(f"{example_hash(hashes):016x}", marks, is_steady)


def _sampler_of(loader: Any) -> Any:
    return inner_sampler(getattr(getattr(loader, "batch_sampler", None), "sampler", None))


def _known_by(example: Any, unsteady: set[Any]) -> tuple[int, ...]:
    marks = marks_of(example)
    return steady_hash(unsteady, example) if unsteady else marks[0], *marks


def _examples(source: Any, dataset: Any) -> Examples:
    """A data set that is only ever read in loader processes may open files that must not be shared with them."""
    return Examples(dataset, "data", generators_in(dataset), getattr(source, "num_workers", 0))


def _marks_of_stream(source: Any, dataset: Iterable[Any]) -> Iterator[tuple[int, ...]]:
    if isinstance(dataset, Iterator):
        return
    with rng.preserved(), generators_in(dataset).preserved():
        rng.seed_all(0)
        if isinstance(dataset, data.IterableDataset):
            processes = getattr(source, "num_workers", 0)
            yield from DataLoader(dataset, batch_size=None, collate_fn=marks_of, num_workers=processes)
        else:
            yield from map(marks_of, dataset)
