"""Undoing what a pass over validation data did to the recipe, so that training goes on as if there had been none."""

import contextlib
import logging
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from keepbest.checkpoint.items import State
from keepbest.checkpoint.merging import EVERYWHERE, merge, rebound_places
from keepbest.checkpoint.stateful import GENERATORS, get_state, set_state
from keepbest.errors import listing
from keepbest.recipes.changes import anchors_of, copied, is_bulky, signature_of, size_of, values_of
from keepbest.recipes.datasets import is_dataset
from keepbest.recipes.guards import guards_among
from keepbest.recipes.inspection import find_items, search_in
from keepbest.recipes.loose import Changes
from keepbest.recipes.reach import (
    VALUES,
    Search,
    Spot,
    are_plain,
    holds_arrays,
    is_removed,
    is_table,
    storage_of,
)
from keepbest.recipes.recipe import Recipe
from keepbest.recipes.weights import Weights

log = logging.getLogger(__name__)

_MOST_COPIED = 256 * 2**20  # Of the values outside modules and States, in one pass.
_MOST_BULK = 2 * 2**20  # Of those that are many small containers, which take long to copy.


@dataclass(frozen=True)
class _Copy:
    spot: Spot
    content: Any
    anchors: dict[str, int]

    def put_back(self, now: Spot) -> None:
        value = self.spot.value
        if self.spot.kind == "stateful":
            if now.value is not value and now.put is not None:
                now.put(value)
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
        self._said: set[str] = set()

    def before_step(self) -> None:
        """Whatever changes between this call and the next pass is training's doing."""
        if not self._marked:
            self.settle()
            self._marks, self._marked = {path: spot.signed for path, spot in self._search().spots.items()}, True

    @contextlib.contextmanager
    def of_validation(self, report: Callable[[Changes], None] = lambda changes: None) -> Iterator[None]:
        """Values outside modules wait for `settle`, since `after_validation` may want to read them.

        `report` is given the changes that stay as the recipe's record.
        """
        self.settle()
        marks, self._marked = self._marks, False
        before, weights = self._search().spots, Weights(find_items(self._recipe))
        at_once = {path for path, spot in before.items() if spot.in_module or isinstance(spot.value, GENERATORS)}
        undone = [p for p, spot in before.items() if p in at_once or marks is None or marks.get(p) != spot.signed]
        copies = _copies_of(undone, before)
        yield
        search = self._search()
        after, changed = search.spots, _changed(before, search)
        outside = any(not (after[p].in_module or after[p].in_metric or p in at_once) for p in changed)
        if self._leaves_weights(weights, outside or weights.settings_changed):
            changed = [path for path in changed if isinstance(after[path].value, GENERATORS)]
        records, wanted = {}, set(undone)
        for path in self._to_undo(changed, before, search):
            if path in copies and path in at_once:
                copies[path].put_back(after[path])
            elif path in copies:
                self._later[path] = (copies[path], after[path].signed)
            elif path not in before and after[path].in_module and after[path].kind == "data":
                _remove(path, before, after)
            elif path in wanted:
                self._name_if_large(path, before)
        for path in changed:
            if path not in self._later and path not in at_once:
                records[path] = (before[path].signed if path in before else None, after[path].signed)
        report(records)

    @contextlib.contextmanager
    def none_left(self, *, in_data: bool = False) -> Iterator[None]:
        """For a call that keepbest makes for its own sake. `in_data` takes in the recipe's data sets."""
        before, weights = self._search(in_data).spots, Weights(find_items(self._recipe))
        copies = _copies_of(list(before), before)
        yield
        swapped = weights.compare() and not weights.are_copied
        weights.put_back(all_of_them=weights.are_copied)
        if swapped:  # Whatever says which weights the model holds must stay true.
            return
        weights.put_settings_back()
        search = self._search(in_data)
        for path in self._to_undo(_changed(before, search), before, search):
            if path in copies:
                copies[path].put_back(search.spots[path])
            elif path not in before:
                _remove(path, before, search.spots)
            else:
                self._name_if_large(path, before)

    def settle(self) -> None:
        later, self._later = self._later, {}
        spots = self._search().spots if later else {}
        for path, (copy, left) in later.items():
            if path in spots and spots[path].signed == left:
                copy.put_back(spots[path])

    def _leaves_weights(self, weights: Weights, noted: bool) -> bool:
        """Weights stay where the recipe has `noted` something too, since it may be going to swap them back."""
        changed = weights.compare()
        stay = changed and (noted or not weights.are_copied)
        weights.put_back(all_of_them=weights.are_copied and not stay)
        if stay:
            self._say(
                "Scoring changed the model's weights, and they are left so: a checkpoint holds them as the recipe has "
                "them when it is saved, and training depends on when it validates unless the recipe undoes the change "
                "exactly. To avoid both, score a copy of the model that is an attribute of its own."
            )
        elif changed:
            self._say(
                "Scoring changed the model's weights, and they are put back. So a checkpoint holds the training "
                "weights, and its score is that of what eval_step makes of them. To store other weights, such as an "
                "average, keep them in a copy of the model that is an attribute of its own, and score that."
            )
        return stay

    def _to_undo(self, changed: list[str], before: Mapping[str, Spot], search: Search) -> list[str]:
        """What was made meanwhile stays, such as a hook, and so must any flag which says that it has been made."""
        after = search.spots
        was = {path: before[path].kind if path in before else None for path in changed}
        made = [p for p in changed if after[p].kind == "object" or (after[p].kind == "stateful" != was[p])]
        made = [path for path in made if not isinstance(after[path].value, VALUES)]
        made += [
            path
            for path, spot in before.items()
            if path not in after and spot.kind == "object" and not spot.foreign and spot.parent in after
            if is_removed(path, spot.parent, after[spot.parent].value)
        ]
        same = [
            p for p in changed if was[p] == after[p].kind or (was[p] is None and after[p].kind == "data" and not made)
        ]
        kept = set(guards_among(changed, after, made, search.habits)) if made else set()
        return [path for path in same if path not in kept]

    def _name_if_large(self, path: str, before: Mapping[str, Spot]) -> None:
        spot = before[path]
        if is_table(spot.value) or (spot.kind == "data" and not spot.in_module):
            self._say(
                f"Scoring changed {listing([path])}, which keepbest cannot put back, since it is a table or very "
                "large. If training reads it, keep it as arrays in a keepbest.State, or leave it alone in eval_step."
            )

    def _say(self, message: str) -> None:
        if message not in self._said and self._recipe.run.rank == 0:
            log.warning("%s", message)
        self._said.add(message)

    def _search(self, in_data: bool = False) -> Search:
        """With every spot signed."""
        items, is_own = find_items(self._recipe).values(), search_in(self._recipe).is_own
        search = search_in(
            self._recipe,
            lambda value: not in_data and is_dataset(value),
            held={storage_of(weight) for item in items if isinstance(item, nn.Module) for weight in item.parameters()},
            saved=[item for item in items if not _may_score(item, is_own)],
            plain=State,
        )
        spots = search.of({"self": self._recipe})
        for spot in spots.values():
            signature_of(spot, whole=_in_state(spot, spots) and not is_bulky(spot.value))
        return search


