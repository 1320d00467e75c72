"""Which runs can be ranked against each other, and which such group `@best` means. No I/O happens here."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from keepbest.store.documents import Record
from keepbest.store.ranking import cost, ranked, scored
from keepbest.store.records import Mode, Saved
from keepbest.store.runs import StoredCheckpoint, StoredRun

_Key = tuple[str, Mode, str | None]  # A metric, its direction, and the fingerprint of the validation data.


class Preference(Record):
    """The leaderboard that `keepbest rank` made current."""

    metric: str
    mode: Mode
    data: str | None
    newest: datetime | None  # The latest date of any finished run at the time. A run of a later date takes over.
    user: str | None = None


@dataclass(frozen=True)
class Leaderboard:
    metric: str
    mode: Mode
    data: frozenset[str | None]  # It has several fingerprints only where a sweep's settings shape the examples.
    runs: list[StoredRun]  # Oldest first.

    @property
    def as_of(self) -> datetime | None:
        newest = newest_dated(self.runs)
        return newest.state.as_of if newest else None

    def ranked(self, run: StoredRun) -> list[Saved]:
        """The checkpoints that any run has on this leaderboard, best first."""
        own = [saved for saved in scored(run.state.checkpoints, self.metric) if saved.data_of(self.metric) in self.data]
        return ranked(own, self.metric, self.mode, own[-1].data_of(self.metric)) if own else []

    def entries(self, runs: Sequence[StoredRun]) -> list[StoredCheckpoint]:
        """The best of each run, best first. A run that watches another metric competes too, if it has this one."""
        found = [StoredCheckpoint(run, own[0]) for run in runs if (own := self.ranked(run))]
        return sorted(found, key=lambda entry: (cost(entry.saved.metrics[self.metric], self.mode), entry.saved.time))


def leaderboards(runs: Sequence[StoredRun], metric: str | None = None, mode: Mode | None = None) -> list[Leaderboard]:
    """By each run's own metric, unless one is given. They come in the order of their first runs."""
    keyed = [
        (run, key) for run in sorted(runs, key=lambda run: run.state.created) if (key := key_of(run, metric, mode))
    ]
    joined = {key: {key} for _, key in keyed}
    sweeps = defaultdict[object, list[_Key]](list)
    for run, key in keyed:
        if run.state.trial:
            sweeps[run.state.trial.sweep, run.state.as_of, key[:2]].append(key)
    for keys in sweeps.values():
        union = set().union(*(joined[key] for key in keys))
        joined |= dict.fromkeys(union, union)
    members = defaultdict[int, list[tuple[StoredRun, _Key]]](list)
    for run, key in keyed:
        members[id(joined[key])].append((run, key))
    return [
        Leaderboard(some[0][1][0], some[0][1][1], frozenset(key[2] for _, key in some), [run for run, _ in some])
        for some in members.values()
    ]


def key_of(run: StoredRun, metric: str | None = None, mode: Mode | None = None) -> _Key | None:
    """A run belongs where it scored last. None if it has no finite score."""
    metric, mode = metric or run.state.metric, mode or run.state.mode
    candidates = scored(run.state.checkpoints, metric) if metric else []
    return (metric, mode, candidates[-1].data_of(metric)) if metric and mode and candidates else None


def newest_dated(runs: Sequence[StoredRun]) -> StoredRun | None:
    """The finished run of the latest date. Of several the first counts, so that a second try takes nothing over."""
    dated = [(run.state.as_of, run) for run in runs if run.state.as_of and run.state.status == "finished"]
    return max(dated, key=lambda pair: (pair[0], -pair[1].state.created))[1] if dated else None


def current(boards: Sequence[Leaderboard], preference: Preference | None) -> tuple[Leaderboard, StoredRun] | None:
    """The leaderboard that `@best` means, and the run that makes it so. None where nothing has said which."""
    members = [(board, run) for board in boards for run in board.runs]
    newest = newest_dated([run for _, run in members])
    date = newest.state.as_of if newest else None
    if preference and not (date and (preference.newest is None or date > preference.newest)):
        named = [(board, run) for board, run in members if key_of(run, board.metric, board.mode) == _key(preference)]
        # A reference may ask for another metric than the runs watch, and then means the same data.
        named = named or [(board, run) for board, run in members if key_of(run) == _key(preference)]
        if named:
            return named[0]
    if newest:
        return next(pair for pair in members if pair[1] is newest)
    trained = [(board, run) for board, run in members if not run.state.is_import]
    if len({id(board) for board, _ in trained}) > 1:
        return None
    return next(iter(trained or members), None)


def _key(preference: Preference) -> _Key:
    return preference.metric, preference.mode, preference.data
