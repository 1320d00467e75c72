"""The one rule for the settings of optimizers and schedulers after a resume, a fork or `init_from`.

A checkpoint records what `setup` asked for. A setting that `setup` asks for as before keeps its saved value. Any other
setting takes effect, or the change is refused.
"""

import copy
import hashlib
import logging
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from keepbest.errors import InputError, listing
from keepbest.internals.torch import inner_schedulers

log = logging.getLogger(__name__)

Settings = dict[str, dict[str, Any]]  # By item, then by a path such as "0.lr".
Groups = list[dict[str, Any]]

_IN_SETUP = "Set those keys, or make the scheduler, in setup"
_NO_SETTINGS = ("params", "param_names")
_LONGEST_LIST = 100  # A longer list is recorded as its hash, since every checkpoint repeats the record.


class OptimizerSettings:
    """Made after `setup` and before any restore. Every checkpoint stores `recorded`."""

    def __init__(self, items: Mapping[str, Any], *, speaks: bool) -> None:
        self._items, self._speaks = items, speaks
        self._optimizers = {name: item for name, item in items.items() if isinstance(item, Optimizer)}
        self._asked = self._groups()
        self._first_states = {k: _copied(v.state_dict()) for k, v in items.items() if isinstance(v, LRScheduler)}
        self._kept: dict[str, Groups] = {}
        self._changed = False
        self.recorded = self._present()

    def after_restore(
        self,
        saved: Settings | None,
        *,
        restored: Collection[str],
        changed: bool,
        new_params: bool,
        step: int,
        total: int | None,
    ) -> None:
        """`saved` is the checkpoint's record, and `step` is 0 for `init_from`, whose loop begins anew.

        `changed` says that the code or the parameters may differ, and `new_params` that a parameter does.
        """
        saved, present, before = saved or {}, self._present(), self._groups()
        if changed:  # Without a record, every saved value that is not setup's may be an old setting.
            then = {name: saved.get(name) or present[name] for name in self.recorded}
        else:  # Settings may still follow the run's length or its number of workers.
            then = {name: _in_common(saved.get(name, {}), now) for name, now in self.recorded.items()}
        then |= {name: now for name, now in self.recorded.items() if name not in restored}
        self._changed = changed
        for name in self._optimizers:
            if any(key in restored for key in (name, *self._schedulers_of(name))):
                self._apply(name, before[name], then, restored, new_params, step)

        now, after = self._present(), self._groups()
        unknown = [name for name in now if not saved.get(name) and _differing(present[name], now[name])]
        if step and unknown:
            raise InputError(
                f"The checkpoint does not record the settings that self.{unknown[0]} began with, so a new setting "
                "cannot be told from one that training has moved. Go on unchanged for a step, which records them, "
                "or start a new run with init_from."
            )
        self._check_length(step, total)
        self._kept = after if step else {}
        for name in self._optimizers:
            if self._speaks and (old := _rates(before[name])) != (new := _rates(after[name])):
                log.info("The learning rate of self.%s goes from %s to %s.", name, old, new)

    def keep(self) -> None:
        """Call this as the loop starts, since a scheduler that `fit` has built again has reset the restored rates."""
        for name, groups in self._kept.items():
            for group, kept, asked in zip(self._items[name].param_groups, groups, self._asked[name], strict=False):
                rewritten = [key for key in kept.keys() - asked.keys() if _flat(group.get(key)) != _flat(kept[key])]
                if self._changed and rewritten:
                    cause = f"fit sets {listing(sorted(rewritten))} before its loop"
                    raise _refusal(name, cause, _IN_SETUP)
            for group, kept in zip(self._items[name].param_groups, groups, strict=False):
                group.update(kept)
        self._kept = {}

    def _apply(
        self, name: str, saved: Groups, then: Settings, restored: Collection[str], new_params: bool, step: int
    ) -> None:
        """Give one optimizer and its schedulers the settings that differ from `then`."""
        optimizer, asked, schedulers = self._optimizers[name], self._asked[name], self._schedulers_of(name)
        if self._changed and (asked[0].keys() & optimizer.defaults.keys()) - saved[0].keys():
            raise InputError(
                f"self.{name} is now another kind of optimizer, which cannot take the saved one's state. "
                "Start a new run with init_from, and leave the optimizer out of its items."
            )
        new = {(int(number), key) for number, key, *_ in _differing(then[name], self.recorded[name])}
        late = _late_keys(saved, asked) - new
        new_rate = any(key.endswith("lr") for _, key in new)
        new_schedule = any(_differing(then.get(key, {}), self.recorded.get(key, {})) for key in schedulers)
        if len(saved) > len(asked) and (new or new_schedule or new_params):
            cause = f"group {len(asked)} was added during training, from values that may have changed"
            raise _refusal(name, cause, "Make that group in setup, where its parameters may be frozen")

        is_removed = (0, "initial_lr") in new and "initial_lr" not in asked[0]
        if not any(key in restored for key in schedulers) and (schedulers or is_removed or (late and not step)):
            # No saved schedule goes on, so the rates and momenta that the old schedule had reached mean nothing.
            self._set(name, new | late | {(number, key) for number, group in enumerate(asked) for key in group})
            return
        if new and (copies := sorted({key for _, key in late if new_rate or key != "initial_lr"})):
            cause = f"training, or a scheduler that fit makes, has put {listing(copies)} into its groups"
            raise _refusal(name, cause, _IN_SETUP)
        self._set(name, new)

        must_follow = bool(schedulers) and (new_rate or new_schedule or name not in restored)
        scheduler = self._items[schedulers[0]] if len(schedulers) == 1 and len(saved) == len(asked) else None
        if isinstance(scheduler, ReduceLROnPlateau):
            fields = {field for field, *_ in _differing(then[schedulers[0]], self.recorded[schedulers[0]])}
            vars(scheduler).update({k: v for k, v in self._first_states[schedulers[0]].items() if k in fields})
            for number, key in new:
                if key == "lr" and (first := then[name].get(f"{number}.lr")):
                    optimizer.param_groups[number]["lr"] *= saved[number]["lr"] / first
        elif scheduler is not None and all(map(_counts_its_steps, _parts(scheduler))):
            # A function is code, so no record can show whether a change has reached the function.
            if must_follow or (self._changed and any(isinstance(part, LambdaLR) for part in _parts(scheduler))):
                self._replay(name, schedulers[0])
        elif must_follow:
            cause = f"the schedule of {listing([f'self.{key}' for key in schedulers])} cannot be replayed"
            raise _refusal(name, cause, "Make one torch scheduler in setup (SequentialLR joins several)")

    def _set(self, name: str, places: set[tuple[int, str]]) -> None:
        for number, key in places:
            group, asked = self._optimizers[name].param_groups[number], self._asked[name][number]
            if key in asked:
                group[key] = _copied(asked[key])
            else:
                group.pop(key, None)

    def _replay(self, name: str, key: str) -> None:
        """Step the new schedule from its start, as often as the saved schedule was stepped."""
        scheduler = self._items[key]
        reached = _steps_of(scheduler)
        self._set(name, {(number, "lr") for number in range(len(self._asked[name]))})
        scheduler.load_state_dict(_copied(self._first_states[key]))
        try:
            with warnings.catch_warnings(action="ignore"):  # torch warns that the optimizer has not stepped.
                for _ in range(reached - _steps_of(scheduler)):
                    scheduler.step()
        except ValueError as error:
            cause = f"the new schedule of self.{key} does not reach its step {reached} ({error})"
            raise _refusal(name, cause, "Make the schedule longer") from error

    def _check_length(self, step: int, total: int | None) -> None:
        """torch would fail only at the schedule's end, after the work that leads there."""
        for name, item in self._items.items():
            if isinstance(item, OneCycleLR) and step and total and item.last_epoch * total // step > item.total_steps:
                raise InputError(
                    f"self.{name} is a one-cycle schedule of {item.total_steps} steps, which ends before step {total}. "
                    "Give it total_steps=run.total_steps, or start a new run with init_from."
                )

    def _schedulers_of(self, name: str) -> list[str]:
        """The items, of any library, that drive this optimizer's groups and are no part of another such item."""
        groups = self._optimizers[name].param_groups
        found = {
            key: item
            for key, item in self._items.items()
            if key not in self._optimizers and getattr(getattr(item, "optimizer", None), "param_groups", None) is groups
        }
        inner = {id(part) for item in found.values() for part in _parts(item)[1:]}
        return [key for key, item in found.items() if id(item) not in inner]

    def _groups(self) -> dict[str, Groups]:
        return {
            name: [_copied({k: v for k, v in group.items() if k not in _NO_SETTINGS}) for group in item.param_groups]
            for name, item in self._optimizers.items()
        }

    def _present(self) -> Settings:
        found = {name: _flat(dict(enumerate(groups))) for name, groups in self._groups().items()}
        return found | {name: _flat(self._items[name].state_dict()) for name in self._first_states}


