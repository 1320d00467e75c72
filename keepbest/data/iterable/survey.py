"""Whether a stream divides itself among workers and loader processes. Its first examples in each of them tell."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from keepbest.data.fingerprint import rough_hash
from keepbest.data.iterable.loaders import Loaders
from keepbest.data.iterable.reader import Pass, Reader
from keepbest.data.iterable.source import Source
from keepbest.data.samples import Marks
from keepbest.distributed.peers import Peers
from keepbest.errors import InputError
from keepbest.recipe.opened import OpenedFiles

LONGEST_HEAD = 1024
_SHORTEST_HEAD = 32
_SECONDS = 1.0

Heads = list[list[int]]  # For each reader, the hashes of its first examples.


@dataclass(frozen=True)
class Division:
    workers: int = 1  # That get examples of their own. At 1, all read the whole stream and keepbest deals it.
    readers: int = 1  # The same, of each worker's loader processes.
    reopens: bool = False
    repeatable: bool = True

    @property
    def shares(self) -> int:
        return self.workers * self.readers


@dataclass(frozen=True)
class Survey:
    division: Division
    heads: list[Heads]  # By rank.
    files: set[str]  # That this worker's readers opened for them.

    @property
    def shares(self) -> list[list[int]]:
        return [head for heads in self.heads[: self.division.workers] for head in heads[: self.division.readers]]

    @property
    def overlaps(self) -> bool:
        """Whether shares have far more in common than the data's own twins explain, as when each shuffles it all."""
        distinct = [set(head) for head in self.shares]
        within = sum(map(len, self.shares)) - sum(map(len, distinct))
        across = sum(map(len, distinct)) - len(set().union(*distinct))
        return across > 2 * len(distinct) * within + 8


def survey(source: Source, peers: Peers, loaders: int, length: int | None = None) -> Survey:
    """A collective. Heads are as long as a second allows, unless they must have this `length`."""
    at_first = source.reopens
    for processes, source.reopens in dict.fromkeys([(loaders, at_first), (loaders, True), (min(loaders, 1), at_first)]):
        (first, files), (again, _) = _heads(source, processes, length), _heads(source, processes, _SHORTEST_HEAD)
        if repeatable := all(peers.gather(all(map(_agree, first, again)))):
            break
    heads = peers.gather(first)
    if not any(head for some in peers.gather(again) for head in some):
        how = (
            "can be read only once. Make a new one each time that it is called" if any(map(any, heads)) else "is empty"
        )
        raise InputError(f"{source.name} {how}.")
    by_rank = not all(all(map(_agree, heads[0], other)) for other in heads)
    by_loader = not all(_agree(some[0], head) for some in heads for head in some)
    source.reopens = source.reopens if repeatable else at_first
    division = Division(peers.size if by_rank else 1, processes if by_loader else 1, source.reopens, repeatable)
    return Survey(division, heads, files)


def marks_of_heads(heads: Heads) -> Marks:
    return dict(enumerate((found,) for head in heads for found in head))


def _agree(first: list[int], second: list[int]) -> bool:
    """As far as both were read. One that is shorter than any head is a whole stream."""
    common = max(min(len(first), len(second)), _SHORTEST_HEAD)
    return first[:common] == second[:common]


def _heads(source: Source, processes: int, length: int | None) -> tuple[Heads, set[str]]:
    def head(reader: int) -> Iterator[tuple[list[int], list[str]]]:
        hashes, deadline = list[int](), time.monotonic() + _SECONDS
        with (opened := OpenedFiles(of_examples=True)).watching():
            for chunk in Reader(source, Pass(1, 0, state=source.first_state)).chunks(_SHORTEST_HEAD, marked=False):
                hashes += map(rough_hash, chunk.examples)
                if len(hashes) >= (length or LONGEST_HEAD) or (not length and time.monotonic() > deadline):
                    break
        yield hashes, list(opened.inputs())

    source.renew()
    loaders = Loaders(head, processes, source.dataset, 0)
    try:
        found = [loaders.take(reader) for reader in range(loaders.count)]
    finally:
        loaders.close()
        source.rewind()
    return [hashes for hashes, _ in found], {file for _, files in found for file in files}
