"""Scoring a split. Validation during training and the evaluate flow both run this code."""

import functools
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from keepbest.data.batches import as_array
from keepbest.data.fingerprint import example_hash
from keepbest.data.splits import Block, Split, content_of
from keepbest.errors import InputError, listing
from keepbest.evaluation.metric_inputs import Piece, piece_of
from keepbest.evaluation.metric_states import REFUSALS, Meter, holders, unchanged
from keepbest.evaluation.outputs import to_columns
from keepbest.evaluation.whole_split import Tally
from keepbest.results.columns import GROUP, ID, KEY, Columns, label_of
from keepbest.state import rng
from keepbest.store.names import check_metric_name

_PROBED = 4
_MOST_PROBED_NUMBERS = 2**16  # Of one input.


@dataclass(frozen=True)
class Division:
    """The parts of a split that an evaluation will ask about. Validation wants only the scores."""

    slices: Sequence[str]
    group_by: str | None
    check: Callable[[Columns], None]  # It sees each of this worker's batches, so that it can refuse early.


@dataclass(frozen=True)
class Scores:
    """The same on every worker. Examples are in the order of their keys, whoever scored them."""

    metrics: dict[str, float]  # Named <split>_<key>.
    data: str
    content: str | None
    columns: Columns
    tallies: Mapping[str, Tally]  # The whole-split metrics, by key.
    workers: list[dict[str, Any]]

    @property
    def examples(self) -> int:
        return len(self.columns[KEY])


@dataclass(frozen=True)
class FirstResults:
    """What `eval_step` made of the first few examples, on this worker."""

    STATE: ClassVar[str] = "state of "

    blocks: list[Block]
    numbers: dict[str, np.ndarray]  # Flat. Outputs are named <key>:<role>, and metrics' states <STATE><key>:<name>.
    is_random: bool


def score(split: Split, progress: Callable[[int], None] | None = None, division: Division | None = None) -> Scores:
    peers = split.context.peers
    objects = _metric_objects(split)
    tallies = {key: Tally(key, metric, division.slices if division else None) for key, metric in objects.items()}
    queried = {key: at for key, metric in objects.items() if division and (at := _place_of_indexes(metric)) is not None}
    contents: list[int | None] = []

    def results() -> Iterator[Columns]:
        uncounted = functools.partial(unchanged, objects.values())
        for block, output in split.run(split.recipe.eval_step, progress, uncounted=uncounted):
            contents.append(content_of(block))
            found = to_columns(output, len(block.ids), objects, split.slices)
            rows = {ID: np.asarray(block.ids), KEY: block.keys}
            pieces = _pieces(output, objects, rows)
            if division is not None:
                division.check(found)
                for key in (key for key in queried if key in pieces):
                    found[key, "query"] = _queries(pieces[key], queried[key], len(block.ids))
                rows.update(_parts(found, block, division))  # The pieces hold this very dict.
            for key in list(pieces):
                tallies[key].add(pieces.pop(key))
            # These let `_join` refuse a metric whose inputs come with only some batches.
            yield rows | found | {(key, "given"): np.empty(len(block.ids), bool) for key in objects if key in output}
            del output  # It may be large, and the next step makes its own.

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

    columns = {name: values for name, values in columns.items() if name[1] != "given"}
    scores = Scores({}, split.fingerprint(columns[KEY]), split.content(contents), columns, tallies, workers)
    scores.metrics.update(means_of(columns, split.name))
    own = {key: tally.meter.states() for key, tally in tallies.items()}  # Several keys may pick from one object.
    with rng.preserved(split.context.device):
        for key, tally in tallies.items():
            rng.seed_all(0, split.context.device)
            tally.finish(own.pop(key), peers)
            scores.metrics[f"{split.name}_{key}"] = tally.score.number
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
    """What `score` would report, or its refusal. One batch shows that, unless it is too little for some metric."""
    objects, peers = _metric_objects(split), split.context.peers
    keys, pieces = list(objects), defaultdict[str, list[Piece]](list)
    for block, output in split.run(split.recipe.eval_step, first=split.batch_size):
        keys += [key for key, role in to_columns(output, len(block.ids), objects, split.slices) if role == "value"]
        for key, piece in _pieces(output, objects, {KEY: block.keys}).items():
            pieces[key].append(piece)
    meters = [Meter(key, metric) for key, metric in objects.items()]
    own = [meter.states() for meter in meters]

    def computes(meter: Meter, states: Any) -> bool:
        if meter.key not in pieces and not states:
            return False
        filled = meter.fed(pieces[meter.key]) if meter.key in pieces else meter.merged([states])
        try:
            filled.value()
        except REFUSALS:
            return False
        return True

    with rng.preserved(split.context.device):
        if not any(peers.together(lambda: all(map(computes, meters, own)))):
            return sorted(score(split).metrics)
    return sorted({f"{split.name}_{key}" for found in peers.gather(keys) for key in found})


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
        for key, piece in _pieces(output, objects, {KEY: block.keys}).items():
            for at, tensor in ((at, one) for at, one in enumerate(piece.arguments) if torch.is_tensor(one)):
                step = tensor.numel() // _MOST_PROBED_NUMBERS | 1
                name = f"{key}:input{at}" + f"/{step}" * (step > 1)
                parts[name].append(as_array(tensor.flatten()[::step]).copy())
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


def _pieces(output: Mapping[str, Any], objects: Mapping[str, Any], rows: Columns) -> dict[str, Piece]:
    return {key: piece_of(key, output[key], rows) for key in objects if key in output}


def _place_of_indexes(metric: Any) -> int | None:
    """Where among its arguments a retrieval metric takes the numbers of the queries."""
    every = (list(inspect.signature(one.update).parameters) for one in holders(metric).values())
    return next((names.index("indexes") for names in every if "indexes" in names), None)


def _queries(piece: Piece, position: int, size: int) -> np.ndarray:
    """Each example's, or None for all if an example is not within one query."""
    indexes = piece.arguments[position] if position < len(piece.arguments) else None
    if piece.rows is None or not torch.is_tensor(indexes):
        return np.full(size, None)
    numbers = as_array(indexes).reshape(size, -1)
    return numbers[:, 0].astype(object) if (numbers == numbers[:, :1]).all() else np.full(size, None)


def _parts(found: Columns, block: Block, division: Division) -> Columns:
    """The slices and the group of each example. One without a group stands alone."""
    parts = {name: found[name] for key in division.slices if (name := (key, "note")) in found}
    sources = [(division.group_by or "", "note"), *(name for name in found if name[1] == "query")]
    if (source := next((name for name in sources if name in found), None)) is not None:
        labels = [*map(label_of, found[source].tolist())]
        hashes = {label: example_hash(label) for label in set(labels)}
        own = zip(labels, block.keys.tolist(), strict=True)
        parts[GROUP] = np.array([key if label is None else hashes[label] for label, key in own], np.uint64)
    return parts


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
