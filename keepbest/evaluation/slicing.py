"""Scores and intervals for each slice of a split."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from keepbest.distributed.peers import Peers
from keepbest.errors import InputError, did_you_mean, listing
from keepbest.evaluation import whole_split
from keepbest.evaluation.scoring import Scores, means_of
from keepbest.evaluation.uncertainty import estimate
from keepbest.results.columns import Columns
from keepbest.results.slices import MISSING, groups, refuse_too_many
from keepbest.store.evaluations import SliceScores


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
