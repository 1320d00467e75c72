"""Ray Data as a source. The driver splits a data set, and each worker iterates over its part."""

import json
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import ray.cloudpickle
import ray.data

from keepbest.config.params import revealed
from keepbest.data.fields import rows_of
from keepbest.data.ray_data import column_sums
from keepbest.errors import InputError
from keepbest.jobs.executor import RayData
from keepbest.recipe.base import Recipe
from keepbest.recipe.context import Stream
from keepbest.recipe.importing import UsersCode
from keepbest.recipe.inspection import load_recipe, overrides
from keepbest.recipe.tracebacks import users_code
from keepbest.store.records import Code


@dataclass
class RayRows:
    iterator: Any
    total: int | None
    dataset: Any = None  # The whole, for training's first worker.
    sums: dict[int, Mapping[str, int]] = field(default_factory=dict)

    def rows(self, count: int) -> Iterator[list[dict[str, Any]]]:
        for batch in self.iterator.iter_batches(batch_size=count, batch_format="numpy"):
            yield rows_of({name: np.array(column) for name, column in batch.items()})  # Ray's memory is read-only.

    def column_sums(self, number: int) -> Mapping[str, int]:
        if number not in self.sums:
            self.sums[number] = _counted(self.dataset)[1]
        return self.sums[number]


def open_streams(code: UsersCode, wanted: RayData, workers: int) -> dict[str, list[Stream]]:
    """By split, then by rank. Each attempt needs new ones. Ask within `code.entered`, with Ray connected."""
    recipe, streams = load_recipe(code), {}
    ray.data.DataContext.get_current().enable_progress_bars = False
    _ship_by_value(recipe, code.bundle.code)
    for split in wanted.splits:
        with users_code(f'{recipe.__name__}.ray_dataset("{split}")'):
            dataset = recipe.ray_dataset(revealed(recipe.Params, wanted.params), split)
        if dataset is None:
            continue
        if not isinstance(dataset, ray.data.Dataset):
            raise InputError(f"ray_dataset returned a {type(dataset).__name__}, not a ray.data.Dataset.")
        if wanted.for_training and split == "train":
            streams[split] = _for_training(dataset, workers, is_declared=overrides(recipe, "fingerprint"))
        else:
            streams[split] = _for_scoring(dataset, workers, wanted.batch_size)
    return streams


def _for_training(dataset: Any, workers: int, *, is_declared: bool) -> list[Stream]:
    """Equal parts, as every worker takes every step. A recipe with a fingerprint needs no pass over the rows."""
    with users_code("Counting the training rows"):
        total, sums = (dataset.count(), None) if is_declared else _counted(dataset)
    first, *others = dataset.streaming_split(workers, equal=True)
    return [RayRows(first, total, dataset, {} if sums is None else {0: sums}), *(RayRows(one, total) for one in others)]


def _for_scoring(dataset: Any, workers: int, batch_size: int) -> list[Stream]:
    """Equal parts would drop rows."""
    if workers > 1:  # Ray then deals whole blocks, and one file may be one block.
        dataset = dataset.repartition(target_num_rows_per_block=batch_size)
    return [RayRows(part, None) for part in dataset.streaming_split(workers, equal=False)]


def _counted(dataset: Any) -> tuple[int, dict[str, int]]:
    """The number of rows and their sums, in one pass that Ray spreads over the cluster."""
    total, sums = 0, Counter[str]()
    for part in dataset.map_batches(_sums_of, batch_size=None, batch_format="numpy").iter_rows():
        total += int(part["rows"])
        sums.update(json.loads(part["sums"]))
    return total, {name: value % 2**64 for name, value in sums.items()}


def _sums_of(batch: Mapping[str, np.ndarray]) -> dict[str, list[Any]]:
    rows = rows_of(batch)
    return {"rows": [len(rows)], "sums": [json.dumps(column_sums(rows))]}


def _ship_by_value(recipe: type[Recipe], code: Code) -> None:
    """Ray Data's tasks run in processes that cannot import the user's files, so their code travels with them."""
    own = {path.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for path in code.files}
    for name in {*own, *([recipe.__module__] if own else [])} & set(sys.modules):
        ray.cloudpickle.register_pickle_by_value(sys.modules[name])
