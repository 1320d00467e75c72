"""Why a run or a checkpoint must stay, and which of a run's lasting pins an alias relies on."""

import functools
from collections import defaultdict
from collections.abc import Collection

from keepbest.errors import (
    AccessDeniedError,
    DamagedCheckpointError,
    InvalidFileError,
    KeepbestError,
    MissingFileError,
    NewerFormatError,
    StoreError,
    listing,
)
from keepbest.store.aliases import Alias, Holder, aliases_of
from keepbest.store.finding import experiments, survey
from keepbest.store.links import in_words, is_inside, is_link, link_to_run, links_in, real
from keepbest.store.location import Location
from keepbest.store.names import step_folder
from keepbest.store.records import Pin, RunState, Saved
from keepbest.store.runs import StoredRun
from keepbest.store.upkeep.idle import is_live

KEEP_TAG = "keep"


class Promotions:
    """Which lasting pins the store's aliases rely on. A run that is linked, copied or renamed takes its pins along."""

    def __init__(self, storage: Location) -> None:
        self._storage, self._is_complete = storage, True

    def inherited(self, run: StoredRun) -> list[Pin]:
        """Those that an alias made for a run in another folder, and does not need here."""
        named = [pin for pin in run.state.pins if pin.until is None and pin.holder in self._holders]
        return [pin for pin in named if not any(_may_mean(run, *pair) for pair in self._holders[pin.holder])]

    def unclaimed(self, run: StoredRun) -> list[Pin]:
        """Those that no alias names. None, while some alias cannot be read."""
        unnamed = [pin for pin in run.state.pins if pin.until is None and pin.holder not in self._holders]
        return unnamed if self._is_complete else []

    def orphaned_alias(self, run: StoredRun, pin: Pin) -> Alias | None:
        """The alias that made this pin, if it can no longer find the run."""
        pairs = self._holders.get(pin.holder, ()) if pin.until is None else ()
        return next((alias for alias, holder in pairs if _folder_of(alias, holder) is None), None)

    @functools.cached_property
    def _holders(self) -> dict[str, list[tuple[Alias, Holder]]]:
        """By their pins."""
        holders = defaultdict(list)
        for name in experiments(self._storage):
            try:
                for alias in aliases_of(self._storage, name):
                    for holder in alias.state().holders:
                        holders[str(holder.pin)].append((alias, holder))
            except (InvalidFileError, NewerFormatError, AccessDeniedError):
                self._is_complete = False
        return dict(holders)


def _may_mean(run: StoredRun, alias: Alias, holder: Holder) -> bool:
    """A present holder whose run is gone may have been renamed to this one."""
    folder = _folder_of(alias, holder)
    return folder == real(run.folder) if folder else holder == alias.state().current


def _folder_of(alias: Alias, holder: Holder) -> Location | None:
    try:
        return real(alias.checkpoint_of(holder).run.folder)
    except KeepbestError as error:
        if type(error) is StoreError:
            raise
        return None


def why_held(state: RunState, checkpoints: Collection[Saved], now: float, void: Collection[Pin]) -> str | None:
    """What the run's own journal says. Asked again in the entry that removes, which orders it against a new pin."""
    if state.tags.get(KEEP_TAG, "false").lower() not in ("false", "no", "0"):
        return f'it has the tag {KEEP_TAG}={state.tags[KEEP_TAG]}, which "keepbest tag RUN {KEEP_TAG}=" takes off'
    steps = {saved.id: saved.step for saved in checkpoints}
    for pin in (pin for pin in state.pins if pin not in void):
        if pin.checkpoint in steps and pin.until is None:
            return (
                f"step {steps[pin.checkpoint]} is pinned by a promotion to {pin.holder.split(':')[1]}. "
                'If that was cut short, "keepbest repair" releases the pin after an hour'
            )
        if pin.checkpoint in steps and pin.until and pin.until > now:
            return f"step {steps[pin.checkpoint]} is pinned by a job that reads it. A dead job's pin lasts 15 minutes"
    return None


