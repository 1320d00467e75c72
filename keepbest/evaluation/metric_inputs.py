"""The arguments of a torchmetrics object's `update` for some examples, which can be cut and joined by example."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from keepbest.data.batches import as_array, copies_of, moved
from keepbest.errors import InputError
from keepbest.results.columns import ID, KEY, Columns

UPDATE_BYTES = 4 * 2**20  # An update's temporary tensors are several times as large as its inputs.


@dataclass(frozen=True)
class Piece:
    """An argument is a tensor or a list with an entry for each example, or a dict of those."""

    arguments: tuple[Any, ...]
    rows: Columns | None  # Which examples these are. None where the entries are something else, such as tokens.

    @property
    def size(self) -> int:
        return len(next(_leaves(self.arguments)))

    @property
    def bytes(self) -> int:
        return _bytes(self.arguments)

    def at(self, positions: np.ndarray | slice) -> "Piece":
        def chosen(leaf: Any) -> Any:
            is_listed = isinstance(leaf, list) and not isinstance(positions, slice)
            return [leaf[at] for at in np.asarray(positions).tolist()] if is_listed else leaf[positions]

        rows = self.rows and {name: column[positions] for name, column in self.rows.items()}
        return Piece(_across(chosen, self.arguments), rows)

    def parts(self, fewest: int = 1) -> list["Piece"]:
        """Of like size, since a metric may tell logits from probabilities by all the values that it gets at once."""
        count = min(max(fewest, -(-self.bytes // UPDATE_BYTES)), self.size)
        edges = [self.size * number // count for number in range(count + 1)] if count > 1 else []
        return [self.at(slice(*pair)) for pair in itertools.pairwise(edges)] or [self]

    def copy(self) -> "Piece":
        """The next step may reuse its buffers."""
        return dataclasses.replace(self, arguments=copies_of(self.arguments))

    def to(self, device: torch.device | str) -> "Piece":
        return dataclasses.replace(self, arguments=moved(self.arguments, device))

    def as_columns(self, key: str) -> Columns:
        """The arguments that are numbers or text, for the table of an evaluation."""
        found = {}
        for position, one in enumerate(self.arguments):
            if torch.is_tensor(one):
                found[key, f"input{position}"] = as_array(one)
            elif isinstance(one, list) and all(isinstance(entry, str) for entry in one):
                found[key, f"input{position}"] = np.array(one, object)
        return found


def piece_of(key: str, value: Any, rows: Columns) -> Piece:
    """From what `eval_step` has returned under a metric's key."""
    size = len(rows[KEY])
    arguments = tuple(_argument(key, one, size) for one in (value if isinstance(value, tuple) else (value,)))
    lengths = [len(leaf) for leaf in _leaves(arguments)]
    if len(set(lengths)) != 1:
        raise InputError(
            f'eval_step\'s "{key}" has inputs of the lengths {lengths} for a batch of {size}. Give each an entry per '
            "example. The default collate turns lists inside examples around, so those need a collate of your own."
        )
    return Piece(arguments, rows if lengths[0] == size else None)


def joined(pieces: Iterable[Piece]) -> list[Piece]:
    """One for each shape, since batches may be padded to different lengths."""
    alike = defaultdict[Hashable, list[Piece]](list)
    for piece in pieces:
        alike[piece.rows is None, repr(_across(_shape, piece.arguments))].append(piece)
    return [_one_of(some) if len(some) > 1 else some[0] for some in alike.values()]


def sorted_by_key(piece: Piece) -> Piece:
    return piece if piece.rows is None else piece.at(np.lexsort((piece.rows[ID], piece.rows[KEY])))


def _one_of(pieces: Sequence[Piece]) -> Piece:
    def join(*leaves: Any) -> Any:
        return torch.cat(leaves) if torch.is_tensor(leaves[0]) else [entry for leaf in leaves for entry in leaf]

    every = [piece.rows for piece in pieces if piece.rows]
    rows = {name: np.concatenate([one[name] for one in every]) for name in every[0]} if every else None
    return Piece(_across(join, *(piece.arguments for piece in pieces)), rows)


def _argument(key: str, value: Any, size: int) -> Any:
    if isinstance(value, Mapping):
        return {name: _argument(key, inner, size) for name, inner in value.items()}
    if isinstance(value, np.ndarray):
        value = torch.tensor(value) if value.dtype.kind in "biuf" else value.tolist()
    if isinstance(value, list | tuple):
        return _stacked(list(value))
    if not isinstance(value, torch.Tensor) or value.ndim == 0:
        raise InputError(
            f'eval_step\'s "{key}" has one value for a batch of {size}, such as a batch mean. Return the arguments of '
            "the metric's update, each with an entry per example, as in (probabilities, y)."
        )
    return value.detach().float() if value.dtype == torch.bfloat16 else value.detach()


def _stacked(entries: list[Any]) -> Any:
    """Numbers make a tensor, if they have one shape."""
    if entries and all(isinstance(entry, torch.Tensor) for entry in entries):
        return torch.stack(entries).detach() if len({entry.shape for entry in entries}) == 1 else entries
    first: Any = entries
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if not isinstance(first, int | float | np.generic | np.ndarray):
        return entries
    try:
        return torch.from_numpy(np.array(entries))
    except (ValueError, TypeError):
        return entries


def _across(function: Callable[..., Any], *same: Any) -> Any:
    """`function` of the leaves that have the same place in several pieces' arguments."""
    if isinstance(same[0], tuple):
        return tuple(_across(function, *some) for some in zip(*same, strict=True))
    if isinstance(same[0], dict):
        return {name: _across(function, *(one[name] for one in same)) for name in same[0]}
    return function(*same)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _leaves(inner)
    else:
        yield value


def _shape(leaf: Any) -> object:
    return (leaf.shape[1:], leaf.dtype) if torch.is_tensor(leaf) else None


def _bytes(value: Any) -> int:
    if isinstance(value, tuple | list | dict):
        return sum(map(_bytes, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else getattr(value, "nbytes", 8)
