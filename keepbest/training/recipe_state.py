"""What a checkpoint holds of a recipe besides its items, so that a resume finds everything as it was, or is refused."""

import logging
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import torch
from torch import nn

from keepbest.checkpoint.digest import digest
from keepbest.checkpoint.estimators import is_estimator
from keepbest.checkpoint.items import LoopState, anchor, capture
from keepbest.config.schema import Config
from keepbest.distributed.peers import Peers
from keepbest.distributed.wrappers import without_wrappers
from keepbest.errors import InputError, listing
from keepbest.internals.torch import persistent_buffers
from keepbest.recipe.base import Recipe
from keepbest.recipe.inspection import check_items, find_items, refuse_stray_parameters
from keepbest.state.attributes import Variables, torch_settings
from keepbest.state.authors import OwnCode
from keepbest.state.initial import FIRST_ITEM, FirstState
from keepbest.state.loose import LOOSE_ITEM, LooseState
from keepbest.state.snapshot import Snapshot, scope_of
from keepbest.state.traces import Traces
from keepbest.store.differences import accepting
from keepbest.store.records import Difference
from keepbest.system.logs import Warnings
from keepbest.training.gradients import Gradients
from keepbest.training.optimizer_settings import OptimizerSettings

log = logging.getLogger(__name__)


