"""Batches are any nesting of mappings, sequences and tensors. Whatever else they hold passes through."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from keepbest.errors import InputError
from keepbest.system import devices


def _map(batch: Any, is_leaf: Callable[[Any], bool], convert: Callable[[Any], Any]) -> Any:
    if is_leaf(batch):
        return convert(batch)
    if isinstance(batch, Mapping):
        result: Any = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, value in batch.items():
            result[key] = _map(value, is_leaf, convert)
        return result
    if isinstance(batch, list | tuple):
        values = [_map(value, is_leaf, convert) for value in batch]
        return type(batch)(*values) if hasattr(batch, "_fields") else type(batch)(values)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        names = (field.name for field in dataclasses.fields(batch) if field.init)
        return dataclasses.replace(batch, **{name: _map(getattr(batch, name), is_leaf, convert) for name in names})
    return batch


def to_device(batch: Any, device: torch.device) -> Any:
    """Without waiting for the device."""
    if device == devices.CPU:
        return batch

    def moves_itself(value: Any) -> bool:  # A tensor, or the like of a PackedSequence, which keeps a part on the CPU.
        return callable(getattr(value, "to", None)) and not isinstance(value, Mapping)

    def move(value: Any) -> Any:
        return devices.send(value, device) if isinstance(value, torch.Tensor) else value.to(device)

    return _map(batch, moves_itself, move)


def moved(value: Any, device: torch.device | str) -> Any:
    """Its tensors on any device, the CPU too, once they have arrived."""
    return _map(value, torch.is_tensor, lambda tensor: tensor.to(device))


def pinnable(batch: Any) -> Any:
    return _map(batch, torch.is_tensor, devices.pinnable)


def as_arrays(value: Any) -> Any:
    """With a copy in NumPy for each of its tensors, at any depth. NumPy itself takes them only from the CPU."""
    return _map(value, torch.is_tensor, lambda tensor: as_array(tensor).copy())


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """NumPy lacks bfloat16 and the 8-bit floats, all of which float32 holds exactly."""
    lacking = tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32, torch.float64)
    return (tensor.float() if lacking else tensor).numpy(force=True)


def leaves(batch: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], Any]:
    """The tensors, arrays and lists of plain values in a batch, by where they are."""
    if isinstance(batch, torch.nn.utils.rnn.PackedSequence):
        return {path: torch.nn.utils.rnn.pad_packed_sequence(batch, batch_first=True)[0]}
    if isinstance(batch, torch.Tensor | np.ndarray):
        return {path: batch}
    if isinstance(batch, list | tuple) and all(isinstance(value, str | int | float) for value in batch):
        return {path: batch}
    parts: Any = (
        batch.items() if isinstance(batch, Mapping) else enumerate(batch) if isinstance(batch, list | tuple) else ()
    )
    if not parts and not isinstance(batch, type) and len(path) < 4:
        parts = getattr(batch, "__dict__", {}).items()
    return {place: leaf for key, value in parts for place, leaf in leaves(value, (*path, key)).items()}


def copies_of(value: Any) -> Any:
    """Examples for a `collate` that may change them.

    A row that is a view of a large tensor is copied alone, where `deepcopy` would copy all of that tensor.
    """
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if type(value) in (list, tuple):
        return type(value)(map(copies_of, value))
    if type(value) is dict:
        return {key: copies_of(inner) for key, inner in value.items()}
    return value.copy() if isinstance(value, np.ndarray) else copy.copy(value)


Layout = dict[tuple[Any, ...], tuple[int, ...]]


def layout_of(collate: Callable[[list[Any]], Any], example: Any) -> Layout:
    """The axes that count examples, for each leaf: those that grow from 2 to 3 with the copies of one example."""
    try:
        two, three = (leaves(collate(copies_of([example] * count))) for count in (2, 3))
    except Exception:  # It may insist on whole batches. Shapes must then speak for themselves.
        return {}
    return {
        path: tuple(
            axis for axis, sizes in enumerate(zip(leaf.shape, three[path].shape, strict=False)) if sizes == (2, 3)
        )
        for path, leaf in two.items()
        if hasattr(leaf, "shape") and hasattr(three.get(path), "shape")
    }


class ExampleAxes:
    """Which axes of a tensor count the examples of the present batch. A length alone cannot tell them from time."""

    def __init__(self, batch: Any, layout: Layout, size: int) -> None:
        found = [(leaf, layout[path]) for path, leaf in leaves(batch).items() if path in layout]
        self._known = [(leaf, axes) for leaf, axes in found if all(leaf.shape[a : a + 1] == (size,) for a in axes)]
        self._size = size

    def of(self, value: Any) -> tuple[int, ...]:
        fitting = tuple(axis for axis, length in enumerate(value.shape) if length == self._size)
        for leaf, axes in self._known:
            if value is leaf:
                return axes
        for leaf, axes in self._known:
            if axes and _is_view(value, leaf):
                strides = {leaf.stride(axis) for axis in axes}
                return tuple(axis for axis in fitting if value.stride(axis) in strides) or fitting[:1]
        if all(axes[:1] in ((), (0,)) for _, axes in self._known):
            return (0,) if 0 in fitting else ()
        if len(fitting) > 1:
            raise InputError(
                f"run.accumulate cannot tell which axis of a tensor of shape {list(value.shape)} counts the "
                f"{self._size} examples. Give it the batch as collate made it, and change each part afterwards."
            )
        return fitting


def _is_view(value: Any, of: Any) -> bool:
    both = all(isinstance(one, torch.Tensor) and one.layout == torch.strided for one in (value, of))
    return both and value.untyped_storage().data_ptr() == of.untyped_storage().data_ptr()


def rows(batch: Any, start: int, stop: int, size: int, axes: ExampleAxes | None = None) -> Any:
    """These examples of a batch of `size`: of every tensor, array or list that has one entry per example."""
    axes_of = (axes or ExampleAxes(None, {}, size)).of

    def per_example(value: Any) -> bool:
        if isinstance(value, torch.Tensor | np.ndarray):
            return bool(axes_of(value))
        # With two examples, (x, y) has two entries as well; but each of those has one per example.
        return type(value) in (list, tuple) and len(value) == size and not all(map(holds_examples, value))

    def holds_examples(value: Any) -> bool:
        return all(map(holds_examples, value.values())) if isinstance(value, Mapping) else per_example(value)

    cut: list[Any] = []

    def take(value: Any) -> Any:
        along = axes_of(value) if hasattr(value, "shape") else ()
        index = tuple(
            slice(start, stop) if axis in along else slice(None) for axis in range(max(along, default=-1) + 1)
        )
        cut.append(value[index or slice(start, stop)])
        return cut[-1]

    part = _map(batch, per_example, take)
    if not cut and (start, stop) != (0, size):
        raise InputError(f"run.accumulate found nothing in the batch with one entry for each of its {size} examples.")
    return part
