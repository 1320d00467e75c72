"""Scoring a split. Validation during training and the evaluate flow both run this code."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from keepbest.data.batches import as_array
from keepbest.data.splits import Block, Split, content_of
from keepbest.errors import InputError, listing
from keepbest.evaluation import whole_split
from keepbest.evaluation.outputs import to_columns
from keepbest.results.columns import ID, KEY, Columns
from keepbest.state import rng
from keepbest.store.names import check_metric_name

_PROBED = 4


@dataclass(frozen=True)
class Scores:
    """The same on every worker. Examples are in the order of their keys, whoever scored them."""

    metrics: dict[str, float]  # Named <split>_<key>.
    data: str
    content: str | None
    columns: Columns
    objects: Mapping[str, Any]  # The whole-split metrics, by key.
    workers: list[dict[str, Any]]

    @property
    def examples(self) -> int:
        return len(self.columns[KEY])

    def inputs(self, key: str) -> list[np.ndarray]:
        return [column for (name, role), column in self.columns.items() if name == key and role.startswith("input")]


@dataclass(frozen=True)
class FirstResults:
    """What `eval_step` made of the first few examples, on this worker."""

    STATE: ClassVar[str] = "state of "

    blocks: list[Block]
    numbers: dict[str, np.ndarray]  # Flat. Outputs are named <key>:<role>, and metrics' states <STATE><key>:<name>.
    is_random: bool


def score(
    split: Split, progress: Callable[[int], None] | None = None, check: Callable[[Columns], None] | None = None
) -> Scores:
    """`check` sees each of this worker's batches, so that it can refuse early."""
    peers = split.context.peers
    objects = _metric_objects(split)
    contents: list[int | None] = []

    def results() -> Iterator[Columns]:
        uncounted = functools.partial(whole_split.unchanged, objects.values())
        for block, output in split.run(split.recipe.eval_step, progress, uncounted=uncounted):
            contents.append(content_of(block))
            found = to_columns(output, len(block.ids), objects, split.slices)
            if check is not None:
                check(found)
            yield {ID: np.asarray(block.ids), KEY: block.keys} | found

    mine = _join(results())
    shares = peers.gather((str(split.context.device), mine))
    workers = [
        {"rank": rank, "device": device, "examples": len(columns.get(KEY, ()))}
        for rank, (device, columns) in enumerate(shares)
    ]
    columns = _join(columns for _, columns in shares if columns)
    del mine, shares
    if not columns:
        raise InputError(f'The split "{split.name}" has no examples.')
    if len(np.unique(columns[ID])) != len(columns[ID]):
        raise InputError(f'Some rows of "{split.name}" have the same id. Give each row an id of its own.')
    order = np.lexsort((columns[ID], columns[KEY]))
    for name in columns:
        columns[name] = columns[name][order]

    scores = Scores({}, split.fingerprint(columns[KEY]), split.content(contents), columns, objects, workers)
    scores.metrics.update(means_of(columns, split.name))
    with rng.preserved(split.context.device):
        for key, metric in objects.items():
            rng.seed_all(0, split.context.device)
            inputs = scores.inputs(key)
            value = (
                whole_split.from_inputs(key, metric, inputs) if inputs else whole_split.from_states(key, metric, peers)
            )
            # Rank 0's, since kernels may round differently, and ranks that act on the score must act alike.
            scores.metrics[f"{split.name}_{key}"] = peers.share(value)
    if not scores.metrics:
        raise InputError("eval_step returned no scores. Return at least one, such as the loss of each example.")
    return scores


def means_of(columns: Columns, split: str) -> dict[str, float]:
    means = {}
    for (key, role), values in columns.items():
        if role == "value":
            count = exact_sum(columns[key, "count"]) if (key, "count") in columns else len(values)
            means[f"{split}_{key}"] = exact_sum(values) / count if count else math.nan
    return means


def metric_names(split: Split) -> list[str]:
    """What `score` would report, found from one batch."""
    objects = _metric_objects(split)
    keys = list(objects)
    for block, output in split.run(split.recipe.eval_step, first=split.batch_size):
        keys += [key for key, role in to_columns(output, len(block.ids), objects, split.slices) if role == "value"]
    return sorted({f"{split.name}_{key}" for found in split.context.peers.gather(keys) for key in found})


def first_results(split: Split, size: int) -> FirstResults:
    """Every worker scores the same examples, as one batch. Rows that arrive in no fixed order give no results."""
    objects, device = _metric_objects(split), split.context.device
    blocks, drew, parts = [], [], defaultdict[str, list[np.ndarray]](list)

    def eval_step(batch: Any) -> Any:
        before = rng.get_states(device)
        output = split.recipe.eval_step(batch)
        drew.append(rng.moved_since(before, device))
        return output

    for block, output in () if split.has_rows else split.run(eval_step, first=size):
        blocks.append(block)
        for (key, role), values in to_columns(output, len(block.ids), objects, split.slices).items():
            if values.dtype.kind in "biuf":
                parts[f"{key}:{role}"].append(values)
    for key, metric in objects.items():
        for name, state in metric.metric_state.items():
            tensors = (part for part in (state if isinstance(state, list) else [state]) if torch.is_tensor(part))
            parts[f"{FirstResults.STATE}{key}:{name}"] = [as_array(tensor).copy() for tensor in tensors]
        metric.reset()
    numbers = {name: np.concatenate([np.empty(0), *map(np.ravel, some)]) for name, some in parts.items()}
    return FirstResults(blocks, numbers, any(drew))


def probe(split: Split) -> dict[str, float]:
    """Sums of the first results. They show a change since a stored evaluation that no record of inputs does."""
    numbers = first_results(split, min(_PROBED, split.batch_size)).numbers
    sums = {name.removeprefix(FirstResults.STATE): np.nan_to_num(np.abs(some)).sum() for name, some in numbers.items()}
    return split.context.peers.share({name: float(value) for name, value in sums.items()})


def exact_sum(values: np.ndarray) -> float:
    """Correctly rounded, and so independent of order."""
    with np.errstate(all="ignore"):
        rough = float(values.sum())
    return math.fsum(values) if math.isfinite(rough) else rough


def _metric_objects(split: Split) -> dict[str, Any]:
    with rng.preserved(split.context.device):
        objects = dict(split.recipe.metrics(split.name).items())
    for key, metric in objects.items():
        if not hasattr(metric, "metric_state"):
            raise InputError(
                f'metrics("{split.name}") must give torchmetrics objects; "{key}" is a {type(metric).__name__}.'
            )
        check_metric_name(key)
        metric.to(split.context.device).reset()
    return objects


def _join(parts: Iterable[Columns]) -> Columns:
    chunks: dict[tuple[str, str], list[np.ndarray]] = defaultdict(list)
    for part in parts:
        if chunks and set(part) != set(chunks):
            changing = sorted({key for key, _ in set(part) ^ set(chunks)})
            raise InputError(
                f"eval_step returns {listing(changing)} for only some batches. Return the same keys for all."
            )
        for name, values in part.items():
            chunks[name].append(values)
    return {name: _concatenate(name[0], chunks.pop(name)) for name in list(chunks)}


def _concatenate(key: str, arrays: Sequence[np.ndarray]) -> np.ndarray:
    if len({array.shape[1:] for array in arrays}) > 1:
        raise InputError(f'eval_step\'s "{key}" changes shape between batches. Pad it to one size.')
    return np.concatenate(arrays)
