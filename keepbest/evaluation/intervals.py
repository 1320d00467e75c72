"""The scores of a split's slices, and an interval for each score. The workers share the bootstrap."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from keepbest.distributed.peers import Peers
from keepbest.errors import InputError, did_you_mean, listing
from keepbest.evaluation import whole_split
from keepbest.evaluation.score import Scores, means_of
from keepbest.results.columns import MISSING, Columns, groups, refuse_too_many
from keepbest.results.intervals import mean_interval, percentile_interval, resample, resample_count
from keepbest.store.evaluations import Interval, SliceScores

_SLICE_RESAMPLES = 200


def estimate(
    scores: Scores, split: str, peers: Peers, *, is_slice: bool = False
) -> tuple[dict[str, Interval | None], dict[str, list[float]]]:
    """The intervals by metric, and the bootstrap values behind those that have no closed form."""
    intervals: dict[str, Interval | None] = dict.fromkeys(scores.metrics)
    for (key, role), values in scores.columns.items():
        if role == "value":
            intervals[f"{split}_{key}"] = mean_interval(values, scores.columns.get((key, "count")))
    resamples = {}
    size, count = scores.examples, _SLICE_RESAMPLES if is_slice else resample_count(scores.examples)
    compute = whole_split.if_defined if is_slice else whole_split.from_inputs
    for key, metric in scores.objects.items():
        if size > 1 and (inputs := scores.inputs(key)):
            numbers = range(peers.rank, count, peers.size)
            shares = peers.gather([compute(key, metric, inputs, resample(size, n)) for n in numbers])
            resamples[f"{split}_{key}"] = [shares[n % peers.size][n // peers.size] for n in range(count)]
            intervals[f"{split}_{key}"] = percentile_interval(resamples[f"{split}_{key}"])
    return intervals, resamples


def score_slices(scores: Scores, keys: Sequence[str], split: str, peers: Peers) -> dict[str, dict[str, SliceScores]]:
    """A metric that `eval_step` updates itself has no inputs to divide, and is left out."""
    found: dict[str, dict[str, SliceScores]] = {}
    for key in (key for key in keys if (key, "note") in scores.columns):
        found[key], parts = {}, groups(scores.columns[key, "note"])
        refuse_too_many(key, set(parts) - {MISSING})
        for label, rows in parts.items():
            columns = {name: values[rows] for name, values in scores.columns.items()}
            part = dataclasses.replace(scores, columns=columns, metrics=means_of(columns, split))
            for name, metric in scores.objects.items():
                if inputs := part.inputs(name):
                    part.metrics[f"{split}_{name}"] = whole_split.if_defined(name, metric, inputs)
            intervals, resamples = estimate(part, split, peers, is_slice=True)
            found[key][label] = SliceScores(
                examples=len(rows), metrics=part.metrics, intervals=intervals, resamples=resamples
            )
    return found


class SliceCheck:
    """Refuses a key that is absent at the first batch, and one with too many values as soon as they have come."""

    def __init__(self, keys: Sequence[str], *, are_needed: bool) -> None:
        self._keys, self._are_needed = keys, are_needed
        self._seen = defaultdict[str, set[str | None]](set)

    def __call__(self, batch: Columns) -> None:
        for key in self._keys:
            if (key, "note") in batch:
                self._seen[key].update(batch[key, "note"].tolist())
                refuse_too_many(key, self._seen[key])
            elif self._are_needed:
                known = list(dict.fromkeys(name for name, _ in batch))
                raise InputError(
                    f'slices names "{key}", which eval_step does not return.{did_you_mean(key, known)} '
                    f"Return it with one value per example. Its keys: {listing(known)}."
                )
