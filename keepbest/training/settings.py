"""The settings of optimizers and schedulers: what `setup` asked for, and what a restore may do to that."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from keepbest.errors import InputError, listing

log = logging.getLogger(__name__)

Settings = dict[str, dict[str, Any]]  # By item, then by a path such as "0.lr".


def settings_of(items: Mapping[str, Any]) -> Settings:
    """The plain values of each optimizer's groups, and of each scheduler."""
    found = {name: flat_values(item.param_groups) for name, item in items.items() if isinstance(item, Optimizer)}
    return found | {
        name: flat_values(item.state_dict()) for name, item in items.items() if isinstance(item, LRScheduler)
    }


def group_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [
        {key: value.clone() if isinstance(value, torch.Tensor) else value for key, value in group.items()}
        for group in optimizer.param_groups
    ]


def keep_new_settings(
    items: Mapping[str, Any], names: tuple[str, ...], first: Settings | None, load: Callable[[], None]
) -> None:
    """Load these items from a parent run that began with `first`. A setting that differs here still takes effect."""
    ours = settings_of(items)
    optimizers = {name: item for name in names if isinstance(item := items[name], Optimizer)}
    asked = {name: group_settings(optimizer) for name, optimizer in optimizers.items()}
    load()
    theirs = settings_of(items) if first is None else first
    for name, optimizer in optimizers.items():
        schedules = [key for key, item in items.items() if getattr(item, "optimizer", None) is optimizer]
        inherited = [key for key in schedules if key in names]
        then = theirs.get(name, {})
        changed = {path for path, value in ours[name].items() if then.get(path, value) != value}
        if inherited and first is None:  # Only the present values are known, which the scheduler has moved.
            changed = {path for path in changed if path.endswith(("_lr", "weight_decay", "eps"))}
        if inherited and (rates := sorted(path for path in changed if path.endswith("lr"))):
            raise _overwritten(inherited[0], f"learning rate ({rates[0].partition('.')[2]} of self.{name})")
        for number, (group, wanted) in enumerate(zip(optimizer.param_groups, asked[name], strict=True)):
            keys = {path.split(".")[1] for path in changed if path.startswith(f"{number}.")}
            group.update(wanted if schedules and not inherited else {key: wanted[key] for key in keys})
    for name in names if first is not None else ():
        differing = [
            path for path, value in ours.get(name, {}).items() if theirs.get(name, {}).get(path, value) != value
        ]
        if differing and name not in optimizers:
            raise _overwritten(name, f"settings ({listing(differing, 4)})")


def check_extension(items: Mapping[str, Any], first: Settings, asked: Settings, step: int, total: int | None) -> None:
    """After a restore. A scheduler keeps the length that it was saved with, which may not reach the new end."""
    for name, item in items.items():
        if not isinstance(item, LRScheduler):
            continue
        state = flat_values(item.state_dict())
        length = state.get("total_steps") if isinstance(item, torch.optim.lr_scheduler.OneCycleLR) else None
        if length and step and total and state["last_epoch"] * total // step > length:
            raise InputError(
                f"self.{name} is a one-cycle schedule of {length} steps, which cannot be stretched to step {total}. "
                "Train a new run, with init_from to start from this one's weights."
            )
        if name in first and first[name] != asked.get(name):
            log.warning("self.%s keeps the schedule that it was saved with, although setup now makes another.", name)


def _overwritten(scheduler: str, what: str) -> InputError:
    return InputError(
        f'init_from.items takes "{scheduler}" from the parent, which would overwrite the new {what}. '
        f'Leave "{scheduler}" out to start a new schedule, or use the parent\'s settings.'
    )


def flat_values(value: Any, path: str = "") -> dict[str, Any]:
    if isinstance(value, torch.Tensor):
        return {path: value.item()} if value.numel() == 1 else {}
    if not isinstance(value, Mapping | list | tuple):
        return {path: value} if type(value) in (bool, int, float, str) else {}
    pairs = value.items() if isinstance(value, Mapping) else enumerate(value) if len(value) <= 100 else ()
    parts = (
        flat_values(inner, f"{path}.{key}".lstrip(".")) for key, inner in pairs if key not in ("params", "param_names")
    )
    return {name: inner for part in parts for name, inner in part.items()}
