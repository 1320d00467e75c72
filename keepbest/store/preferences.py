"""An experiment's record of the leaderboard that somebody made current."""

from collections.abc import Sequence

from keepbest.errors import InputError, InvalidFileError
from keepbest.store.journal import Journal
from keepbest.store.leaderboards import Preference, key_of, newest_dated
from keepbest.store.location import Location
from keepbest.store.runs import StoredRun

FOLDER = "ranking"


def read_preference(experiment: Location) -> Preference | None:
    try:
        entry = Journal(experiment / FOLDER, Preference).newest()
    except InvalidFileError as error:
        raise InvalidFileError(
            f"{error} To choose the leaderboard again: keepbest rank {experiment.name}/RUN"
        ) from None
    return entry.state if entry else None


def prefer(run: StoredRun, runs: Sequence[StoredRun], user: str | None) -> None:
    """Make this run's leaderboard current. `runs` are all those of its experiment."""
    if (key := key_of(run)) is None:
        raise InputError(f'{run} has no checkpoint with a score, so it is on no leaderboard. See "keepbest ls {run}".')
    newest = newest_dated([other for other in runs if key_of(other)])
    preference = Preference(
        metric=key[0], mode=key[1], data=key[2], newest=newest.state.as_of if newest else None, user=user
    )
    journal = Journal(run.home / FOLDER, Preference)
    # The entry does not build on the last, so choosing again also mends a damaged record.
    journal.start_afresh("rank", preference, max(journal.numbers(), default=-1) + 1)
