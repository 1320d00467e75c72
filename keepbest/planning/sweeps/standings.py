"""What a sweep has found, and how far that can be trusted."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from keepbest.planning.sweeps.study import Study, best_score, trial_of
from keepbest.results.wording import interval, key_and_value, number
from keepbest.store.evaluations import Interval
from keepbest.store.ranking import cost
from keepbest.store.runs import StoredRun
from keepbest.store.selection import rank_runs


@dataclass(frozen=True)
class Standing:
    """Of one setting."""

    values: dict[str, Any]
    runs: list[StoredRun]
    status: str  # finished, pruned, failed or unfinished.
    scores: list[float]  # By trial. Empty unless each has one on the same data as the rest.

    @property
    def score(self) -> float | None:
        return statistics.fmean(self.scores) if self.scores else None

    def to_json(self) -> dict[str, Any]:
        facts = {"values": self.values, "runs": [run.name for run in self.runs], "status": self.status}
        return facts | {"score": self.score, "interval": (bounds := _interval(self.scores)) and list(bounds)}


def standings(study: Study) -> list[Standing]:
    """Best first. Settings that were trained to the end come before the others."""
    pruned, ranking = study.next_pieces()[1], rank_runs(list(study.runs.values()), None)
    comparable = {entry.run.name for entry in ranking.entries} if ranking else set()
    found = []
    for setting in study.settings:
        numbers, runs = study.numbers(setting), study.runs_of(setting)
        tests = {
            "failed": any(map(study.has_failed, numbers)),
            "finished": all(map(study.has_ended, numbers)),
            "pruned": not pruned.isdisjoint(numbers),
            "unfinished": True,
        }
        scores = (
            [best_score(run) for run in runs] if sum(run.name in comparable for run in runs) == len(numbers) else []
        )
        if runs:
            found.append(Standing(study.values(setting) or {}, runs, next(key for key in tests if tests[key]), scores))
    return sorted(
        found, key=lambda one: (one.score is None, one.status != "finished", cost(one.score or 0, study.mode))
    )


def summary(study: Study) -> dict[str, Any]:
    ranked, pruned = standings(study), study.next_pieces()[1]
    winners = rank_runs(ranked[0].runs, None) if ranked and ranked[0].scores else None
    overall = rank_runs([run for run in study.runs.values() if run.best], None)
    notes = [*_cautions([one for one in ranked if one.scores], study), *(overall.notes if overall else ())]
    if overall and len(overall.board.data) > math.prod(map(len, study.design.repeat.values())):
        notes.append("Some settings make other validation data. The ranking holds if their scores mean the same.")
    runs = [run for _, run in sorted(study.runs.items())]
    stopped = [study.runs[number].state for number in pruned]
    saved = (
        None
        if any(not state.total_steps for state in stopped)
        else sum(int(state.total_steps or 0) - state.step for state in stopped)
    )
    return {
        "name": study.design.name,
        "experiment": runs[0].experiment if runs else None,
        "metric": runs[0].state.metric if runs else None,
        "mode": study.mode,
        "trials": [
            run.to_json() | {"values": trial_of(run).values, "pruned": trial_of(run).number in pruned} for run in runs
        ],
        "settings": [one.to_json() for one in ranked],
        "best": winners.entries[0].to_json() if winners else None,
        "steps": {"taken": sum(run.state.step for run in runs), "saved": saved},
        "notes": notes,
    }


def values_line(values: Mapping[str, Any]) -> str:
    return " ".join(key_and_value(key.removeprefix("params."), value, 40) for key, value in values.items())


def table_of(result: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    """The header and the rows of a `summary`, as people read them."""
    has_seeds = any(len(one["runs"]) > 1 for one in result["settings"])
    header = ["runs" if has_seeds else "run", "status", f"{'mean' if has_seeds else 'best'} {result['metric']}"]
    rows = [
        [
            " to ".join(dict.fromkeys([one["runs"][0], one["runs"][-1]])),
            one["status"],
            "" if one["score"] is None else number(one["score"]),
            *([interval(one["interval"])] if has_seeds else []),
            values_line(one["values"]),
        ]
        for one in result["settings"]
    ]
    return [*header, *(["95% interval"] if has_seeds else []), "values"], rows


def _cautions(scored: Sequence[Standing], study: Study) -> list[str]:
    if len(scored) < 2:
        return []
    (first, second, *_), notes = scored, []
    gap = _interval([ours - theirs for ours, theirs in zip(first.scores, second.scores, strict=True)])
    if second.status != "finished":
        notes.append("No other setting was trained to the end, so the winner's lead is not measured.")
    elif gap is None:
        notes.append(
            "With one seed each, the winner cannot be told from the runner-up. Add seeds: [0, 1, 2] to a new sweep."
        )
    else:
        verdict = "cannot be told from" if gap[0] <= 0 <= gap[1] else "is ahead of"
        unit = "run by run" if study.design.repeat else "seed by seed"
        notes.append(
            f"The winner {verdict} the runner-up: {unit}, the 95% interval of their difference is "
            f"{interval(gap, signed=True)}."
        )
    return [
        *notes,
        f"Its validation score flatters it, as the best of {len(scored)}. Report its score on the test split.",
    ]


def _interval(scores: Sequence[float]) -> Interval | None:
    """Student's, over a setting's trials."""
    if len(scores) < 2:
        return None
    from scipy.special import stdtrit

    half = float(stdtrit(len(scores) - 1, 0.975)) * statistics.stdev(scores) / math.sqrt(len(scores))
    return statistics.fmean(scores) - half, statistics.fmean(scores) + half
