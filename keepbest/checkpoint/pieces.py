"""Cutting state into pieces of bounded size, dealing them to ranks, and copying them aside."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from keepbest.checkpoint import layout
from keepbest.checkpoint.items import Captured
from keepbest.checkpoint.layout import as_bytes, flattened
from keepbest.distributed.shards import is_sharded, local_part
from keepbest.system import devices

RANK_0_KINDS = ("module", "optimizer", "files")  # For other kinds, each rank may have a state of its own.
_BLOCK_BYTES = 64 * 2**20  # A power of two, since torch rounds pinned memory up to one.


@dataclass(slots=True)
class Piece:
    """Elements `start` to `stop` of one tensor."""

    item: str
    key: str
    start: int
    stop: int
    dtype: torch.dtype
    whole_shape: tuple[int, ...] | None  # Set if the piece is the whole tensor.
    is_parameter: bool
    data: list[torch.Tensor]  # Live memory, until `Stage.copy` replaces it. Flat, unless there is a `skip`.
    skip: int | None = None  # For rows that lie in another order: how many of their elements come before `start`.

    def parts(self) -> list[torch.Tensor]:
        """Flat. For a channels-last weight that takes a copy on its device, which is why it is made only now."""
        if self.skip is None:
            return self.data
        return [flattened(self.data[0])[self.skip : self.skip + self.stop - self.start]]

    @property
    def size(self) -> int:
        return (self.stop - self.start) * self.dtype.itemsize

    def chunks(self) -> list[memoryview]:
        return [as_bytes(part.cpu()) for part in self.parts()]

    def has_nan(self) -> bool:
        checkable = self.dtype.is_floating_point and self.dtype.itemsize > 1
        return checkable and any(bool(part.view(self.dtype).amax().isnan()) for part in self.parts())


def my_pieces(captured: Mapping[str, Captured], rank: int, ranks: int) -> list[Piece]:
    """What this rank writes: its shards, a fair share of what DDP replicates, and on rank 0 the rest."""
    mine = []
    dealt = [0] * ranks
    for name, item in captured.items():
        for key, tensor in item.tensors.items():
            if key in item.replicated:
                for piece in cut(name, key, tensor):
                    writer = dealt.index(min(dealt))
                    dealt[writer] += piece.size
                    if writer == rank:
                        mine.append(piece)
            elif rank == 0 or item.kind not in RANK_0_KINDS or is_sharded(tensor):
                mine += cut(name, key, tensor)
    return mine


def cut(item: str, key: str, tensor: torch.Tensor) -> Iterator[Piece]:
    local, first = local_part(tensor)
    count, most = local.numel(), layout.FILE_BYTES // tensor.dtype.itemsize
    flat = flattened(local) if local.is_contiguous() else None
    shape = tuple(tensor.shape) if count == tensor.numel() <= most else None
    # The elements of a frozen subclass need not be numbers: 4-bit weights may be packed into floats.
    is_parameter = isinstance(tensor, torch.nn.Parameter) and (
        tensor.requires_grad or type(tensor) is torch.nn.Parameter
    )
    for start in range(0, count, most):
        stop = min(start + most, count)
        if flat is None:
            row = count // len(local)
            data, skip = local.detach()[start // row : -(-stop // row)], start % row
        else:
            data, skip = flat if count <= most else flat[start:stop], None
        yield Piece(item, key, first + start, first + stop, tensor.dtype, shape, is_parameter, [data], skip)


class Stage:
    """Buffers that every save reuses: fresh memory would make the copy five times slower."""

    def __init__(self) -> None:
        self._blocks: list[torch.Tensor] = []

    def copy(self, pieces: Sequence[Piece]) -> None:
        """Point each piece at a copy of its data, so that training may change the original."""
        gpus = set(filter(devices.is_gpu, {piece.data[0].device for piece in pieces}))
        position = 0
        for piece in pieces:
            rest: torch.Tensor | None = piece.parts()[0].view(torch.uint8)
            piece.data, piece.skip = [], None
            while rest is not None:
                block, offset = divmod(position, _BLOCK_BYTES)
                if block == len(self._blocks):
                    self._blocks.append(devices.host_bytes(_BLOCK_BYTES, pinned=bool(gpus)))
                room, size = _BLOCK_BYTES - offset, rest.numel()
                part, rest = (rest, None) if size <= room else (rest[:room], rest[room:])
                copy = self._blocks[block][offset : offset + min(size, room)]
                piece.data.append(copy.copy_(part, non_blocking=part.device in gpus))
                position += -(-min(size, room) // 64) * 64  # Aligned for any dtype.
        for device in gpus:
            devices.wait(device)