def _refusal(name: str, cause: str, way_out: str) -> InputError:
    return InputError(
        f"The new settings of self.{name} would be overwritten by the checkpoint, since {cause}. "
        f"{way_out}, or start a new run with init_from."
    )


def _flat(value: Any, path: str = "") -> dict[str, Any]:
    """The numbers, flags and texts in a value, by path."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        value = value.item() if value.shape in ((), (1,)) else value.tolist()
    if not isinstance(value, Mapping | list | tuple):
        return {path: value} if type(value) in (bool, int, float, str) else {}
    pairs = value.items() if isinstance(value, Mapping) else enumerate(value)
    found = {at: leaf for key, inner in pairs for at, leaf in _flat(inner, f"{path}.{key}".lstrip(".")).items()}
    if not isinstance(value, Mapping) and len(value) > _LONGEST_LIST:
        return {path: hashlib.sha256(repr(found).encode()).hexdigest()}
    return found


def _differing(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[list[str]]:
    """The paths, in parts. Values are compared as text, since NaN differs from itself."""
    return [path.split(".") for path in then.keys() | now.keys() if repr(then.get(path)) != repr(now.get(path))]


def _in_common(then: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """`then`, with the fields of `now`. Where the code is unchanged, only another version of torch has other fields."""

    def field(path: str) -> tuple[str, ...]:
        parts = path.split(".")
        return tuple(parts[: 2 if parts[0].isdigit() else 1])  # An optimizer's paths begin with the group's number.

    shared = set(map(field, then)) & set(map(field, now))
    kept = {path: value for path, value in then.items() if field(path) in shared}
    return kept | {path: value for path, value in now.items() if field(path) not in shared}


def _late_keys(saved: Groups, asked: Groups) -> set[tuple[int, str]]:
    """The floats that were put into a group after `setup`. A whole number there is an optimizer's count of steps."""
    return {
        (number, key)
        for number, (group, made) in enumerate(zip(saved, asked, strict=False))
        for key in group.keys() - made.keys()
        if float in map(type, _flat(group[key]).values())
    }


def _copied(value: Any) -> Any:
    """A restore fills containers and tensors in place. A deep copy would also copy a model that a scheduler holds."""
    if isinstance(value, dict | list):
        value = copy.copy(value)
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            value[key] = _copied(value[key])
    return copy.deepcopy(value) if isinstance(value, torch.Tensor | np.ndarray) else value


def _parts(scheduler: Any) -> list[Any]:
    return [scheduler, *(part for inner in inner_schedulers(scheduler) for part in _parts(inner))]


def _counts_its_steps(scheduler: Any) -> bool:
    """Only torch's own `step` is known to take no argument and to count its calls in `last_epoch`."""
    return isinstance(scheduler, LRScheduler) and type(scheduler).step.__module__ == LRScheduler.__module__


def _steps_of(scheduler: Any) -> int:
    """A `ChainedScheduler` leaves the counting to its parts."""
    return next(int(part.last_epoch) for part in _parts(scheduler) if hasattr(part, "last_epoch"))


def _rates(groups: Groups) -> str:
    return ", ".join(dict.fromkeys(f"{float(group['lr']):.4g}" for group in groups if group.get("lr") is not None))
