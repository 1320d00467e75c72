"""Putting saved values into the objects that hold them now, so that whatever else refers to those sees them too.

A place is the path to a part of a value, such as "/shadow/weight". It is *rebound* once it holds another
object than it began with. A rebound place gets a new object, since the old one may be in use elsewhere.
"""

import itertools
from collections import deque
from collections.abc import Container, Iterable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from keepbest.checkpoint.stateful import get_state, is_stateful, set_state
from keepbest.distributed.shards import local_part
from keepbest.errors import InputError

_MOST_ENTRIES = 1000  # Those after it, in one container, are simply replaced.
_MAX_DEPTH = 6


@dataclass(frozen=True)
class Inner:
    """Stands in saved state for an object that stays, such as a scheduler inside a scheduler."""

    state: Any  # None where it has none, or is an item in its own right.


class _Everywhere:
    def __contains__(self, place: object) -> bool:
        return True


EVERYWHERE: Container[str] = _Everywhere()


def identities(value: Any, place: str = "", depth: int = 0) -> dict[str, int]:
    """Which object is at each place that could be shared. No reference to them is kept."""
    if isinstance(value, torch.Tensor):
        return {place: local_part(value)[0].data_ptr() if value.layout == torch.strided else id(value)}
    if isinstance(value, np.ndarray):
        return {place: value.ctypes.data}
    if not isinstance(value, Mapping | list | tuple | set | deque):
        return {} if value is None or isinstance(value, str | int | float) else {place: id(value)}
    found = {} if isinstance(value, tuple) else {place: id(value)}
    for key, inner in _entries(value) if depth < _MAX_DEPTH else ():
        found |= identities(inner, f"{place}/{key}", depth + 1)
    return found


def rebound_places(first: Mapping[str, int], value: Any) -> tuple[str, ...]:
    return tuple(place for place, now in identities(value).items() if first.get(place, now) != now)


def merge(live: Any, saved: Any, rebound: Container[str] = (), place: str = "", depth: int = 0) -> Any:
    """What belongs where `live` is: itself, with the saved content, wherever that is possible."""
    if isinstance(saved, Inner):
        return _merge_inner(live, saved, place)
    in_place = place not in rebound and depth <= _MAX_DEPTH
    if isinstance(saved, torch.Tensor | np.ndarray):
        return _merge_array(live, saved, in_place)
    if not isinstance(saved, dict | list | tuple | set | deque) or isinstance(saved, torch.Size):
        return saved
    olds = dict(_entries(live)) if isinstance(live, Mapping | list | tuple | deque) else {}
    news = {key: merge(olds.get(key), inner, rebound, f"{place}/{key}", depth + 1) for key, inner in _entries(saved)}
    if isinstance(saved, tuple):
        parts = [news.get(position, inner) for position, inner in enumerate(saved)]
        return type(live)(*parts) if hasattr(live, "_fields") and len(live) == len(parts) else tuple(parts)
    for key, inner in news.items():
        saved[key] = inner  # type: ignore[index]
    same_kind = isinstance(live, MutableMapping) if isinstance(saved, dict) else isinstance(live, type(saved))
    if not (in_place and same_kind) or live is saved:
        return saved
    live.clear()
    if isinstance(saved, dict):
        for key, inner in saved.items():
            live[key] = inner
    else:
        live.update(saved) if isinstance(saved, set) else live.extend(saved)
    return live


def _entries(value: Any) -> Iterable[tuple[Any, Any]]:
    pairs = value.items() if isinstance(value, Mapping) else () if isinstance(value, set) else enumerate(value)
    return list(itertools.islice(pairs, _MOST_ENTRIES))


def _merge_inner(live: Any, saved: Inner, place: str) -> Any:
    if not (is_stateful(live) or (saved.state is None and callable(live))):
        raise InputError(
            f"The checkpoint holds the state of an object at {place.strip('/')}, where there is now "
            f"{'nothing' if live is None else f'a {type(live).__name__}'}. Create that object before loading."
        )
    if saved.state is not None:
        set_state(live, merge(get_state(live), saved.state, EVERYWHERE, place))
    return live


def _merge_array(live: Any, saved: Any, in_place: bool) -> Any:
    if not isinstance(live, torch.Tensor if isinstance(saved, torch.Tensor) else np.ndarray):
        return saved
    fits = in_place and (live.shape, live.dtype) == (saved.shape, saved.dtype)
    if isinstance(live, np.ndarray):
        if not (fits and live.flags.writeable):
            return saved
        live[...] = saved
        return live
    if (
        fits
        and live.layout == torch.strided
        and all(s or n == 1 for s, n in zip(live.stride(), live.shape, strict=True))
    ):
        with torch.inference_mode():
            live.data.copy_(saved)
        return live
    moved = saved.to(live.device)
    return moved.requires_grad_() if live.requires_grad and live.is_leaf and moved.is_floating_point() else moved
