"""The paired difference between two evaluations of the same examples."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keepbest.errors import InputError
from keepbest.results.columns import GROUP, ID, KEY, Columns, groups
from keepbest.results.intervals import (
    Evidence,
    by_group,
    difference_interval,
    linearised,
    of_interval,
    of_means,
    of_terms,
    student,
    unpaired_interval,
)
from keepbest.results.tables import read_columns
from keepbest.results.wording import CodeUsed
from keepbest.store.evaluations import Evaluation, Interval, SliceScores, StoredEvaluation
from keepbest.store.ranking import cost
from keepbest.store.runs import StoredRun, json_numbers
from keepbest.system.secrets import alike

SHOWN_EXAMPLES = 10


@dataclass(frozen=True)
class Difference:
    a: float
    b: float
    interval: Interval | None  # Of a - b.
    evidence: Evidence | None = None

    @property
    def value(self) -> float:
        return self.a - self.b

    @property
    def reading(self) -> str:
        if self.interval is None:
            return ""
        return "higher" if self.interval[0] > 0 else "lower" if self.interval[1] < 0 else "within noise"


@dataclass(frozen=True)
class Comparison:
    a: StoredEvaluation
    b: StoredEvaluation
    differences: dict[str, Difference]
    changed_metric: str | None
    changed: list[dict[str, Any]]  # The examples on which that metric changed most.
    paired: bool = True
    code: tuple[CodeUsed, CodeUsed] = ("current", "current")

    def to_json(self) -> dict[str, Any]:
        return {
            "a": self.a.checkpoint.to_json(),
            "b": self.b.checkpoint.to_json(),
            "split": self.a.record.split,
            "examples": self.a.record.examples,
            "metrics": {
                name: json_numbers({"a": found.a, "b": found.b, "difference": found.value})
                | {"interval": found.interval and list(found.interval), "reading": found.reading}
                for name, found in self.differences.items()
            },
            "paired": self.paired,
            "code": dict(zip("ab", self.code, strict=True)),
            "changed_metric": self.changed_metric,
            "changed": self.changed,
        }


def compare(a: StoredEvaluation, b: StoredEvaluation) -> Comparison:
    # Rows are stored in the order of their keys, so equal keys mean that the rows are paired.
    ours, theirs = read_columns(a), read_columns(b)
    if a.record.data != b.record.data or not np.array_equal(ours[KEY], theirs[KEY]):
        raise _unpaired(a, b, len(np.intersect1d(ours[KEY], theirs[KEY])))
    differences = {
        name: _difference(name.removeprefix(f"{a.record.split}_"), name, (a.record, b.record), (ours, theirs))
        for name in a.record.metrics
        if name in b.record.metrics
    }
    if not differences:
        raise InputError(f"{a.checkpoint} and {b.checkpoint} have no metric in common. Score both with one recipe=...")
    key = main_key(a, {key for key, role in ours if role == "value" and (key, role) in theirs})
    changed = _most_changed(ours, theirs, key) if key else []
    return Comparison(a, b, differences, key and f"{a.record.split}_{key}", changed)


def compare_each(
    a: Mapping[CodeUsed, StoredEvaluation], b: Mapping[CodeUsed, StoredEvaluation]
) -> dict[tuple[CodeUsed, CodeUsed], Comparison]:
    """Under each code. Where preprocessing keeps some from being paired, they are compared as independent samples.

    One pair at least must show that the two are scored on the same examples.
    """
    found, refusals = {}, []
    for codes in ((ours, theirs) for ours in a for theirs in b):
        first, second = a[codes[0]], b[codes[1]]
        try:
            comparison = compare(first, second)
        except InputError as error:
            refusals.append(error)
            comparison = Comparison(first, second, _independent(first.record, second.record), None, [], paired=False)
        found[codes] = dataclasses.replace(comparison, code=codes)
    if len(refusals) == len(found):
        raise refusals[0]
    return {codes: comparison for codes, comparison in found.items() if comparison.differences}


def as_asked(a: Mapping[CodeUsed, StoredEvaluation], b: Mapping[CodeUsed, StoredEvaluation]) -> Comparison:
    """Each under the code that was asked for, with today's data files or its old ones, whichever suit it better.

    Another's code counts only if nothing else gives a common metric.
    """

    def rank(side: Mapping[CodeUsed, StoredEvaluation], code: CodeUsed) -> tuple[bool, float]:
        state, record = side[code].run.state, side[code].record
        value = record.metrics.get(f"{record.split}_{side[code].run.watched}", math.nan)
        is_anothers = code not in (next(iter(side)), "stored", "original")
        return is_anothers, float(f"{cost(value, state.mode):.6g}") if state.mode and math.isfinite(value) else math.inf

    return min(compare_each(a, b).values(), key=lambda found: (rank(b, found.code[1]), rank(a, found.code[0])))


def _independent(a: Evaluation, b: Evaluation) -> dict[str, Difference]:
    return {name: _of_intervals(name, a, b) for name in a.metrics if name in b.metrics}


def _of_intervals(metric: str, a: Evaluation | SliceScores, b: Evaluation | SliceScores) -> Difference:
    """As if the two were independent samples. Where only one knows of groups, its error stands for the other's."""
    ours, theirs, of_a, of_b = a.metrics[metric], b.metrics[metric], a.intervals[metric], b.intervals[metric]
    if a.groups and not b.groups:
        of_b = of_a and (of_a[0] - ours + theirs, of_a[1] - ours + theirs)
    elif b.groups and not a.groups:
        of_a = of_b and (of_b[0] - theirs + ours, of_b[1] - theirs + ours)
    interval = unpaired_interval(ours, of_a, theirs, of_b)
    units = [one.groups or one.examples for one in (a, b)]
    units += [sum(term is not None for term in one.terms[metric]) for one in (a, b) if metric in one.terms]
    return Difference(ours, theirs, interval, of_interval(ours - theirs, interval, a.examples, min(units)))