def behind(link: Location, run: Location) -> str:
    """Why a run that is reached through a link stays, with the way to remove it all the same."""
    home = real(run / "journal").parent
    if link == run:
        way = f'"keepbest rm {run.parent.parent.name}/{run.name}" removes the link'
    elif home.parent.name == "runs":
        way = f'Use "keepbest rm {home.parent.parent.name}/{home.name} --storage {home.parent.parent.parent}"'
    else:
        way = f"Delete {real(run)} yourself"
    return f"{in_words(link)}, and nothing is removed through a link. {way}"


class Protection:
    def __init__(self, storage: Location, now: float) -> None:
        self._storage, self._now, self.promotions = storage, now, Promotions(storage)
        self._named: dict[str, dict[tuple[str, str], str]] = {}

    def why(self, run: StoredRun, checkpoints: Collection[Saved], going: Collection[Location] = ()) -> str | None:
        """None if these may be removed. The runs in `going` are removed too, so their needs do not count."""
        if link := link_to_run(run.folder):
            return behind(link, run.folder)
        if is_live(run, self._now):
            return f"it is being trained by process {run.state.owner.pid} on {run.state.owner.host}"
        if named := self.why_named(run, checkpoints):
            return named
        void, steps = self.promotions.inherited(run), {saved.id: saved.step for saved in checkpoints}
        for pin in (pin for pin in run.state.pins if pin.checkpoint in steps and pin not in void):
            if alias := self.promotions.orphaned_alias(run, pin):
                return (
                    f"step {steps[pin.checkpoint]} was {alias} when the run had another name. "
                    "Promote it again, or another checkpoint, with --force"
                )
        if held := why_held(run.state, checkpoints, self._now, void):
            return held
        for saved in checkpoints:
            if children := [child for child in self._waiting.get(saved.id, ()) if child.folder not in going]:
                return f"{listing(children)} starts from step {saved.step}, and has saved nothing of its own yet"
        return None

    def why_named(self, run: StoredRun, checkpoints: Collection[Saved]) -> str | None:
        named = self._named_by_aliases(run.experiment)
        hows = ((saved.step, named.get((run.name, saved.id))) for saved in checkpoints)
        return next((f"step {step} {how}" for step, how in hows if how), None)

    def why_linked(self, run: StoredRun, saved: Saved | None = None) -> str | None:
        """Whether a link elsewhere in the store leads into the run; or to the folder of one checkpoint, or into it."""
        home = real(run.folder)
        part = home / step_folder(saved.step) if saved else home
        for link, target in self._links.items():
            if not is_inside(link, run.folder) and (is_inside(target, part) or (saved and target == part.parent)):
                return f"{in_words(link)}. Remove that link first"
        return None

    @functools.cached_property
    def _links(self) -> dict[Location, Location]:
        """With their targets. Other folders than experiments are not searched, since they may hold anything."""
        if not self._storage.is_local:
            return {}
        links = list(filter(is_link, (self._storage / name for name in self._storage.names())))
        for folder in (self._storage / name for name in experiments(self._storage)):
            links += [] if is_link(folder) else links_in(folder)
        return {link: real(link) for link in links}

    def _named_by_aliases(self, experiment: str) -> dict[tuple[str, str], str]:
        if experiment not in self._named:
            named: dict[tuple[str, str], str] = {}
            for alias in aliases_of(self._storage, experiment):
                holders = alias.state().holders
                named |= {(one.run, one.checkpoint.id): f"is what {alias} can be rolled back to" for one in holders}
                named |= {(one.run, one.checkpoint.id): f"is {alias}" for one in holders[-1:]}
            self._named[experiment] = named
        return self._named[experiment]

    @functools.cached_property
    def _waiting(self) -> dict[str, list[StoredRun]]:
        """By the id of their parent. Once a run has a checkpoint, it needs no other run."""
        waiting = defaultdict(list)
        runs = (run for name in experiments(self._storage) for run in survey(self._storage / name / "runs").runs)
        for run in (run for run in runs if not run.state.kept):
            try:
                parent = run.start.parent
            except (MissingFileError, InvalidFileError, DamagedCheckpointError):  # It cannot be resumed anyway.
                continue
            if parent:
                waiting[parent.id].append(run)
        return waiting
