"""Reading stored tensors into memory: files in parallel, each checked against its checksum."""

import math
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch

from keepbest.checkpoint.layout import DTYPES, as_bytes
from keepbest.distributed.peers import Peers
from keepbest.distributed.shards import is_sharded, local_part
from keepbest.errors import DamagedCheckpointError
from keepbest.store.manifest import Part, TensorEntry
from keepbest.store.runs import StoredCheckpoint

PARALLEL_FILES = 8


@dataclass
class _Span:
    """A stretch of a file, and the memory that wants it: (flat target, stored dtype, elements to skip)."""

    size: int
    targets: list[tuple[torch.Tensor, torch.dtype, int]] = field(default_factory=list)


def check_part(checkpoint: StoredCheckpoint, part: Part) -> None:
    """Each tensor's slices must cover it exactly, from inside their files."""
    for key, entry in part.tensors.items():
        position, sound = 0, entry.dtype in DTYPES
        for stored in entry.slices if sound else ():
            end = stored.offset + (stored.stop - stored.start) * DTYPES[entry.dtype].itemsize
            sound &= position == stored.start < stored.stop and end <= checkpoint.file(stored.file).size
            position = stored.stop
        if not sound or position != math.prod(entry.shape):
            raise DamagedCheckpointError(f'{checkpoint} is damaged: its index does not account for the tensor "{key}".')


def new_tensor(entry: TensorEntry, device: torch.device | str = "cpu") -> torch.Tensor:
    return torch.empty(entry.shape, dtype=DTYPES[entry.dtype], device=device)


def read_tensors(
    checkpoint: StoredCheckpoint, part: Part, targets: Mapping[str, torch.Tensor], peers: Peers, *, same_on_all: bool
) -> None:
    """Fill the targets, which may be shards or on a GPU. All ranks succeed or fail together.

    Where the ranks want the same bytes of a remote store, those on one node divide the files between them.
    """
    files: dict[str, dict[int, _Span]] = defaultdict(dict)
    strided = []
    for key, target in targets.items():
        local, first = local_part(target)
        if not local.is_contiguous():  # They all wait in host memory, and go to their device one at a time.
            strided.append((local, local := torch.empty(local.shape, dtype=local.dtype, device="cpu")))
        flat, dtype = local.view(-1), DTYPES[part.tensors[key].dtype]
        for stored in part.tensors[key].slices:
            start, stop = max(stored.start, first), min(stored.stop, first + flat.numel())
            if start < stop:
                size = (stored.stop - stored.start) * dtype.itemsize
                span = files[stored.file].setdefault(stored.offset, _Span(size))
                span.targets.append((flat[start - first : stop - first], dtype, start - stored.start))

    divide = same_on_all and not checkpoint.run.folder.is_local and not any(map(is_sharded, targets.values()))
    node = peers.on_this_node() if divide else Peers()
    paths = sorted(files)

    def read_mine() -> None:
        with ThreadPoolExecutor(PARALLEL_FILES) as pool:
            list(pool.map(lambda path: _read_file(checkpoint, path, files[path]), paths[node.rank :: node.size]))

    peers.each(read_mine)
    for number, path in enumerate(paths if node.size > 1 else ()):
        for span in files[path].values():
            for target, _, _ in span.targets:
                node.share_tensor(target, source=number % node.size)
    for local, contiguous in strided:
        local.copy_(contiguous)


def _read_file(checkpoint: StoredCheckpoint, path: str, spans: Mapping[int, _Span]) -> None:
    buffers, copies = [], []
    position = 0
    for offset, span in sorted(spans.items()):
        if offset < position:
            raise DamagedCheckpointError(f"{checkpoint} is damaged: two tensors overlap in {path}.")
        first, dtype, _ = span.targets[0]
        direct = first.is_cpu and first.dtype == dtype and first.numel() * dtype.itemsize == span.size
        landing = first.view(torch.uint8) if direct else _scratch(span.size)
        buffers += (
            [as_bytes(_scratch(offset - position)), as_bytes(landing)] if offset > position else [as_bytes(landing)]
        )
        copies += [(landing, *target) for target in span.targets[direct:]]
        position = offset + span.size
    if rest := checkpoint.file(path).size - position:
        buffers.append(as_bytes(_scratch(rest)))
    checkpoint.read_into(path, buffers)
    with torch.inference_mode():
        for landing, target, dtype, skip in copies:
            target.copy_(landing.view(dtype)[skip : skip + target.numel()])


def _scratch(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")