def main_key(evaluation: StoredEvaluation, keys: set[str]) -> str | None:
    """The per-example score that best tells examples apart: the run's own metric, else the loss."""
    return next((key for key in (evaluation.run.watched, "loss", *sorted(keys)) if key in keys), None)


def per_example(columns: Columns, key: str) -> np.ndarray:
    """Each example's own mean. One with nothing to count has 0."""
    values, counts = columns[key, "value"], columns.get((key, "count"))
    return values if counts is None else np.divide(values, counts, out=np.zeros_like(values), where=counts != 0)


def notes_at(columns: Columns, row: int) -> dict[str, str]:
    return {key: _rounded(values[row])[:300] for (key, role), values in columns.items() if role == "note"}


def _rounded(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"[{' '.join(map(_rounded, value[:100]))}]"
    return f"{value:.6g}" if isinstance(value, float | np.floating) else str(value)


def by_slice(comparison: Comparison, key: str, metric: str) -> dict[str, Difference] | None:
    """In A's slices of a paired comparison. None where a whole-split metric was not scored on them for both."""
    a, b, name = comparison.a.record, comparison.b.record, metric.removeprefix(f"{comparison.a.record.split}_")
    sides, found = (read_columns(comparison.a), read_columns(comparison.b)), {}
    for label, rows in groups(sides[0][key, "note"]).items():
        ours, theirs = ({column: side[column][rows] for column in side if column[0] in (name, "")} for side in sides)
        scores = a.slices[key][label], b.slices.get(key, {}).get(label)
        if (name, "value") in ours and (name, "value") in theirs:
            means = [linearised(side[name, "value"], side.get((name, "count")))[0] for side in (ours, theirs)]
            scores = scores[0].but(metrics={metric: means[0]}), scores[0].but(metrics={metric: means[1]})
        if (
            scores[1] is None
            or scores[1].examples != len(rows)
            or not all(one and metric in one.metrics for one in scores)
        ):
            return None
        found[label] = _difference(name, metric, (scores[0], scores[1]), (ours, theirs))
    return found


def _difference(
    key: str, metric: str, scores: Sequence[Evaluation | SliceScores], sides: Sequence[Columns]
) -> Difference:
    a, b = (one.metrics[metric] for one in scores)
    ours, theirs = (side.get(GROUP) for side in sides)
    if all((key, "value") in side for side in sides):
        groups = theirs if ours is None else ours  # A champion's older code may not return them.
        first, second = (by_group((side[key, "value"], side.get((key, "count"))), groups) for side in sides)
        return Difference(a, b, difference_interval(first, second), of_means(first, second, scores[0].examples))
    terms = [np.array(one.terms.get(metric, []), float) for one in scores]
    if len(terms[0]) == len(terms[1]) > 0 and np.array_equal(np.asarray(ours), np.asarray(theirs)):
        apart = (terms[0] - terms[1])[~np.isnan(terms[0])]
        return Difference(a, b, student(a - b, apart), of_terms(a - b, apart, scores[0].examples))
    return _of_intervals(metric, scores[0], scores[1])


def worst_rows(columns: Columns, run: StoredRun) -> tuple[str, np.ndarray] | None:
    """By a run's own metric, or else the loss: that key, and the rows. Which end is the bad one is never guessed."""
    directions = {"loss": "min", run.watched: run.state.mode}
    key = next((key for key in (run.watched, "loss") if (key, "value") in columns), None)
    if key is None:
        return None
    values = per_example(columns, key)
    badness = np.nan_to_num(values if directions[key] == "min" else -values, nan=np.inf)
    return key, np.argsort(-badness, kind="stable")[:SHOWN_EXAMPLES]


def _most_changed(ours: Columns, theirs: Columns, key: str) -> list[dict[str, Any]]:
    a, b = per_example(ours, key), per_example(theirs, key)
    with np.errstate(invalid="ignore"):
        change = np.nan_to_num(np.abs(a - b), nan=math.inf)
    return [
        {"id": ours[ID][row : row + 1].tolist()[0]}
        | json_numbers({"a": float(a[row]), "b": float(b[row]), "difference": float(a[row]) - float(b[row])})
        | {"notes": notes_at(ours, row)}
        for row in np.argsort(-change, kind="stable")[:SHOWN_EXAMPLES]
        if change[row]
    ]


def _unpaired(a: StoredEvaluation, b: StoredEvaluation, shared: int) -> InputError:
    ours, theirs = a.record, b.record
    differing = [
        f"params.{name}" for name, value in ours.params.items() if not alike(theirs.params.get(name, value), value)
    ]
    fix = f"If one of {', '.join(differing)} chooses the data, override it for both. " if differing else ""
    return InputError(
        f'The examples of "{ours.split}" cannot be paired: {a.checkpoint} sees {ours.examples:,} and {b.checkpoint} '
        f"sees {theirs.examples:,}, with {shared:,} in common. {fix}"
        "If only the preprocessing differs, give the recipe an example_ids(split) method."
    )
