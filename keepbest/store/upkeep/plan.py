"""What `rm` or `gc` would remove, and doing so. Any prefix of the work leaves a store that is whole."""

import contextlib
import functools
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from keepbest.errors import AccessDeniedError, InvalidFileError, StoreError
from keepbest.store.backends.base import Listed
from keepbest.store.deletion import erase, last_entry_if_removed
from keepbest.store.finding import survey
from keepbest.store.links import linked_folders, real
from keepbest.store.location import Location
from keepbest.store.names import is_of_a_run
from keepbest.store.pool import Pool
from keepbest.store.records import Pin, RunState, Saved
from keepbest.store.runs import StoredRun
from keepbest.store.upkeep.idle import ChangedError, change_idle
from keepbest.store.upkeep.protection import why_held

log = logging.getLogger(__name__)

Kind = Literal["run", "checkpoint", "link", "leftovers", "shared", "uploads", "logs"]


@dataclass
class Removal:
    what: str
    kind: Kind
    size: int
    do: Callable[[], object] = field(repr=False)
    run: Location | None = None  # The folder of the run that MLflow should hear about.
    version: str = ""  # Another one is other work than what was agreed to.

    def to_json(self) -> dict[str, Any]:
        return {"what": self.what, "kind": self.kind, "bytes": self.size}


@dataclass
class RemovalPlan:
    removals: list[Removal] = field(default_factory=list)
    kept: dict[str, str] = field(default_factory=dict)  # The reason, by what stays.

    def carry_out(self) -> "RemovalPlan":
        """Returns what was done. Runs are first all marked as removed, since the pool asks every journal."""
        done, marked = RemovalPlan(kept=dict(self.kept)), []
        try:
            for removal in sorted(self.removals, key=lambda removal: removal.kind == "shared"):
                try:
                    removal.do()
                except (ChangedError, AccessDeniedError, InvalidFileError) as error:
                    done.kept[removal.what] = str(error).rstrip(".")
                    continue
                done.removals.append(removal)
                marked += [removal.run] if removal.kind == "run" and removal.run else []
        except StoreError:
            with contextlib.suppress(StoreError):
                finish_removing(marked)
            raise
        finish_removing(marked)
        for folder in {folder.parent for folder in marked}:
            folder.remove_if_empty()
            folder.parent.remove_if_empty()
        return done

    def also_in(self, other: "RemovalPlan") -> "RemovalPlan":
        agreed = {(removal.what, removal.kind, removal.version) for removal in other.removals}
        return RemovalPlan(
            [removal for removal in self.removals if (removal.what, removal.kind, removal.version) in agreed], self.kept
        )

    def to_json(self, *, dry_run: bool) -> dict[str, Any]:
        return {
            "removed": [removal.to_json() for removal in self.removals],
            "bytes": sum(removal.size for removal in self.removals),
            "kept": [{"what": what, "why": why} for what, why in self.kept.items()],
            "dry_run": dry_run,
        }

    def add_run(self, run: StoredRun, void: Collection[Pin]) -> None:
        """`void` are pins that hold nothing here."""
        files = run.folder.files()
        self.kept |= {str(real(link)): f"the run only links to it, at {link}" for link in linked_folders(run.folder)}
        if others := [file.path for file in files if not is_of_a_run(file.path)]:
            more = f" and {len(others) - 1} more" if len(others) > 1 else ""
            self.kept[f"{run.folder / others[0]}{more}"] = "keepbest did not write it"
        size = freed(file for file in files if is_of_a_run(file.path))
        mark = functools.partial(_mark_removed, run, void)
        self.removals.append(Removal(str(run), "run", size, mark, run.folder, run.state.owner.token))

    def add_shared(self, pool: Pool, paths: Collection[str], going: Collection[Location]) -> None:
        """Those of the pool's files that only the runs which are going need."""
        if not (there := pool.in_doubt(paths, going)):
            return
        found = survey(pool.folder / "runs")
        unused = pool.unused_by(there, [run for run in found.runs if run.folder not in going])
        what = f"shared weights of {pool.folder.name}"
        if unused and (why := pool.why_needs_are_unknown(found)):
            self.kept[what] = why
        elif unused:
            files = (
                file
                for file in (pool.folder / "shared").files()
                if f"shared/{file.path}".removesuffix(".json") in unused
            )
            self.removals.append(
                Removal(what, "shared", sum(file.size for file in files), lambda: _release(pool, unused))
            )


def freed(files: Iterable[Listed]) -> int:
    """A file of the pool has a second name in each run that uses it, which takes no room."""
    return sum(file.size for file in files if not (file.identity and file.path.startswith("shared/")))


def without(checkpoints: Iterable[Saved], state: RunState) -> RunState:
    ids = {saved.id for saved in checkpoints}
    return state.but(
        removed_step=max([state.removed_step, *(saved.step for saved in state.kept if saved.id in ids)]),
        checkpoints=tuple(saved for saved in state.checkpoints if saved.id not in ids),
        damaged=tuple(mark for mark in state.damaged if mark.checkpoint.id not in ids),
        pins=tuple(pin for pin in state.pins if pin.checkpoint not in ids),
    )


def with_removed(checkpoints: Iterable[Saved], state: RunState) -> RunState:
    """`without`, for good: they are not listed again, even if they are whole."""
    going = list(checkpoints)
    return without(going, state).but(removed=(*state.removed, *(saved.id for saved in going)))


def change_unless_held(
    run: StoredRun, event: str, going: Callable[[RunState], Iterable[Saved]], void: Collection[Pin], **changes: object
) -> StoredRun:
    def change(state: RunState) -> RunState:
        if why := why_held(state, list(going(state)), time.time(), void):
            raise ChangedError(why)
        return with_removed(going(state), state).but(**changes)

    return change_idle(run, event, change)


def finish_removing(folders: Iterable[Location]) -> None:
    """The pool comes first, while the journals still say which of its files these runs used."""
    lasts = {folder: last for folder in folders if (last := last_entry_if_removed(folder))}
    used = defaultdict[Location, set[str]](set)
    for folder, last in lasts.items():
        used[folder.parent.parent].update(last.state.borrowed)
    for experiment, paths in used.items():
        Pool(experiment).release(paths, lasts)
    for folder in lasts:
        try:
            erase(folder)
        except AccessDeniedError as error:
            log.warning("%s Someone who may delete it can finish this with gc.", error)


def _mark_removed(run: StoredRun, void: Collection[Pin]) -> None:
    change_unless_held(run, "remove", lambda state: state.kept, void, status="removed", ended=time.time())


def _release(pool: Pool, paths: set[str]) -> None:
    if pool.paths() & paths and not pool.release(paths):
        raise ChangedError("a run needs them after all")
