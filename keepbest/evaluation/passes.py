"""One pass over a split in which each example reaches exactly one worker, once."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from keepbest.errors import InputError
from keepbest.recipes import randomness
from keepbest.recipes.batches import to_device
from keepbest.recipes.data import Fetcher, Request, Stream, fetch_all, open_dataset
from keepbest.recipes.hashing import example_hash, fingerprint_of
from keepbest.recipes.inspection import find_items, modules_of
from keepbest.recipes.parallel import scoring_mode, sharded_modules
from keepbest.recipes.recipe import Place, Recipe

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Block:
    """A batch, and which examples it holds."""

    batch: Any
    ids: Sequence[Any]  # What people call them: their own ids, or their positions in the split.
    keys: np.ndarray  # What pairs them across evaluations: hashes of their ids, or of their content.


class Split:
    """A split as one worker sees it."""

    def __init__(
        self,
        recipe: Recipe,
        name: str,
        place: Place,
        batch_size: int,
        stream: Stream | None = None,
        *,
        keyed: bool = True,
    ) -> None:
        self.recipe, self.name, self.place = recipe, name, place
        self._batch_size, self._stream, self._keyed = batch_size, stream, keyed
        self._fingerprint = recipe.fingerprint(name) if keyed else None
        self._warned = False
        self.total = stream.total if stream else None
        if stream is None:
            self._dataset = open_dataset(recipe, name)
            self.total = len(self._dataset)
            self._ids = recipe.example_ids(name)
            if self._ids is not None and not len(self._ids) == len(set(map(str, self._ids))) == self.total:
                raise InputError(f'example_ids("{name}") must give {self.total} different ids, one per example.')

    def run(
        self, step: Callable[[Any], Any], progress: Callable[[int], None] | None = None, *, first_only: bool = False
    ) -> Iterator[tuple[Block, Any]]:
        """`step`'s result for each of this worker's batches. Training state is left as it was."""
        modules, device = modules_of(find_items(self.recipe)), self.place.device
        done = 0
        with randomness.preserved(device), scoring_mode(modules, self.place.peers):
            for block, counts in self._in_step(self._blocks(first_only), modules):
                randomness.seed_all(randomness.derive_seed("score", block.ids[0]), device)
                before = None if done or self._warned else randomness.get_states(device)
                result = step(to_device(block.batch, device))
                if before is not None and randomness.moved_since(before, device):
                    self._warn_of_randomness(getattr(step, "__name__", "the step"))
                if counts:
                    yield block, result
                    done += len(block.ids)
                if progress:
                    progress(done)

    def fingerprint(self, keys: np.ndarray) -> str:
        """Of the whole split, given the keys of all its examples."""
        return (
            fingerprint_of(keys) if self._fingerprint is None else f"{len(keys)}-{example_hash(self._fingerprint):016x}"
        )

    def read_fingerprint(self) -> str:
        """With a pass over the data alone."""
        with randomness.preserved():
            mine = _joined([block.keys for block in self._blocks(False)])
        return self.fingerprint(_joined(self.place.peers.gather(mine)))

    def _blocks(self, first_only: bool) -> Iterator[Block]:
        if self._stream is not None:
            for number, rows in enumerate(self._stream.rows(self._batch_size)):
                if not (first_only and number):  # A stream must be drained before its next pass.
                    yield self._block_of_rows(rows)
            return
        peers, total = self.place.peers, len(self._dataset)
        start, stop = (0, min(total, self._batch_size)) if first_only else share_of(total, peers.rank, peers.size)
        requests = (
            Request(range(at, min(at + self._batch_size, stop)), "") for at in range(start, stop, self._batch_size)
        )
        hashed = self._keyed and self._ids is None and self._fingerprint is None
        fetcher = Fetcher(self._dataset, self.recipe.collate, hashed=hashed)
        for fetched in fetch_all(fetcher, requests, 0 if first_only else self.place.loader_workers, self.place.device):
            if fetched.random_collate:
                self._warn_of_randomness("collate")
            ids = fetched.indices if self._ids is None else [_plain(self._ids[index]) for index in fetched.indices]
            yield Block(
                fetched.batch, ids, self._keys(ids) if fetched.hashes is None else np.array(fetched.hashes, np.uint64)
            )

    def _block_of_rows(self, rows: list[dict[str, Any]]) -> Block:
        if "id" not in rows[0]:
            raise InputError(
                f'The rows of "{self.name}" have no "id" column, only {", ".join(rows[0])}. '
                "Rows arrive in any order, so each needs a unique id."
            )
        ids = [_plain(row["id"]) for row in rows]
        by_content = self._keyed and self._fingerprint is None
        keys = np.array([example_hash(row) for row in rows], np.uint64) if by_content else self._keys(ids)
        before = randomness.get_states()
        batch = self.recipe.collate(rows)
        if randomness.moved_since(before):
            self._warn_of_randomness("collate")
        return Block(batch, ids, keys)

    def _keys(self, ids: Sequence[Any]) -> np.ndarray:
        return np.array([example_hash(str(name)) for name in ids] if self._keyed else [], np.uint64)

    def _in_step(self, blocks: Iterator[Block], modules: list[nn.Module]) -> Iterator[tuple[Block, bool]]:
        """Sharded weights are gathered in every forward pass, so a worker that has run out of examples
        must go on taking part. It repeats another's batch, which does not count."""
        if not sharded_modules(modules):
            yield from ((block, True) for block in blocks)
            return
        peers, filler = self.place.peers, None
        while True:
            block = next(blocks, None)
            has_one = peers.gather(block is not None)
            if not any(has_one):
                return
            if filler is None and not all(has_one):
                filler = peers.gather(block if peers.rank == has_one.index(True) else None)[has_one.index(True)]
            chosen = block or filler
            assert chosen is not None
            yield chosen, block is not None

    def _warn_of_randomness(self, where: str) -> None:
        if not self._warned and self.place.peers.rank == 0:
            log.warning(
                '%s draws random numbers, so results on "%s" depend on the batch size and the number of workers. '
                "Draw them in the data set, where each example has its own seed.",
                where,
                self.name,
            )
        self._warned = True


def share_of(total: int, rank: int, ranks: int) -> tuple[int, int]:
    return -(-total * rank // ranks), -(-total * (rank + 1) // ranks)


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.uint64), *arrays])


def _plain(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value
