"""What a worker is given by whatever runs it."""

import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from keepbest.distributed.peers import Peers
from keepbest.errors import HungError


class Stream(Protocol):
    """This worker's share of rows that arrive from elsewhere, such as Ray Data or files."""

    total: int | None  # The rows of all workers together, where that was counted.

    def rows(self, count: int) -> Iterator[list[dict[str, Any]]]:
        """One pass, in lists of `count` rows; the last may be shorter."""


class TrainingStream(Stream, Protocol):
    def column_sums(self, number: int) -> Mapping[str, int]:
        """Over all workers' rows. Each `number` stands for a pass of its own."""


@dataclass(frozen=True)
class WorkerContext:
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    peers: Peers = field(default_factory=Peers)
    strategy: str = "ddp"
    loader_workers: int = 0
    streams: Mapping[str, Stream] = field(default_factory=dict)  # By split, in place of the recipe's `dataset`.
    progress: Callable[..., None] = lambda **fields: None
    preempted: Callable[[], bool] = lambda: False  # Called on all ranks together.
    pause: threading.Event = field(default_factory=threading.Event)  # On rank 0: return as soon as nothing is lost.
    # From another thread of rank 0: ends all the workers. The event is set once this one is out of the user's code.
    abandon: Callable[[HungError, threading.Event], None] = lambda error, has_left: None
