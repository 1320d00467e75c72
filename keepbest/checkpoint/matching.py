"""Whether live objects still are what a checkpoint holds."""

from collections.abc import Mapping
from typing import Any

import torch

from keepbest.checkpoint.items import Captured, capture
from keepbest.checkpoint.layout import DTYPE_NAMES, flattened
from keepbest.checkpoint.pieces import RANK_0_KINDS
from keepbest.checkpoint.reading import new_tensor, read_tensors
from keepbest.distributed.peers import Peers
from keepbest.distributed.shards import is_sharded, local_part
from keepbest.errors import DamagedCheckpointError
from keepbest.store.runs import StoredCheckpoint


def holds(checkpoint: StoredCheckpoint, items: Mapping[str, Any], peers: Peers) -> bool:
    """Bit for bit, on every rank. This reads the items back, one at a time."""
    captured = capture(items)

    def compare() -> bool:
        try:
            return all(_holds_item(checkpoint, name, item, peers.rank) for name, item in captured.items())
        except DamagedCheckpointError:
            return False

    return all(peers.together(compare))


def _holds_item(checkpoint: StoredCheckpoint, name: str, item: Captured, rank: int) -> bool:
    if name not in checkpoint.manifest.items:
        return False
    parts = checkpoint.index(name).parts
    part = parts[rank % len(parts)]
    stored = {key: (entry.dtype, entry.shape) for key, entry in part.tensors.items()}
    if part.state != item.state or stored != {k: (DTYPE_NAMES[t.dtype], t.shape) for k, t in item.tensors.items()}:
        return False
    live = {k: t for k, t in item.tensors.items() if rank == 0 or is_sharded(t) or item.kind not in RANK_0_KINDS}
    read = {k: torch.empty_like(t.detach()) if is_sharded(t) else new_tensor(part.tensors[k]) for k, t in live.items()}
    read_tensors(checkpoint, part, read, Peers(), same_on_all=False)
    return all(_bits(read[key]).equal(_bits(tensor)) for key, tensor in live.items())


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return flattened(local_part(tensor)[0]).cpu().view(torch.uint8)
