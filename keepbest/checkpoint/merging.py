"""Putting saved values into the objects that hold them now, so that whatever else refers to those sees them too.

A place is the path to a part of a value, such as "/shadow/weight". A place is *rebound* once it holds another
object than it began with. A rebound place gets a new object, since the old one may be in use elsewhere.
"""

import copy
import sys
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from keepbest.checkpoint.digest import MUTABLE, PLAIN, address_of, inner_containers, is_container, outline
from keepbest.checkpoint.stateful import get_state, is_stateful, set_state
from keepbest.errors import InputError

Keys = tuple[Any, ...]
Anchors = dict[Keys, int]  # By the keys that lead to it, each object that something else may refer to.

_SOLE_HOLDER = 3  # The references to a container with one holder: that holder's, a list's and getrefcount's own.


@dataclass(frozen=True)
class Inner:
    """Stands in saved state for an object that stays, such as a scheduler inside a scheduler."""

    state: Any  # None where the object has no state, or is an item in its own right.


class _Everywhere:
    def __contains__(self, place: object) -> bool:
        return True


EVERYWHERE: Container[str] = _Everywhere()


def entries_of(container: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(container, Mapping):
        return container.items()
    return enumerate(container) if isinstance(container, list | tuple | deque) else ()


def places_of(wanted: Container[int], container: Any, keys: Keys = (), above: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Where the objects with these ids are in a container, at any depth."""
    for key, inner in entries_of(container):
        if type(inner) not in PLAIN:
            if id(inner) in wanted:
                yield (*keys, key), inner
            if is_container(type(inner)) and id(inner) not in above:
                yield from places_of(wanted, inner, (*keys, key), (*above, id(inner)))


def shared_containers(value: Any) -> list[Any]:
    """The mutable containers inside a value that have more than one holder."""
    inner = inner_containers(value) if is_container(type(value)) else []
    shared = [position for position, count in enumerate(map(sys.getrefcount, inner)) if count > _SOLE_HOLDER]
    return [inner[position] for position in shared if type(inner[position]) in MUTABLE]


def anchors_of(name: str, value: Any) -> Anchors:
    """No reference is kept, since the recipe may want the memory back."""
    wanted = set(map(id, [*shared_containers(value), *outline(value).objects]))
    found = dict(places_of(wanted, value, (name,))) if wanted and is_container(type(value)) else {}
    whole = {(name,): value} if type(value) in MUTABLE or id(value) in wanted else {}
    return {keys: _identity(part) for keys, part in (whole | found).items()}


def place_of(keys: Keys) -> str:
    return "".join(f"/{key}" for key in keys)


def rebound_places(anchors: Anchors, value: Any) -> tuple[str, ...]:
    def is_rebound(keys: Keys, identity: int) -> bool:
        part = value
        for key in keys:
            in_sequence = isinstance(part, list | tuple | deque) and type(key) is int and key < len(part)
            if not (in_sequence or (isinstance(part, Mapping) and key in part)):
                return False
            part = part[key]
        return _identity(part) != identity

    return tuple(place_of(keys) for keys, identity in anchors.items() if is_rebound(keys, identity))


def merge(
    live: Any,
    saved: Any,
    rebound: Container[str] = (),
    place: str = "",
    *,
    is_left: bool = False,
    is_placed: bool = False,
) -> Any:
    """What belongs where `live` is: `live` itself, with the saved content, wherever that is possible.

    `is_left` says that a container above has been rebound. The containers in the old one then stay as they are.
    `is_placed` says that each saved tensor is on the device where it belongs. Otherwise one on the CPU goes where the
    live one is, since a run on the CPU may go on with a GPU.
    """
    if isinstance(saved, Inner):
        return _merge_inner(live, saved, place, is_placed)
    if isinstance(saved, torch.Tensor | np.ndarray):
        return _merge_array(live, saved, place not in rebound, is_placed)
    if not isinstance(saved, dict | list | tuple | set | deque) or isinstance(saved, torch.Size):
        return saved
    olds, is_left = dict(entries_of(live)), is_left or place in rebound
    parts = ((key, inner) for key, inner in entries_of(saved) if type(inner) not in PLAIN)
    news = {
        key: merge(olds.get(key), inner, rebound, f"{place}/{key}", is_left=is_left, is_placed=is_placed)
        for key, inner in parts
    }
    if isinstance(saved, tuple):
        entries = [news.get(position, inner) for position, inner in enumerate(saved)]
        return type(live)(*entries) if hasattr(live, "_fields") and len(live) == len(entries) else tuple(entries)
    for key, inner in news.items():
        saved[key] = inner  # type: ignore[index]
    same_kind = isinstance(live, MutableMapping) if isinstance(saved, dict) else isinstance(live, type(saved))
    if is_left or not same_kind or live is saved:
        return saved
    refill(live, saved)
    return live


def copied(value: Any, clone: Callable[[torch.Tensor], torch.Tensor] = torch.clone) -> Any:
    """A copy of the containers and arrays of a value. Any other object in it is kept as it is."""
    if isinstance(value, torch.Tensor):
        return clone(value.detach())
    if isinstance(value, np.ndarray | np.void):
        return value.copy()
    if not is_container(type(value)):
        return value
    parts = {key: copied(inner, clone) for key, inner in entries_of(value) if type(inner) not in PLAIN}
    if isinstance(value, tuple) and parts:
        return tuple(parts.get(position, inner) for position, inner in enumerate(value))
    result = copy.copy(value)
    for key, inner in parts.items():
        result[key] = inner
    return result


def refill(container: Any, content: Any) -> None:
    container.clear()
    if isinstance(container, MutableMapping):
        for key, inner in content.items():  # A Counter's `update` would add.
            container[key] = inner
    else:
        container.update(content) if isinstance(container, set) else container.extend(content)


def _identity(value: Any) -> int:
    return address_of(value) or id(value) if isinstance(value, torch.Tensor | np.ndarray) else id(value)


def _merge_inner(live: Any, saved: Inner, place: str, is_placed: bool) -> Any:
    if not (is_stateful(live) or (saved.state is None and callable(live))):
        raise InputError(
            f"The checkpoint holds the state of an object at {place.strip('/')}, where there is now "
            f"{'nothing' if live is None else f'a {type(live).__name__}'}. Create that object before loading."
        )
    if saved.state is not None:
        set_state(live, merge(get_state(live), saved.state, EVERYWHERE, place, is_placed=is_placed))
    return live


def _merge_array(live: Any, saved: Any, in_place: bool, is_placed: bool) -> Any:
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
    moved = saved.to(live.device) if saved.is_cpu and not is_placed else saved
    return moved.requires_grad_() if live.requires_grad and live.is_leaf and moved.is_floating_point() else moved
