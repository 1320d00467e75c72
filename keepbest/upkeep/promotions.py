"""Which of a run's lasting pins an alias relies on. A run that is copied or renamed by hand takes its pins along."""

import functools
from collections import defaultdict

from keepbest.errors import AccessDeniedError, InvalidFileError, KeepbestError, NewerFormatError, StoreError
from keepbest.store.aliases import Alias, Holder, aliases_of
from keepbest.store.finding import experiments
from keepbest.store.links import real
from keepbest.store.location import Location
from keepbest.store.records import Pin
from keepbest.store.runs import StoredRun


class Promotions:
    """Of a whole store, since a link or a copy may have taken a run into another experiment."""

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
