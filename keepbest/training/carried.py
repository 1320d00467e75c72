"""What a checkpoint carries besides the recipe's items, so that a resume finds everything as it was."""

import functools
import logging
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer

from keepbest.checkpoint.items import LoopState, anchor
from keepbest.distributed.peers import Peers
from keepbest.errors import InputError, listing
from keepbest.recipes.authors import is_users_file
from keepbest.recipes.effects import process_settings
from keepbest.recipes.first_state import FIRST_ITEM, FirstState
from keepbest.recipes.inspection import find_items, search_in
from keepbest.recipes.loose import LOOSE_ITEM, Changes, LooseState
from keepbest.recipes.recipe import Recipe
from keepbest.store.differences import differences
from keepbest.store.records import Difference
from keepbest.training.gradients import Gradients
from keepbest.training.overwriting import (
    keep_new_buffers,
    numbers_in_items,
    numbers_of,
    refuse_overwritten,
    single_buffers,
)
from keepbest.training.retuning import Asked
from keepbest.training.settings import Settings, check_extension, group_settings

log = logging.getLogger(__name__)


class Carried:
    """Made once the recipe is set up. `restored` follows a restore, and `enter` starts the loop."""

    def __init__(self, recipe: Recipe, first: FirstState, device: torch.device) -> None:
        self._recipe, self._first, self._device = recipe, first, device
        items = find_items(recipe)
        for item in items.values():
            anchor(item)
        self._kinds = _kinds(items)
        self._asked = Asked(items, speaks=recipe.run.rank == 0)
        self._settings: Settings = self._asked.settings
        self._changed: dict[str, Difference] = {}
        self._numbers: dict[str, float] = {}  # These two are as `setup` made them, where something has changed.
        self._buffers: dict[str, float] = {}
        self._gradients = Gradients()
        self._loose: LooseState | None = None
        self._waiting: Mapping[str, Any] = {}  # Loose state that was read, until the loop starts.
        self._groups: dict[str, list[dict[str, Any]]] = {}

    def refuse_other_kinds(self, loop: Mapping[str, Any]) -> None:
        """Before a restore, given the checkpoint's record of the loop."""
        for name, kind in loop.get("kinds", {}).items():
            if self._kinds.get(name, kind) != kind:
                raise InputError(
                    f"self.{name} was replaced by a {kind} during fit, and setup makes a {self._kinds[name]}, which "
                    "cannot take its state. Start a new run with init_from, and make each an attribute of its own."
                )

    def expect(self, changed: Mapping[str, Difference]) -> None:
        """Before a restore, given how the run differs from what the checkpoint was trained with."""
        self._changed = {key: found for key, found in changed.items() if key not in ("data", "seed")}
        if self._changed:
            items = find_items(self._recipe)
            self._numbers = numbers_in_items(items) | numbers_of(self._first.overwritten)
            self._buffers = {path: buffer.item() for path, buffer in single_buffers(items).items()}

    def restored(self, loop: dict[str, Any], loose: Mapping[str, Any], step: int, total: int | None) -> None:
        items, first = find_items(self._recipe), loop.get("settings", {})
        if self._changed:
            settings = differences(first, self._asked.settings)  # A rate may also have changed in the code.
            self._changed |= {
                f"rate of self.{path}": found for path, found in settings.items() if path.endswith(".lr") and found.then
            }
            refuse_overwritten(self._numbers, numbers_in_items(items), self._changed)
            keep_new_buffers(items, self._buffers, self._changed)
            first = self._asked.take_effect(first, self._changed)
        check_extension(items, first, self._asked.settings, step, total)
        self._settings = first or self._settings
        self._gradients.restore(items, loop.pop("gradients", {}))
        self._waiting = loose.get("entries", {})
        self._groups = {name: group_settings(item) for name, item in items.items() if isinstance(item, Optimizer)}
        if (lost := loose.get("lost")) and self._recipe.run.rank == 0:
            log.warning(
                "%s could not be saved, so this resume is exact only if nothing depends on that.", listing(lost)
            )

    def enter(self, dataset: Any, caller: FrameType | None) -> None:
        """After whatever `fit` does before its loop, which it does again on a resume."""
        if self._loose is not None:
            return
        items, variables = find_items(self._recipe), _variables_of(caller)
        self._loose = LooseState(
            lambda: {"self": self._recipe, "dataset": dataset} | variables() | process_settings(),
            lambda: find_items(self._recipe),
            functools.partial(search_in, self._recipe),
        )
        asked = numbers_of(self._loose.values_at(self._waiting)) if self._changed else {}
        self._loose.restore(self._waiting, self._device)
        refuse_overwritten(asked, numbers_of(self._loose.values_at(self._waiting)) if asked else {}, self._changed)
        if self._recipe.run.rank == 0:
            self._loose.tell_of_restore()
        for name, groups in self._groups.items():  # Building a scheduler resets the learning rate.
            for group, was in zip(items[name].param_groups, groups, strict=False):
                group.update(was)
        self._gradients.watch(items)
        self._waiting, self._groups = {}, {}

    def scored(self, changes: Changes) -> None:
        """Given what a validation has changed and left so."""
        if self._loose is not None:
            self._loose.note_scoring(changes)

    def for_loop_item(self, items: Mapping[str, Any]) -> dict[str, Any]:
        replaced = {name: kind for name, kind in _kinds(items).items() if self._kinds.get(name) != kind}
        return {"settings": self._settings, "gradients": self._gradients.unused(items), "kinds": replaced}

    def own_items(self, items: Mapping[str, Any], peers: Peers) -> dict[str, LoopState]:
        """Each is left out where no worker has anything for it."""
        loose: dict[str, Any] = {"entries": self._waiting}
        if self._loose is not None:
            loose = {"entries": self._loose.collect(), "lost": self._loose.lost}
            if peers.rank == 0:
                self._loose.warn_of_losses()
        states = {FIRST_ITEM: self._first.collect(items), LOOSE_ITEM: loose if any(loose.values()) else {}}
        needed = {name for some in peers.gather([name for name in states if states[name]]) for name in some}
        return {name: LoopState(**state) for name, state in states.items() if name in needed}

    def loose_paths(self) -> list[str]:
        """What has changed since training began and belongs to no item, whether or not it can be saved."""
        if self._loose is None:
            return []
        items = tuple(f"self.{name}{then}" for name in find_items(self._recipe) for then in ".[")
        return [path for path in self._loose.collect() if not path.startswith(items)] + self._loose.lost


def _kinds(items: Mapping[str, Any]) -> dict[str, str]:
    """A module is left out, since loading it checks its keys."""
    return {name: type(item).__name__ for name, item in items.items() if not isinstance(item, torch.nn.Module)}


def _variables_of(frame: FrameType | None) -> Callable[[], dict[str, Any]]:
    """The local variables that the user's own `fit` had on entering its loop."""
    frames = []
    while frame is not None and not (frame.f_code.co_name == "fit" and "TrainingRun" in frame.f_code.co_qualname):
        if is_users_file(frame.f_code.co_filename):
            frames.append((frame, set(frame.f_locals)))
        frame = frame.f_back
    return lambda: {
        f"{name} in {found.f_code.co_name}": value
        for found, names in frames
        for name, value in found.f_locals.items()
        if name in names
    }
