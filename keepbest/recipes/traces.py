"""Undoing what a pass over validation data did to the recipe, so that training goes on as if there had been none."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from keepbest.checkpoint.items import State
from keepbest.checkpoint.merging import EVERYWHERE, identities, merge, rebound_places
from keepbest.checkpoint.stateful import GENERATORS, get_state, set_state
from keepbest.distributed.shards import local_part
from keepbest.recipes.changes import copied, signature_of, size_of
from keepbest.recipes.inspection import find_items, modules_of, search_in
from keepbest.recipes.reach import Search, Spot, is_dataset, storage_of
from keepbest.recipes.recipe import Recipe

_LARGEST_COPY = 16 * 2**20  # Of one value outside a module.
_MOST_WEIGHTS = 128 * 2**20  # Of a larger model, only the weights that torch's own layers are known to change.


@dataclass(frozen=True)
class _Copy:
    spot: Spot
    signature: Hashable
    content: Any
    anchors: dict[str, int]

    def put_back(self, now: Spot) -> None:
        value = self.spot.value
        if self.spot.kind == "stateful":
            set_state(value, merge(get_state(value), self.content, EVERYWHERE))
            return
        if isinstance(value, torch.Tensor) and value.shape != self.content.shape:  # As an observer's statistics do.
            value.data = self.content
        value = merge(value, self.content, rebound_places(self.anchors, value))
        if now.put is not None and value is not now.value:
            now.put(value)


class Traces:
    """Modules and random generators are always put back. So is any other value that training changes as well.

    A value that only scoring changes is the recipe's record of it, and stays.
    """

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._marks: dict[str, Hashable] | None = None
        self._marked = False
        self._later: dict[str, tuple[_Copy, Hashable]] = {}

    def before_step(self) -> None:
        """Whatever changes between this call and the next pass is training's doing."""
        if not self._marked:
            self.settle()
            self._marks, self._marked = {path: signature_of(spot) for path, spot in self._search().items()}, True

    @contextlib.contextmanager
    def of_validation(self) -> Iterator[None]:
        """Values outside modules wait for `settle`, since `after_validation` may want to read them."""
        self.settle()
        marks, self._marked = self._marks, False

        def undo(path: str, copy: _Copy, now: Spot) -> None:
            if now.in_module or isinstance(now.value, GENERATORS):
                copy.put_back(now)
            elif marks is None or marks.get(path) != copy.signature:
                self._later[path] = (copy, signature_of(now))

        with self._watching(undo, lambda spot: spot.in_module):
            yield

    @contextlib.contextmanager
    def none_left(self, *, in_data: bool = False) -> Iterator[None]:
        """For a call that keepbest makes for its own sake. `in_data` takes in the recipe's data sets."""
        with self._watching(lambda path, copy, now: copy.put_back(now), lambda spot: True, in_data):
            yield

    def settle(self) -> None:
        later, self._later = self._later, {}
        spots = self._search() if later else {}
        for path, (copy, left) in later.items():
            if path in spots and signature_of(spots[path]) == left:
                copy.put_back(spots[path])

    @contextlib.contextmanager
    def _watching(
        self, undo: Callable[[str, _Copy, Spot], None], removes: Callable[[Spot], bool], in_data: bool = False
    ) -> Iterator[None]:
        before = self._search(in_data)
        copies = {path: copy for path, spot in before.items() if (copy := _copy_of(spot, before))}
        weights = [(local, local.clone()) for local in _weights_at_risk(modules_of(find_items(self._recipe)))]
        yield
        with torch.no_grad():
            for weight, was in weights:
                if not torch.equal(weight, was):
                    weight.copy_(was)
        after = self._search(in_data)
        # What was made meanwhile stays, such as a hook, and so must any flag which says that it has been made.
        made = any(spot.kind != "data" and (p not in before or before[p].kind == "data") for p, spot in after.items())
        for path, now in after.items():
            if now.foreign and now.kind == "data":
                continue
            if (copy := copies.get(path)) and copy.spot.kind == now.kind:
                if signature_of(now) != copy.signature and not (made and isinstance(now.value, bool)):
                    undo(path, copy, now)
            elif path not in before and now.parent in before and now.kind == "data" and removes(now) and not made:
                name, holder = path.removeprefix(f"{now.parent}."), after[now.parent].value
                if type(getattr(holder, "__dict__", None)) is dict:
                    vars(holder).pop(name, None)

    def _search(self, in_data: bool = False) -> dict[str, Spot]:
        items, is_own = find_items(self._recipe).values(), search_in(self._recipe).is_own
        return search_in(
            self._recipe,
            lambda value: not in_data and _is_data(value),
            held={storage_of(weight) for item in items if isinstance(item, nn.Module) for weight in item.parameters()},
            saved=[item for item in items if not _may_score(item, is_own)],
            plain=State,
        ).of({"self": self._recipe})


def _may_score(item: object, is_own: Callable[[str], bool]) -> bool:
    """Whether `eval_step` could have anything to do with this item."""
    ours = isinstance(item, GENERATORS) or is_own(type(item).__module__)
    return ours and not isinstance(item, torch.optim.Optimizer)


def _is_data(value: object) -> bool:
    return is_dataset(value) and not isinstance(value, nn.Module | Mapping)


def _copy_of(spot: Spot, spots: Mapping[str, Spot]) -> _Copy | None:
    holder = spots[spot.parent].value if spot.parent else None
    if spot.kind == "object" or (isinstance(holder, nn.modules.lazy.LazyModuleMixin) and _is_unmade(holder)):
        return None
    content = spot.value if spot.kind == "data" else Search.state_of(spot.value)
    if (content is None and spot.kind == "stateful") or (size_of(content) > _LARGEST_COPY and not spot.in_module):
        return None
    return _Copy(spot, signature_of(spot), copied(content), identities(spot.value) if spot.kind == "data" else {})


def _is_unmade(module: Any) -> bool:
    return bool(module.has_uninitialized_params())


def _weights_at_risk(roots: list[nn.Module]) -> list[torch.Tensor]:
    modules = list(dict.fromkeys(module for root in roots for module in root.modules()))

    def weights(some: list[nn.Module]) -> list[torch.Tensor]:
        found = dict.fromkeys(weight for module in some for weight in module.parameters(recurse=False))
        usable = (weight for weight in found if not (nn.parameter.is_lazy(weight) or weight.is_meta))
        return [local for weight in usable if type(local := local_part(weight)[0]) is torch.Tensor]

    if sum(map(size_of, every := weights(modules))) <= _MOST_WEIGHTS:
        return every
    return weights([module for module in modules if getattr(module, "max_norm", None) is not None])
