"""`keepbest rank`."""

import logging
from typing import Annotated

from cyclopts import Parameter

from keepbest.cli import terminal
from keepbest.cli.options import Json, Storage
from keepbest.errors import InputError, listing
from keepbest.results.wording import number
from keepbest.store import resolution
from keepbest.store.finding import is_pattern, look_for_runs
from keepbest.store.leaderboards import current, leaderboards
from keepbest.store.location import open_storage
from keepbest.store.preferences import prefer
from keepbest.store.records import as_json, shown
from keepbest.store.recovery import mended
from keepbest.store.selection import described
from keepbest.system.provenance import user_name

log = logging.getLogger(__name__)


def rank(
    scope: Annotated[str, Parameter(help="EXPERIMENT, or EXPERIMENT/RUN to make that run's leaderboard current.")],
    /,
    *,
    storage: Storage = None,
    json: Json = False,
) -> None:
    """List an experiment's leaderboards, or choose the one that @best means."""
    root, (experiment, _, name) = open_storage(storage), scope.rstrip("/").partition("/")
    if "@" in scope or is_pattern(name):
        raise InputError(
            f'rank takes an experiment or one run, as in "keepbest rank digits/first", not "{scope[:200]}".'
        )
    found = look_for_runs(root, experiment)
    runs = [mended(run) for run in found.runs]
    if name:
        prefer(mended(look_for_runs(root, experiment, name).runs[0]), runs, user_name())
    runs, gone = resolution.without_deleted(runs, preference := resolution.preference_among(runs))
    with terminal.messages():
        for note in (*found.notes, *gone):
            log.warning("%s", note)
    chosen = current(boards := leaderboards(runs), preference)
    listed = [(board, chosen is not None and board is chosen[0], board.entries(runs)[0]) for board in boards]
    if json:
        entries = [
            {"metric": board.metric, "mode": board.mode, "as_of": as_json(board.as_of), "current": is_current}
            | {"runs": [run.name for run in board.runs], "best": best.to_json()}
            for board, is_current, best in listed
        ]
        terminal.show_json({"leaderboards": entries})
        return
    rows = [
        (
            "current" * is_current,
            f"{board.metric} ({board.mode})",
            described(board),
            shown(board.as_of) if board.as_of else "",
            f"{number(best.saved.metrics[board.metric])}  {best.run.name}@step={best.saved.step}",
            listing((run.name for run in board.runs), 4),
        )
        for board, is_current, best in listed
    ]
    if not rows:
        print(f"No run of {experiment} has a score yet.")
        return
    terminal.show_table(rows, ("", "metric", "validation data", "as of", "best", "runs"))
    if not chosen:
        print(f'None is current, so {experiment}@best names nothing. Choose with "keepbest rank {experiment}/RUN".')