def _may_score(item: object, is_own: Callable[[str], bool]) -> bool:
    """Whether `eval_step` could have anything to do with this item."""
    ours = isinstance(item, GENERATORS) or is_own(type(item).__module__)
    return ours and not isinstance(item, torch.optim.Optimizer)


def _in_state(spot: Spot, spots: Mapping[str, Spot]) -> bool:
    return bool(spot.parent) and isinstance(spots[spot.parent].value, State)


def _changed(before: Mapping[str, Spot], search: Search) -> list[str]:
    """Of a library's object, only generators count, and the values of one whose arrays have changed."""
    after = search.spots
    paths = [
        p for p, now in after.items() if p not in before or (before[p].kind, before[p].signed) != (now.kind, now.signed)
    ]
    fitted = {after[path].parent for path in paths if holds_arrays(after[path].value)}
    return [
        path
        for path in paths
        if not (now := after[path]).foreign or now.kind == "stateful" or (now.kind == "data" and now.parent in fitted)
    ]


def _remove(path: str, before: Mapping[str, Spot], after: Mapping[str, Spot]) -> None:
    parent = after[path].parent
    if parent in before and type(getattr(after[parent].value, "__dict__", None)) is dict:
        vars(after[parent].value).pop(path.removeprefix(f"{parent}."), None)


def _copies_of(paths: list[str], spots: Mapping[str, Spot]) -> dict[str, _Copy]:
    """The smallest first, while there is room."""
    contents = {path: content for path in paths for content in _content_of(spots[path], spots)}
    sizes = {path: size_of(content) for path, content in contents.items()}
    copies, room = {}, {False: _MOST_COPIED, True: _MOST_BULK}
    for path in sorted(contents, key=sizes.__getitem__):
        spot, content = spots[path], contents[path]
        if not (spot.in_module or _in_state(spot, spots)):
            if sizes[path] > room[bulky := is_bulky(content) and not are_plain(values_of(content))]:
                continue
            room[bulky] -= sizes[path]
        copies[path] = _Copy(spot, copied(content), anchors_of(content) if spot.kind == "data" else {})
    return copies


def _content_of(spot: Spot, spots: Mapping[str, Spot]) -> list[Any]:
    """Nothing for what cannot be copied."""
    holder: Any = spots[spot.parent].value if spot.parent else None
    is_lazy = isinstance(holder, nn.modules.lazy.LazyModuleMixin)
    if spot.kind == "object" or (is_lazy and holder.has_uninitialized_params()):
        return []
    content = spot.value if spot.kind == "data" else Search.state_of(spot.value)
    return [] if content is None and spot.kind == "stateful" else [content]
