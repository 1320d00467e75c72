"""From readers' chunks to steps. However uneven the shares are, only the end of a pass that fills no step is left."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from keepbest.data.batches import copies_of
from keepbest.data.iterable.loaders import Loaders
from keepbest.data.iterable.reader import Chunk, Cursor
from keepbest.distributed.peers import Peers


@dataclass(frozen=True)
class Step:
    chunk: Chunk
    cursors: list[Cursor]  # This worker's readers', before it.
    pooled: int = 0  # The steps since those that were made of what was left at the end.


def steps_of(readers: Loaders[Chunk], group: Peers, size: int, pooled: int) -> Iterator[Step]:
    """Each worker of the group takes a chunk of `size` in each step. One that has run out gets another's."""
    while True:
        cursors = [readers.next_of(reader).cursor for reader in range(readers.count)]
        mine, counts = _enough_for_a_step(readers, group)
        if sum(counts) < group.size:
            break
        if 0 in counts:
            spare = [chunk for some in group.gather([*map(_to_send, mine[1:])]) for chunk in some]
            mine = mine or [spare[counts[: group.rank].count(0)]]
        yield Step(mine[0], cursors)
    ends = [example for reader in range(readers.count) for example in readers.next_of(reader).examples]
    chunks = [chunk for some in group.gather([*map(_to_send, mine)]) for chunk in some]
    left = [example for some in group.gather(copies_of(ends)) for example in some]
    chunks += [Chunk({}, left[at : at + size], False) for at in range(0, len(left) - size + 1, size)]
    for step in range(pooled, len(chunks) // group.size):
        yield Step(chunks[step * group.size + group.rank], cursors, step)


def _enough_for_a_step(readers: Loaders[Chunk], group: Peers) -> tuple[list[Chunk], list[int]]:
    """This worker's chunks, and how many each has."""
    mine: list[Chunk] = []
    counts, live = [0] * group.size, list(range(group.size))
    while asked := live[: group.size - sum(counts)]:
        chunk = next_chunk(readers) if group.rank in asked else None
        mine += [chunk] if chunk else []
        found = group.flags(chunk is not None)
        counts = [count + found[rank] for rank, count in enumerate(counts)]
        live = [rank for rank in live if found[rank] or rank not in asked]
    return mine, counts


def next_chunk(readers: Loaders[Chunk]) -> Chunk | None:
    """Of the reader that is furthest behind, so that the cursors alone say whose turn it is."""
    waiting = [(readers.next_of(reader), reader) for reader in range(readers.count)]
    turns = [(chunk.cursor["read"], reader) for chunk, reader in waiting if not chunk.is_last]
    return readers.take(min(turns)[1]) if turns else None


def _to_send(chunk: Chunk) -> Chunk:
    examples: list[Any] = copies_of(chunk.examples)  # A row would take its whole table along.
    return Chunk({}, examples, False, batch=chunk.batch)
