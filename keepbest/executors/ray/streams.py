"""Ray Data as a source. The driver splits a data set, and each worker iterates over its part."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray.cloudpickle
import ray.data

from keepbest.data.fetching import Stream
from keepbest.data.parquet import rows_of
from keepbest.errors import InputError
from keepbest.recipes.importing import users_code
from keepbest.recipes.inspection import overrides
from keepbest.recipes.recipe import Recipe
from keepbest.store.records import Code


@dataclass
class RayRows:
    iterator: Any
    total: int | None

    def rows(self, count: int) -> Iterator[list[dict[str, Any]]]:
        for batch in self.iterator.iter_batches(batch_size=count, batch_format="numpy"):
            yield rows_of({name: np.array(column) for name, column in batch.items()})  # Ray's memory is read-only.


Streams = Mapping[str, Sequence[Stream]]  # By split, then by rank.


def uses_ray_data(recipe: type[Recipe] | None) -> bool:
    return recipe is not None and overrides(recipe, "ray_dataset")


class Sources:
    """The splits that a recipe gives as Ray Data sets. Needs a connected Ray."""

    def __init__(
        self, recipe: type[Recipe] | None, code: Code, params: Mapping[str, Any], splits: Sequence[str]
    ) -> None:
        self._datasets: dict[str, Any] = {}
        self._training_rows: int | None = None
        if recipe is None or not uses_ray_data(recipe):
            return
        ray.data.DataContext.get_current().enable_progress_bars = False
        _ship_by_value(recipe, code)
        for split in splits:
            with users_code(f'{recipe.__name__}.ray_dataset("{split}")'):
                dataset = recipe.ray_dataset(recipe.Params.model_validate(params), split)
            if dataset is not None and not isinstance(dataset, ray.data.Dataset):
                raise InputError(f"ray_dataset returned a {type(dataset).__name__}, not a ray.data.Dataset.")
            if dataset is not None:
                self._datasets[split] = dataset

    def for_scoring(self, workers: int, batch_size: int) -> Streams:
        """Each attempt needs new ones."""
        return {split: self._parts(split, workers, batch_size, None) for split in self._datasets}

    def for_training(self, workers: int, batch_size: int) -> Streams:
        if "train" in self._datasets and self._training_rows is None:
            with users_code("Counting the training rows"):
                self._training_rows = self._datasets["train"].count()
        totals = {"train": self._training_rows}
        return {split: self._parts(split, workers, batch_size, totals.get(split)) for split in self._datasets}

    def _parts(self, split: str, workers: int, batch_size: int, total: int | None) -> list[RayRows]:
        """Training needs equal parts, as every worker takes every step. Scoring must not have them: they drop rows."""
        dataset = self._datasets[split]
        if total is None and workers > 1:  # Ray then deals whole blocks, and one file may be one block.
            dataset = dataset.repartition(target_num_rows_per_block=batch_size)
        return [RayRows(part, total) for part in dataset.streaming_split(workers, equal=total is not None)]


def of_rank(streams: Streams, rank: int) -> dict[str, Stream]:
    return {split: parts[rank] for split, parts in streams.items()}


def _ship_by_value(recipe: type[Recipe], code: Code) -> None:
    """Ray Data's tasks run in processes that cannot import the user's files, so their code travels with them."""
    own = {path.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for path in code.files}
    for name in {*own, *([recipe.__module__] if own else [])} & set(sys.modules):
        ray.cloudpickle.register_pickle_by_value(sys.modules[name])
