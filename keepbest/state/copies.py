"""Copies of what a snapshot's objects hold, from which a change can be undone. The copies are in the host's memory."""

import copy
import functools
from collections.abc import Callable, Container
from typing import Any

import numpy as np
import torch
from torch import nn

from keepbest.checkpoint.digest import MUTABLE, address_of, inner_containers, is_container, is_mapped, is_table
from keepbest.checkpoint.merging import EVERYWHERE, copied, merge, refill
from keepbest.checkpoint.stateful import get_state, has_state, set_state, state_if_ready
from keepbest.distributed.shards import is_sharded, local_part
from keepbest.state.attributes import MISSING, can_set, set_attribute
from keepbest.state.snapshot import Node, value_of

MOST_COPIED = 2**30  # So many bytes of weights, and as many of values outside modules, are copied for one pass.

Undo = Callable[[], object]


class Copies:
    def __init__(self, nodes: list[Node], weights: Container[int]) -> None:
        """Frozen `weights` give way to the trained ones, and larger values to smaller ones."""
        nodes = [node for node in nodes if node.digest is not None]
        every = [node for node in nodes if node.id in weights]
        choices: list[list[Node]] = [every, [node for node in every if node.value.requires_grad], []]
        chosen, room = next(some for some in choices if sum(node.size for node in some) <= MOST_COPIED), MOST_COPIED
        for node in sorted(nodes, key=lambda node: node.size):
            if node.id not in weights and (node.in_module or (room := room - node.size) >= 0):
                chosen.append(node)
        self._contents = {node.id: _copy(node.value) for node in chosen}

    def undo(self, node: Node, name: str | None) -> Undo | None:
        """What puts back an attribute, or the content. None where that cannot be done."""
        if name is None:
            return self._contents.get(node.id)
        was = value_of(node.attributes.get(name, MISSING))
        return functools.partial(set_attribute, node.value, name, was) if can_set(node.value, name) else None


def _copy(value: Any) -> Undo | None:
    if isinstance(value, torch.Tensor):
        is_empty = not (nn.parameter.is_lazy(value) or value.numel())
        return _copy_tensor(value) if address_of(value) or is_empty else None
    if isinstance(value, np.ndarray):
        can_change = value.flags.writeable and not is_mapped(value)
        return functools.partial(np.copyto, value, value.copy()) if can_change else None
    if is_container(type(value)) or isinstance(value, tuple(MUTABLE)):
        inner: list[Any] = [part for part in (value, *inner_containers(value)) if isinstance(part, tuple(MUTABLE))]
        contents = [dict(part) if isinstance(part, dict) else list(part) for part in inner]
        return lambda: list(map(refill, inner, contents))
    if has_state(value):
        return _copy_state(value)
    if isinstance(value, bytearray) or is_table(type(value)):
        return functools.partial(value.__init__, copy.deepcopy(value))
    return None


def _copy_state(item: Any) -> Undo | None:
    homes: list[torch.device] = []  # `copied` meets the tensors in the same order each time.

    def to_host(tensor: torch.Tensor) -> torch.Tensor:
        homes.append(tensor.device)
        return tensor.to("cpu", copy=True)

    def undo() -> None:
        home = iter(homes)
        saved = copied(state, lambda tensor: tensor.to(next(home)))
        set_state(item, merge(get_state(item), saved, EVERYWHERE, is_placed=True))

    state = copied(state_if_ready(item), to_host)
    return None if state is None else undo


def _copy_tensor(tensor: torch.Tensor) -> Undo:
    memory = local_part(tensor)[0]
    content = memory.to("cpu", copy=True)

    def undo() -> None:
        # An observer gives its statistics another shape, and an average may be swapped in through `data`.
        if not is_sharded(tensor) and (address_of(tensor), tensor.shape) != (address_of(memory), memory.shape):
            tensor.data = memory
        with torch.inference_mode():
            memory.data.copy_(content)

    return undo
