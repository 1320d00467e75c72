"""The workers of one job, talking over a CPU process group of their own."""

import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from keepbest.errors import KeepbestError
from keepbest.system.cores import patient_threads

T = TypeVar("T")


class Peers:
    """All but the arrivals are collectives. `Peers()` is a worker on its own, and needs no process group."""

    def __init__(self, group: Any = None, timeout: float = 1800, *, patient: bool = False) -> None:
        self._group = group
        self._timeout, self._patient = timeout, patient
        self._node: Peers | None = None
        self._beside: Peers | None = None
        self.rank: int = dist.get_rank(group) if group else 0
        self.size: int = dist.get_world_size(group) if group else 1

    @classmethod
    def of_world(cls, timeout: float = 1800, *, patient: bool = False) -> "Peers":
        """A new group, so that its messages never mix with the model's or another thread's."""
        if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
            return cls()
        with patient_threads(patient):
            return cls(dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout)), timeout, patient=patient)

    def for_another_thread(self) -> "Peers":
        """Always the same one, since a group is never given back, and a worker may go through thousands of runs."""
        self._beside = self._beside or (Peers.of_world(self._timeout, patient=self._patient) if self.size > 1 else self)
        return self._beside

    def nodes(self) -> list[int]:
        """The number of each rank's node."""
        names = self.gather((socket.gethostname(), os.environ.get("NODE_RANK")))
        return [*map(list(dict.fromkeys(names)).index, names)]

    def on_this_node(self) -> "Peers":
        if self._node is None:
            nodes = self.nodes()
            self._node = self if len(set(nodes)) == 1 else Peers()
            for node in dict.fromkeys(nodes) if self._node is not self else ():
                ranks = [rank for rank, other in enumerate(nodes) if other == node]
                group = dist.new_group(ranks, backend="gloo", timeout=timedelta(seconds=self._timeout))
                if self.rank in ranks:
                    self._node = Peers(group, self._timeout)
        return self._node

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        found = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(found, value, group=self._group)
        return found

    def flags(self, flag: bool) -> list[bool]:
        """`gather`, cheap enough for every step."""
        if self.size == 1:
            return [flag]
        found = torch.zeros(self.size, dtype=torch.int32, device="cpu")
        found[self.rank] = flag
        dist.all_reduce(found, group=self._group)
        return [*map(bool, found.tolist())]

    def share(self, value: T) -> T:
        """Rank 0's value."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, group=self._group, group_src=0)
        return box[0]

    def share_tensor(self, tensor: torch.Tensor, source: int = 0) -> None:
        """Overwrite a contiguous tensor with the source rank's."""
        if self.size > 1 and tensor.numel():
            dist.broadcast(tensor.detach().view(-1).view(torch.uint8), group=self._group, group_src=source)

    def arrive(self, place: str) -> None:
        """Says that this rank has come to a place, and waits for nobody."""
        if self.size > 1:
            self._group.get_group_store().set(f"keepbest/{place}/{self.rank}", "")

    def have_arrived(self, place: str, seconds: float) -> bool:
        """Whether all ranks come to a place in time. Unlike a collective, this cannot hang."""
        keys, deadline = [f"keepbest/{place}/{rank}" for rank in range(self.size)], time.monotonic() + seconds
        while self.size > 1 and not self._group.get_group_store().check(keys):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        return True

    def together(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If `work` fails in a known way on one rank, it fails so on all."""
        outcome: T | KeepbestError
        try:
            outcome = work()
        except KeepbestError as error:
            outcome = error
        outcomes = self.gather(outcome)
        for rank, other in enumerate(outcomes):
            if isinstance(other, KeepbestError):
                raise outcome if rank == self.rank and isinstance(outcome, KeepbestError) else other
        return cast(list[T], outcomes)

    def each(self, work: Callable[[], T]) -> T:
        """Like `together`, for a result that stays on its rank."""
        mine: list[T] = []
        self.together(lambda: mine.append(work()))
        return mine[0]

    def on_first(self, work: Callable[[], T]) -> T:
        """Rank 0 works, and all ranks get its result or its error."""
        return cast(T, self.together(work if self.rank == 0 else lambda: None)[0])
