"""After a restore under other parameters or code: what `setup` now asks for takes effect, or is refused."""

import logging
import warnings
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from keepbest.errors import InputError
from keepbest.internals.torch import inner_schedulers
from keepbest.recipes.changes import copied
from keepbest.store.records import Difference
from keepbest.training.settings import Settings, group_settings, settings_of

log = logging.getLogger(__name__)

_OF_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr", "params", "param_names"}


class Asked:
    """The optimizers and schedulers as `setup` made them. Make it before the restore."""

    def __init__(self, items: Mapping[str, Any], *, speaks: bool) -> None:
        self._items, self._speaks = items, speaks
        self.settings = settings_of(items)
        self._groups = {name: group_settings(item) for name, item in items.items() if isinstance(item, Optimizer)}
        self._states = {
            name: copied(item.state_dict()) for name, item in items.items() if isinstance(item, LRScheduler)
        }

    def take_effect(self, first: Settings, changed: Mapping[str, Difference]) -> Settings:
        """`first` is what the checkpoint's run had asked for. Returns the settings that hold from here on."""
        first = dict(first or self._as_far_as_known())
        for name, groups in self._groups.items():
            optimizer = self._items[name]
            self._refuse_another_kind(name)
            differing = {path for path, value in self.settings[name].items() if first.get(name, {}).get(path) != value}
            schedules = [
                key
                for key, item in self._items.items()
                if getattr(item, "optimizer", None) is optimizer and not isinstance(item, Optimizer)
            ]
            before = [float(group["lr"]) for group in optimizer.param_groups if "lr" in group]
            for number, key in {(int(path.split(".")[0]), path.split(".")[1]) for path in differing}:
                if not key.endswith("lr"):
                    optimizer.param_groups[number][key] = groups[number][key]
            rates = {path for path in differing if path.endswith("lr")}
            self._follow_copies(name, first.get(name, {}))
            if "0.initial_lr" in first.get(name, {}) and "initial_lr" not in groups[0]:  # Its scheduler is gone.
                rates = {f"{number}.lr" for number in range(len(groups))}
                for group in optimizer.param_groups:
                    group.pop("initial_lr", None)
            if rates or any(self._may_differ(key, first) for key in schedules):
                first |= {key: self.settings[key] for key in self._set_rates(name, schedules, rates, first)}
            self._set_added_groups(name, {path: first.get(name, {}).get(path) for path in differing}, changed)
            first[name] = self.settings[name]
            now = [float(group["lr"]) for group in optimizer.param_groups if "lr" in group]
            if now != before and self._speaks:
                log.info("The learning rate of self.%s goes from %s to %s.", name, _rates(before), _rates(now))
        return first

    def _may_differ(self, scheduler: str, first: Settings) -> bool:
        """One that is given as a function has no settings to compare."""
        parts = [self._items[scheduler], *inner_schedulers(self._items[scheduler])]
        return first.get(scheduler) != self.settings.get(scheduler) or any(isinstance(p, LambdaLR) for p in parts)

    def _follow_copies(self, name: str, first: Mapping[str, Any]) -> None:
        """A schedule by hand may keep the first rate in the group, under a key of its own."""
        for number, (group, asked) in enumerate(zip(self._items[name].param_groups, self._groups[name], strict=False)):
            for key in set(group) - set(asked) - _OF_SCHEDULERS:
                if type(group[key]) is float and group[key] == first.get(f"{number}.lr"):
                    group[key] = asked["lr"]

    def _as_far_as_known(self) -> Settings:
        """A checkpoint that does not say has only the present values, some of which a scheduler has moved."""
        found = settings_of({name: self._items[name] for name in self._groups})
        for name, values in found.items():
            if "0.initial_lr" in values:
                values |= {
                    p: v for p, v in self.settings[name].items() if p.split(".")[1] in ("lr", "momentum", "betas")
                }
        return self.settings | found

    def _refuse_another_kind(self, name: str) -> None:
        restored, asked = set(self._items[name].param_groups[0]), set(self._groups[name][0])
        if asked - restored - _OF_SCHEDULERS and restored - asked - _OF_SCHEDULERS:
            raise InputError(
                f"self.{name} is now another kind of optimizer, which cannot take the saved one's state. "
                "Start a new run with init_from."
            )

    def _set_rates(self, name: str, schedules: list[str], rates: set[str], first: Settings) -> list[str]:
        """Returns the schedulers that now follow their new settings."""
        optimizer, groups = self._items[name], self._groups[name]
        inner = [id(part) for key in schedules for part in inner_schedulers(self._items[key])]
        outer = [key for key in schedules if id(self._items[key]) not in inner]
        if not outer and ("initial_lr" in groups[0] or "initial_lr" not in optimizer.param_groups[0]):
            for place, field in (path.split(".") for path in rates):
                optimizer.param_groups[int(place)][field] = groups[int(place)][field]
            return []
        if len(outer) == 1 and outer[0] in self._states:
            scheduler, (key,) = self._items[outer[0]], outer
            if isinstance(scheduler, ReduceLROnPlateau):
                for number, group in enumerate(optimizer.param_groups[: len(groups)]):
                    group["lr"] *= groups[number]["lr"] / (first[name].get(f"{number}.lr") or groups[number]["lr"])
                moved = {p.split(".")[0] for p, v in self.settings[key].items() if first.get(key, {}).get(p) != v}
                vars(scheduler).update({field: self._states[key][field] for field in moved})
                return outer
            if len(getattr(scheduler, "base_lrs", ())) <= len(groups) and self._replay(name, key):
                return schedules
        if not rates:
            return []
        who = f"self.{outer[0]}" if outer else "a scheduler that fit makes"
        raise InputError(
            f"The new learning rate of self.{name} would be overwritten by the saved state of {who}. To go on with "
            "another rate, make one torch scheduler in setup (SequentialLR joins several), "
            "or start a new run with init_from."
        )

    def _replay(self, name: str, key: str) -> bool:
        """The new schedule, as far as the old one had come."""
        optimizer, scheduler, groups = self._items[name], self._items[key], self._groups[name]
        reached, added = _steps_of(scheduler), optimizer.param_groups[len(groups) :]
        del optimizer.param_groups[len(groups) :]
        for group, asked in zip(optimizer.param_groups, groups, strict=True):
            group.update({field: value for field, value in asked.items() if field != "params"})
        scheduler.load_state_dict(copied(self._states[key]))
        try:
            with warnings.catch_warnings(action="ignore"):  # That the optimizer has not stepped.
                for _ in range(reached - _steps_of(scheduler)):
                    scheduler.step()
        except (TypeError, ValueError):
            return False
        finally:
            optimizer.param_groups += added
        return True

    def _set_added_groups(self, name: str, old: Mapping[str, Any], changed: Mapping[str, Difference]) -> None:
        """`setup` says nothing of these. They follow where they hold the very value that has changed."""
        moves = {
            (path.split(".")[1], was): self.settings[name][path] for path, was in old.items() if path.count(".") == 1
        }
        earlier = [found.then for found in changed.values() if type(found.then) is float]
        for number, group in list(enumerate(self._items[name].param_groups))[len(self._groups[name]) :]:
            rate = group.get("lr")
            group.update({key: moves.get((key, v), v) for key, v in group.items() if type(v) is float})
            if (
                self._speaks
                and group.get("lr") == rate
                and (rate in earlier or any(path.endswith("lr") for path in old))
            ):
                log.warning(
                    "Group %d of self.%s was added during training, and keeps its rate of %g.", number, name, rate
                )


def _steps_of(scheduler: Any) -> int:
    return int(scheduler.last_epoch) if hasattr(scheduler, "last_epoch") else _steps_of(inner_schedulers(scheduler)[0])


def _rates(rates: list[float]) -> str:
    return ", ".join(f"{rate:.4g}" for rate in dict.fromkeys(rates))
