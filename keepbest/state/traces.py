"""Undoing what a pass over validation data did to the recipe, so that training goes on as if there had been none."""

import contextlib
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from keepbest.checkpoint.digest import digest
from keepbest.checkpoint.estimators import is_estimator
from keepbest.checkpoint.items import State
from keepbest.checkpoint.stateful import GENERATORS, has_state
from keepbest.distributed.wrappers import unwrap
from keepbest.errors import InputError, listing
from keepbest.internals.torch import has_compiled_anything, inside_compiled
from keepbest.state.attributes import HOOK
from keepbest.state.authors import OwnCode
from keepbest.state.copies import MOST_COPIED, Copies, Undo
from keepbest.state.datasets import is_dataset
from keepbest.state.snapshot import Change, Node, Snapshot, scope_of, value_of
from keepbest.system.logs import Warnings


class Traces:
    """Modules and random generators are always put back. So is any other value that training changes as well.

    A value that only scoring changes is the recipe's record of the pass, and stays.
    """

    def __init__(self, recipe: Any) -> None:
        self._recipe, self._own = recipe, OwnCode(type(recipe))
        self._warnings = Warnings(speaks=recipe.run.rank == 0)
        self._mark: Snapshot | None = None  # Whatever differs from this snapshot is training's doing.
        self._left: Snapshot | None = None  # As the last validation left things, until they are settled.
        self._later: dict[Change, Undo] = {}
        self._scored, self._trained = set[Change](), set[Change]()
        self._untouched: set[int] | None = None  # What the last validation left alone, unless that was everything.
        self._scored_weights: list[str | None] | None = None  # Their hashes, unless scoring swapped them.
        self.was_undone = True  # Whether the last validation was undone, and not left to the recipe.
        self.scored_other_weights = False  # Whether the last validation swapped other weights in and out again.

    def before_step(self) -> None:
        self.settle()
        self._mark = self._mark or self._take().release()

    @contextlib.contextmanager
    def of_validation(self) -> Iterator[None]:
        """Values outside modules wait for `settle`, since `after_validation` may want to read them."""
        self.settle()
        before, mark = self._take(), self._mark
        trained, weights = set(before.changes_since(mark) if mark else ()), _weights(before)

        def is_undone(node: Node, name: str | None = None) -> bool:
            is_trained = mark is None or mark.node_for(node) is None or (node.id, name) in trained
            return is_trained or _is_always_undone(node)

        copies = Copies([node for node in before.nodes.values() if is_undone(node)], weights)
        with self._watching([before.nodes[key] for key in weights]) as swapped:
            yield
        after = self._take()
        changes = after.changes_since(before)
        self.scored_other_weights = any(swapped) and not any(key in weights and not name for key, name in changes)
        self._untouched = before.nodes.keys() - {key for key, _ in changes} if changes else None
        self._trained = {change for change in self._trained | trained if change[0] in after.nodes}
        self._scored = {change for change in self._scored if change[0] in after.nodes}
        for key, name in self._to_undo(changes, before, after, weights):
            if not is_undone(node := before.nodes[key], name):
                self._scored.add((key, name))
            elif (undo := copies.undo(node, name)) is None:
                raise InputError(
                    f"Scoring changed {before.path_of((key, name))}, so training would depend on when it validates. "
                    f"That cannot be put back, since at most {MOST_COPIED >> 30} GiB of weights and as much of other "
                    "values are copied aside. Have eval_step leave it alone, or work on a copy there."
                )
            elif _is_always_undone(node):
                undo()
            else:
                self._later[key, name] = undo
        self._scored_weights = self._model_hashes(before) if self.was_undone else None
        self._mark, self._left = (None, after.release()) if changes else (after.release(), None)

    @contextlib.contextmanager
    def none_left(self, *, in_data: bool = False, untouched: Container[int] = ()) -> Iterator[None]:
        """For a call that keepbest makes for its own sake. `in_data` takes in the recipe's data sets."""
        before = self._take(in_data)
        weights = _weights(before)
        copies = Copies([node for node in before.nodes.values() if node.id not in untouched], weights)
        yield
        changes = self._take(in_data).changes_since(before)
        undos = {(key, name): copies.undo(before.nodes[key], name) for key, name in changes}
        # A flag must not be put back without the hook or the weights that it stands for.
        is_whole = all(undo or not (name or key in weights) for (key, name), undo in undos.items())
        for (key, _), undo in undos.items():
            if undo is not None and (is_whole or isinstance(before.nodes[key].value, GENERATORS)):
                undo()

    def as_validated(self) -> contextlib.AbstractContextManager[None]:
        """`none_left`, for scoring some examples of the last validation again, which changes no more than that did."""
        return contextlib.nullcontext() if self._untouched is None else self.none_left(untouched=self._untouched)

    def is_as_validated(self) -> bool:
        """Whether nothing is known to have changed since the last validation."""
        then = self._left or self._mark
        return then is not None and not self._take().changes_since(then)

    def has_other_weights_than_were_scored(self) -> bool:
        """Never where `eval_step` swaps them in itself, since it will do so again with the saved ones."""
        return self._scored_weights is not None and self._scored_weights != self._model_hashes(self._take())

    def settle(self) -> None:
        """Puts back what was waiting for `after_validation`, unless the recipe has changed or moved it since."""
        left, later, self._left, self._later = self._left, self._later, None, {}
        if left is None:
            return
        now = self._take()
        since = set(now.changes_since(left))
        for (key, name), undo in later.items():
            node = now.node_for(left.nodes[key])
            if node is not None and (key, name) not in since and _place(node) == _place(left.nodes[key]):
                undo()
        self._trained |= {change for change in since if not _is_always_undone(now.nodes[change[0]])}
        self._mark = (self._take() if later else now).release()

    def by_scoring(self, now: Snapshot) -> tuple[set[Change], set[Change]]:
        """The changes that scoring has made and that were left, and those that anything else has made."""
        since = now.changes_since(self._mark) if self._mark and self._scored else ()
        return set(self._scored), self._trained | set(since)

    def _model_hashes(self, snapshot: Snapshot) -> list[str | None]:
        """Of weights and buffers, in the order of their paths, so that an exchange of two modules shows.

        Only rank 0's buffers are scored and saved. Any call of a module under DDP may overwrite the others'.
        """
        arrays = (node for node in snapshot.nodes.values() if node.role == "array" and not node.in_metric)
        is_first = self._recipe.run.rank == 0
        return [node.digest for node in arrays if (node.in_module and is_first) or isinstance(node.value, nn.Parameter)]

    def _to_undo(self, changes: list[Change], before: Snapshot, after: Snapshot, weights: set[int]) -> list[Change]:
        """All but the generators are left to a recipe that has swapped its weights, or made something in a module."""
        nodes = before.nodes
        of_weights = {key for key, name in changes if key in weights and name is None}
        made = [(key, name) for key, name in changes if name and _is_made(after.nodes[key], name, before)]
        is_swapped = of_weights and not all(_is_always_undone(nodes[key]) or nodes[key].in_metric for key, _ in changes)
        self.was_undone = not (is_swapped or made)
        if is_swapped:
            self._warnings.once(
                "Scoring changed the model's weights, and they are left so: a checkpoint holds them as the recipe has "
                "them when it is saved, and training depends on when it validates unless the recipe undoes the change "
                "exactly. To avoid both, score a copy of the model that is an attribute of its own."
            )
        elif made:
            self._warnings.once(
                f"Scoring added or removed {listing(map(after.path_of, made), 3)}, so whatever else that pass changed "
                "is left too. Do that in setup."
            )
        if not self.was_undone:
            self._trained |= set(changes)
            return [(key, name) for key, name in changes if isinstance(nodes[key].value, GENERATORS)]
        # A recurrent layer on a GPU moves its weights into one block of memory, which changes no value.
        only_moved = {key for key in of_weights if nodes[key].digest == after.nodes[key].digest}
        if of_weights - only_moved:
            self._warnings.once(
                "Scoring changed the model's weights, and they are put back. So a checkpoint holds the training "
                "weights, and its score is that of what eval_step makes of them. To store other weights, such as an "
                "average, keep them in a copy of the model that is an attribute of its own, and score that."
            )
        return [(key, name) for key, name in changes if name or key not in only_moved]

    @contextlib.contextmanager
    def _watching(self, weights: list[Node]) -> Iterator[list[bool]]:
        """Afterwards the list says whether the weights were others when the first module was called."""
        found = list[bool]()

        def look(*_: Any) -> None:
            for handle in handles:
                handle.remove()
            found.append(any(digest(node.value) != node.digest for node in weights))

        modules = [item for item in vars(self._recipe).values() if isinstance(item, nn.Module)]
        handles = [
            (module if inside_compiled(module) else unwrap(module)).register_forward_pre_hook(look, prepend=True)
            for module in modules
            # A hook inside compiled code would have the code compiled again at every validation.
            if not isinstance(module, torch.jit.ScriptModule)
            and (inside_compiled(module) or not has_compiled_anything())
        ]
        try:
            yield found
        finally:
            for handle in handles:
                handle.remove()

    def _take(self, in_data: bool = False) -> Snapshot:
        def opens(value: Any) -> bool:
            """These are put back attribute by attribute, which is finer than through a state."""
            kind = type(value)
            is_own = has_state(value) and self._own.has(kind) and not issubclass(kind, (nn.Module, *GENERATORS))
            return is_own or issubclass(kind, State | Optimizer)

        def hashes(value: Any) -> bool:
            """Asking a data loader for its state would start the loader."""
            return not (has_state(value) and hasattr(value, "__iter__") and not is_estimator(value))

        scope = scope_of(self._recipe, lambda value: not in_data and is_dataset(value), opens=opens, hashes=hashes)
        return Snapshot({"self": self._recipe}, scope)


def _is_always_undone(node: Node) -> bool:
    return node.in_module or (node.role == "stateful" and issubclass(node.kind, GENERATORS))


def _weights(snapshot: Snapshot) -> set[int]:
    """An embedding with a `max_norm` changes its own weight at every call, so that weight counts as a buffer."""
    nodes = snapshot.nodes.values()
    renormed = {id(value_of(node.attributes.get("weight"))) for node in nodes if node.attributes.get("max_norm")}
    return {node.id for node in nodes if node.role == "array" and isinstance(node.value, nn.Parameter)} - renormed


def _is_made(node: Node, name: str, before: Snapshot) -> bool:
    """A new hook or layer is not taken away again, since a flag elsewhere may say that it is there."""
    new = node.attributes.get(name)
    is_layer = isinstance(new, Node) and isinstance(new.value, nn.Module) and before.node_for(new) is None
    return name.startswith(HOOK) or (node.in_module and is_layer)


def _place(node: Node) -> tuple[int, str | None]:
    return node.parent.id if node.parent else 0, node.name