class RecipeState:
    """Made once the recipe is set up. `restored` follows a restore, and `enter` starts the loop."""

    def __init__(
        self, recipe: Recipe, first: FirstState, set_up: Snapshot, traces: Traces, config: Config, peers: Peers
    ) -> None:
        """`set_up` is a snapshot from right after `setup`."""
        self._recipe, self._first, self._set_up, self._traces = recipe, first, set_up, traces
        self._config, self._peers = config, peers
        items = find_items(recipe)
        for item in items.values():
            anchor(item)
        self._names, self._kinds = set(items), _kinds(items)
        self.settings = OptimizerSettings(items, speaks=peers.rank == 0)
        buffers = _buffers(items)
        self._numbers = {path: buffer.detach().clone() for path, buffer in buffers.items() if buffer.numel() == 1}
        self._origins = first.origins | {path: digest(buffer, portable=True) for path, buffer in buffers.items()}
        self._changed: list[str] = []
        self._gradients, self._warnings = Gradients(), Warnings(speaks=peers.rank == 0)
        self._loose: LooseState | None = None
        self._waiting: Mapping[str, Any] = {}  # The loose state that was read, until the loop starts.
        self._are_optimizers_unchecked = True  # Their state exists only after a step.
        self._had_a_worker = True  # Whether the checkpoint was saved with a worker of this rank.

    def items(self) -> dict[str, Any]:
        """An estimator that `fit` makes is loose state. Any other late item is refused."""
        items = {
            name: item
            for name, item in find_items(self._recipe).items()
            if name in self._names or not is_estimator(item)
        }
        if late := sorted(set(items) - self._names):
            raise InputError(
                f"self.{late[0]} was created during fit, too late to be restored on a resume. "
                "Create it in setup or setup_training."
            )
        return items

    def refuse_other_kinds(self, loop: Mapping[str, Any]) -> None:
        """Call before a restore, with the checkpoint's record of the loop."""
        for name, kind in loop.get("kinds", {}).items():
            if self._kinds.get(name, kind) != kind:
                raise InputError(
                    f"self.{name} was replaced by a {kind} during fit, and setup makes a {self._kinds[name]}, which "
                    "cannot take its state. Start a new run with init_from, and make each an attribute of its own."
                )

    def restored(
        self,
        loop: dict[str, Any],
        loose: Mapping[str, Any],
        changed: Mapping[str, Difference],
        step: int,
        total: int | None,
        workers: int,
    ) -> None:
        """`changed` is how the run differs from what the checkpoint was trained with, by so many `workers`."""
        items = find_items(self._recipe)
        self._changed = [key for key in changed if key not in ("data", "seed", "state")]
        self._waiting, self._had_a_worker = loose, self._peers.rank < workers
        new_params = any(key.startswith("params.") for key in self._changed)
        self.settings.after_restore(
            loop.get("settings"),
            restored=items,
            changed=bool(self._changed),
            new_params=new_params,
            step=step,
            total=total,
        )
        origins = loop.pop("origins", None)
        if self._changed:
            self._refuse_overwritten(
                self._overwritten(origins, takes_numbers="data" not in changed and "seed" not in changed)
            )
        unfit = self._gradients.restore(items, loop.pop("gradients", {}))
        self._refuse(
            unfit, "{} holds gradients that were accumulated on another number of workers, and cannot be put back."
        )

    def enter(self, dataset: Any, caller: FrameType | None) -> None:
        """Call after whatever `fit` does before its loop, since a resume does that again."""
        if self._loose is not None:
            return
        check_items(self._recipe)
        variables = Variables(_variables_of(caller, OwnCode(type(self._recipe))))
        roots = {"self": self._recipe, "dataset": dataset, "": variables}
        self._loose = LooseState(roots, self.items, scope_of(self._recipe), self._set_up)
        if self._recipe.run.step:
            self._loose.note_filled_items()
        result = self._loose.restore(self._waiting, self._recipe.run.device)
        self._waiting = {}
        self.settings.keep()
        if self._changed:
            self._refuse_overwritten(result.overwritten)
        self._refuse(
            result.nowhere if self._had_a_worker else [],
            "The checkpoint holds state for {}, and the recipe now has nothing there that could take it.",
        )
        self._gradients.watch(self.items())

    def for_loop_item(self, items: Mapping[str, Any]) -> dict[str, Any]:
        replaced = {name: kind for name, kind in _kinds(items).items() if self._kinds.get(name) != kind}
        found = {"settings": self.settings.recorded, "gradients": self._gradients.unused(items), "kinds": replaced}
        return found | {"origins": self._origins}

    def own_items(self, items: Mapping[str, Any]) -> dict[str, LoopState]:
        """Each is left out where no worker has anything for it."""
        refuse_stray_parameters(items)
        states = {FIRST_ITEM: self._first.collect(items), LOOSE_ITEM: self.collect()}
        needed = {name for some in self._peers.gather([name for name in states if states[name]]) for name in some}
        return {name: LoopState(**state) for name, state in states.items() if name in needed}

    def collect(self) -> Mapping[str, Any]:
        """The loose state as it is now. Whatever has newly been lost is named. A collective."""
        if self._are_optimizers_unchecked and self._loose is not None:  # The first save may be hours away.
            self._are_optimizers_unchecked = False
            capture({name: item for name, item in self.items().items() if isinstance(item, torch.optim.Optimizer)})
        loose = self._waiting if self._loose is None else self._loose.collect(self._traces)
        lost = [path for some in self._peers.gather(loose.get("lost", [])) for path in some]
        if news := [path for path in dict.fromkeys(lost) if path not in self._warnings.given]:
            then = "goes on without that" if self._config.accepts("state") else "is refused until you add accept=state"
            self._warnings.once(
                f"{listing(news, 6)} changed during training and cannot be saved, so a resume or a retry {then}. "
                "Make such a thing in setup, or keep what it stands for in a keepbest.State."
            )
            self._warnings.given.update(news)
        return loose

    def loose_paths(self) -> list[str]:
        """What has changed since training began and belongs to no item, whether or not it can be saved."""
        loose, items = self.collect(), tuple(f"self.{name}{then}" for name in self._names for then in ".[")
        saved = [*loose.get("entries", ()), *loose.get("contents", ())]
        return [*dict.fromkeys(path for path in saved if not path.startswith(items)), *loose.get("lost", ())]

    def _overwritten(self, origins: Mapping[str, str] | None, *, takes_numbers: bool) -> list[str]:
        """Where `setup` made another value than the run's last process had, and the restore has undone that.

        A buffer of one number that training never changed is a setting, as a loss's `pos_weight` is, and is put right.
        """
        if origins is None:  # Format 2 has only the first values themselves.
            return sorted(self._first.overwritten)
        differing = [path for path, now in self._origins.items() if origins.get(path, now) != now]
        buffers = _buffers(self.items())
        for path in self._numbers.keys() & differing if takes_numbers else ():
            if digest(buffers[path], portable=True) == origins[path]:
                buffers[path].detach().copy_(self._numbers[path])
                differing.remove(path)
                if self._peers.rank == 0:
                    log.info("%s takes its new value, %s.", path, self._numbers[path].item())
        return differing

    def _refuse_overwritten(self, paths: list[str]) -> None:
        self._refuse(
            paths,
            f"With the new {listing(self._changed, 4)}, the recipe makes another {{}}, which would be overwritten "
            "by the checkpoint's. Read self.params where a value is used, or start a new run with init_from.",
            "to keep the checkpoint's",
        )

    def _refuse(self, mine: list[str], why: str, effect: str = "to go on without it") -> None:
        """A collective, since one worker's state may differ from another's."""
        paths = list(dict.fromkeys(path for some in self._peers.gather(mine) for path in some))
        message = why.replace("{}", listing(paths, 6), 1)
        if paths and not self._config.accepts("state"):
            raise InputError(f"{message}\nAdd {accepting([*self._config.accept, 'state'])} {effect}.")
        if paths:
            self._warnings.once(f"{message} Going on, as accept=state asks.")


def _kinds(items: Mapping[str, Any]) -> dict[str, str]:
    """A module is left out, since loading one checks its keys."""
    return {name: type(item).__name__ for name, item in items.items() if not isinstance(item, nn.Module)}


def _buffers(items: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The buffers that a restore fills, by path."""
    found: dict[str, torch.Tensor] = {}
    for name, item in items.items():
        if isinstance(item, nn.Module):
            with without_wrappers(item) as plain:
                found.update(persistent_buffers(plain, f"self.{name}"))
    return {path: buffer for path, buffer in found.items() if not nn.parameter.is_lazy(buffer)}


def _variables_of(frame: FrameType | None, own: OwnCode) -> Callable[[], dict[str, Any]]:
    """The local variables that the user's own `fit` had on entering its loop, and torch's settings."""
    frames = []
    while frame is not None and frame.f_code.co_qualname != "TrainingRun.fit":
        if own.has_module(frame.f_globals.get("__name__")):
            frames.append((frame, set(frame.f_locals)))
        frame = frame.f_back
    return lambda: (
        torch_settings()
        | {
            f"{name} in {found.f_code.co_name}": value
            for found, names in frames
            for name, value in found.f_locals.items()
            if name in names
        }
    )
