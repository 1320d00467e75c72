"""The scores of a split and of its slices, each with an interval or the reason why it has none."""

import dataclasses
import math
import time
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from keepbest.errors import InputError, did_you_mean, listing
from keepbest.evaluation.metric_states import Value
from keepbest.evaluation.score import Scores, means_of
from keepbest.evaluation.whole_split import WHOLE, Part, Tally
from keepbest.recipe.context import WorkerContext
from keepbest.results.columns import GROUP, KEY, MISSING, Columns, groups, lots_of, refuse_too_many
from keepbest.results.intervals import halves, interval_of_terms, mean_interval, terms_from_halves
from keepbest.store.evaluations import SliceScores
from keepbest.system.logs import Pace

_TOO_FEW = "there are too few examples or groups"


def estimate(scores: Scores, split: str, context: WorkerContext, part: Part = WHOLE) -> SliceScores:
    """Of the `part` whose examples are in `scores.columns`. The workers share the resamples."""
    columns = scores.columns
    found = SliceScores(
        examples=len(columns[KEY]),
        groups=len(np.unique(columns[GROUP])) if GROUP in columns else None,
        metrics=means_of(columns, split),
        intervals={},
    )
    for key in (key for key, role in columns if role == "value"):
        name = f"{split}_{key}"
        found.intervals[name] = mean_interval(columns[key, "value"], columns.get((key, "count")), columns.get(GROUP))
        if found.intervals[name] is None:
            found.reasons[name] = _TOO_FEW if math.isfinite(found.metrics[name]) else "the score is not finite"
    for key, tally in scores.tallies.items():
        if part == WHOLE or not tally.obstacle:
            name, value = f"{split}_{key}", tally.score if part == WHOLE else context.peers.share(tally.of(part))
            found.metrics[name], found.intervals[name] = value.number, None
            if reason := _obstacle(tally, columns, value) or _resample(tally, part, columns, found, name, context):
                found.reasons[name] = reason
    return found


def score_slices(
    scores: Scores, keys: Sequence[str], split: str, context: WorkerContext
) -> dict[str, dict[str, SliceScores]]:
    """A metric that cannot be computed for a part of the split is left out."""
    found: dict[str, dict[str, SliceScores]] = {}
    for key in (key for key in keys if (key, "note") in scores.columns):
        found[key], parts = {}, groups(scores.columns[key, "note"])
        refuse_too_many(key, set(parts) - {MISSING})
        for label, rows in parts.items():
            part = dataclasses.replace(scores, columns={name: values[rows] for name, values in scores.columns.items()})
            found[key][label] = estimate(part, split, context, (key, label))
    return found


def _obstacle(tally: Tally, columns: Columns, score: Value) -> str:
    if score.reason:
        return f"the score is undefined, since {score.reason}"
    if tally.obstacle or not math.isfinite(score.number):
        return tally.obstacle or "the score is not finite"
    if (queries := columns.get((tally.meter.key, "query"))) is not None:
        pairs = set(zip(queries.tolist(), columns[GROUP].tolist(), strict=True))
        if None in (distinct := {query for query, _ in pairs}) or len(distinct) < len(pairs):
            return "its queries do not lie each within one group"
    return "its state is too large to keep for parts of the split" if tally.lots == 1 else ""


def _resample(tally: Tally, part: Part, columns: Columns, found: SliceScores, name: str, context: WorkerContext) -> str:
    """Gives `found` the metric's interval and terms, or returns why it has none."""
    peers, score, reported = context.peers, found.metrics[name], time.monotonic()
    lots, sizes = np.unique(lots_of(columns, tally.lots), return_counts=True)
    if len(lots) < 2:
        return _TOO_FEW
    kept, mine, pace = halves(len(lots)), {}, Pace()
    for number in range(peers.rank, len(kept), peers.size):
        mine[number] = value = tally.of(part, lots[kept[number]].tolist()) if kept[number].any() else Value(score)
        if not math.isfinite(value.number):
            break
        if peers.rank == 0 and time.monotonic() - reported > 0.25:
            reported = time.monotonic()
            context.progress(done=number + 1, total=len(kept), unit="resample", rate=pace.rate(number + 1))
    values = [value for _, value in sorted(entry for some in peers.gather(mine) for entry in some.items())]
    if undefined := next((value for value in values if not math.isfinite(value.number)), None):
        return f"it is undefined in a resample{undefined.reason and ', where '}{undefined.reason}"
    resampled = np.array([value.number for value in values])
    terms = terms_from_halves(score, resampled, sizes)
    found.intervals[name] = interval_of_terms(score, terms, resampled)
    found.terms[name] = [*map(dict(zip(lots.tolist(), terms.tolist(), strict=True)).get, range(tally.lots))]
    return ""


class KeyCheck:
    """Refuses a key that is absent at the first batch, and a slice with too many values as soon as they have come."""

    def __init__(self, slices: Sequence[str], group_by: str | None, *, are_needed: bool) -> None:
        self._slices = slices
        self._needed = (
            dict.fromkeys(slices, "slices") | ({group_by: "group_by"} if group_by else {}) if are_needed else {}
        )
        self._seen = defaultdict[str, set[str | None]](set)

    def __call__(self, batch: Columns) -> None:
        for key in (key for key in self._needed if (key, "note") not in batch):
            known = list(dict.fromkeys(name for name, _ in batch))
            raise InputError(
                f'{self._needed[key]} names "{key}", which eval_step does not return.{did_you_mean(key, known)} '
                f"Return it with one value per example. Its keys: {listing(known)}."
            )
        for key in (key for key in self._slices if (key, "note") in batch):
            self._seen[key].update(batch[key, "note"].tolist())
            refuse_too_many(key, self._seen[key])
