"""Ray Data as a source. The driver splits a data set, and each worker iterates over its part."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray.cloudpickle
import ray.data

from keepbest.config.params import revealed
from keepbest.data.parquet import rows_of
from keepbest.errors import InputError
from keepbest.jobs.executor import RayData
from keepbest.recipe.base import Recipe
from keepbest.recipe.context import Stream
from keepbest.recipe.importing import UsersCode
from keepbest.recipe.inspection import load_recipe
from keepbest.recipe.tracebacks import users_code
from keepbest.store.records import Code


@dataclass
class RayRows:
    iterator: Any
    total: int | None

    def rows(self, count: int) -> Iterator[list[dict[str, Any]]]:
        for batch in self.iterator.iter_batches(batch_size=count, batch_format="numpy"):
            yield rows_of({name: np.array(column) for name, column in batch.items()})  # Ray's memory is read-only.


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
        with users_code("Counting the training rows"):
            total = dataset.count() if wanted.for_training and split == "train" else None
        streams[split] = _parts(dataset, workers, wanted.batch_size, total)
    return streams


def _parts(dataset: Any, workers: int, batch_size: int, total: int | None) -> list[Stream]:
    """Training needs equal parts, as every worker takes every step. Scoring must not have them: they drop rows."""
    if total is None and workers > 1:  # Ray then deals whole blocks, and one file may be one block.
        dataset = dataset.repartition(target_num_rows_per_block=batch_size)
    return [RayRows(part, total) for part in dataset.streaming_split(workers, equal=total is not None)]


def _ship_by_value(recipe: type[Recipe], code: Code) -> None:
    """Ray Data's tasks run in processes that cannot import the user's files, so their code travels with them."""
    own = {path.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for path in code.files}
    for name in {*own, *([recipe.__module__] if own else [])} & set(sys.modules):
        ray.cloudpickle.register_pickle_by_value(sys.modules[name])
