"""The table that a terminal shows while a sweep runs."""

import bisect
import itertools
from collections.abc import Collection, Mapping
from typing import Any

from keepbest.planning.sweeps.standings import values_line
from keepbest.planning.sweeps.study import Study, best_score, trial_of
from keepbest.results.wording import number as worded
from keepbest.store.ranking import cost
from keepbest.store.records import Mode
from keepbest.store.runs import StoredRun

_SHOWN = 12

_Rank = tuple[bool, float, int]  # Whether a trial lacks a score, its cost, and its number.


class LiveTable:
    """The trials are kept in order, so that showing the first few takes no longer as the sweep grows."""

    def __init__(self, study: Study, metric: str) -> None:
        self._metric, self._total = metric, len(study.settings) * study.design.repeats
        self._ranks = {number: _rank(number, run, study.mode) for number, run in study.runs.items()}
        self._order = sorted(self._ranks.values())
        self._ended = set(filter(study.has_ended, study.runs))

    def note(self, study: Study, number: int) -> None:
        """This trial has come back from its workers."""
        if number in self._ranks:
            del self._order[bisect.bisect_left(self._order, self._ranks[number])]
        self._ranks[number] = _rank(number, study.runs[number], study.mode)
        bisect.insort(self._order, self._ranks[number])
        if study.has_ended(number):
            self._ended.add(number)

    def progress(
        self, study: Study, pruned: Collection[int], running: Collection[int], news: Mapping[int, StoredRun]
    ) -> dict[str, Any]:
        """Those that are running, and the best of the others. `news` are fresher than the study's runs."""
        active = {number: run for number in running if (run := news.get(number) or study.runs.get(number))}
        first = sorted(active.items(), key=lambda one: _rank(one[0], one[1], study.mode))
        others = ((number, study.runs[number]) for _, _, number in self._order if number not in running)
        table = [("run", "status", "step", f"best {self._metric}", "values")]
        for number, run in itertools.islice(itertools.chain(first, others), _SHOWN):
            status = "running" if number in running else "pruned" if number in pruned else run.state.status
            score, values = worded(best_score(run)) if run.best else "", values_line(trial_of(run).values)
            table.append((run.name, status.replace("stopped", "paused"), str(run.state.step), score, values))
        return {"done": len(pruned) + len(self._ended), "total": self._total, "unit": "trial", "table": table}


def _rank(number: int, run: StoredRun, mode: Mode) -> _Rank:
    return (False, cost(best_score(run), mode), number) if run.best else (True, 0, number)
