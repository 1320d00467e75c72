"""One pass over a split in which each example reaches exactly one worker, once."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from keepbest.data.batches import copies_of, to_device
from keepbest.data.blame import blame, examples_of
from keepbest.data.collate import FEWEST_TO_TELL, Uncollated, Uncombined, collate_and_keep, is_default, keeps_order
from keepbest.data.fetching import BatchRequest, Fetched, Fetcher, fetch_all, generators_of, is_stream, open_dataset
from keepbest.data.fingerprint import example_hash, fingerprint_of
from keepbest.data.iterable.scored import ScoredStream, for_scoring
from keepbest.data.iterable.survey import marks_of_heads
from keepbest.data.samples import Examples, Marks, refuse_other_than_the_others, steady_hash
from keepbest.distributed.parallel import scoring_mode, sharded_modules
from keepbest.distributed.peers import Peers
from keepbest.errors import InputError
from keepbest.recipe.base import Recipe
from keepbest.recipe.context import WorkerContext
from keepbest.recipe.inspection import find_items, modules_of
from keepbest.state import rng
from keepbest.system.logs import Warnings

_GLANCED = 32


@dataclass(frozen=True)
class Block:
    """A batch, and which examples it holds."""

    batch: Any
    ids: Sequence[Any]  # What people call them: their own ids, or their positions in the split.
    keys: np.ndarray  # What pairs them across evaluations: hashes of their ids, or of their content.
    contents: np.ndarray | None = None  # The hashes of their content, where those are known.
    examples: Uncollated | None = None  # Where the order of the batch has to be checked.


class _LockStep:
    """Sharded weights are gathered in every forward pass, so all workers take the same number of steps.

    A worker that has run out of examples repeats another's batch, which does not count.
    """

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._filler: Block | None = None

    def meet(self, block: Block | None) -> Block | None:
        """The block to take a step on, or None once no worker has one. A collective."""
        peers = self._peers
        has_one = peers.gather(block is not None)
        if not any(has_one):
            return None
        if self._filler is None and not all(has_one):
            self._filler = peers.gather(block if peers.rank == has_one.index(True) else None)[has_one.index(True)]
        return block or self._filler


class Split:
    """A split as one worker sees it. Every worker makes one at the same time."""

    def __init__(
        self,
        recipe: Recipe,
        name: str,
        context: WorkerContext,
        batch_size: int,
        *,
        purpose: Literal["validation", "evaluation", "prediction"] = "evaluation",
        limit: int | None = None,
        slices: Sequence[str] = (),
        dataset: Any = None,
        warns: bool = True,
    ) -> None:
        """With `limit`, only that many examples from the start of a data set are used. Ray Data has no start.

        `dataset` is the split's, where the caller has opened it already.
        """
        self.slices = slices  # The keys of `eval_step` that are groups, and no scores.
        stream, self._limit = context.streams.get(name), limit
        self.recipe, self.name, self.context = recipe, name, context
        self.batch_size, self._stream, self._purpose = batch_size, stream, purpose
        self._keyed = purpose != "prediction"
        self._fingerprint = recipe.fingerprint(name) if self._keyed else None
        self._warnings = Warnings(speaks=warns and context.peers.rank == 0)
        self._takes_singly = False
        self._ids: Sequence[Any] | None = None
        self._unsteady: set[Any] = set()  # The fields of its examples that differ each time that they are fetched.
        self.is_unknowable = False  # Whether that is all of them.
        self.total = stream.total if stream else None
        self._generators = rng.OwnGenerators()
        self.dataset: Any = () if stream else for_scoring(open_dataset(recipe, name) if dataset is None else dataset)
        self._iterable: ScoredStream | None = None
        if is_stream(self.dataset):
            self._open_iterable()
        elif stream is None:
            self._generators = generators_of(recipe, self.dataset, name)
            self.total = len(self.dataset)
            self._ids = recipe.example_ids(name)
            if self._ids is not None and not len(self._ids) == len(set(map(str, self._ids))) == self.total:
                raise InputError(f'example_ids("{name}") must give {self.total} different ids, one per example.')
            examples, declared = Examples(self.dataset, name, self._generators), recipe.fingerprint(name)
            if self._keyed and self._ids is None and declared is None:
                glanced, unsteady = examples.glance
                self._unsteady = self._unsteady.union(*context.peers.gather(unsteady))
                self.is_unknowable = bool(self._unsteady) and all(one.keys() <= self._unsteady for one in glanced)
            refuse_other_than_the_others(examples, name, declared, context.peers)

    def _open_iterable(self) -> None:
        self._generators = generators_of(self.recipe, None, self.name)
        self._ids = self.recipe.example_ids(self.name)
        in_order = self._ids is not None or self._fingerprint is not None or not self._keyed
        self._iterable = ScoredStream(self.recipe, self.name, self.dataset, self.context, in_order=in_order)
        if self._iterable.division.workers > 1 and self._ids is not None:
            raise InputError(
                f'example_ids("{self.name}") goes by position, and the stream divides itself among the workers. '
                "Remove one of the two; keepbest divides a stream that does not."
            )

    def run(
        self,
        step: Callable[[Any], Any],
        progress: Callable[[int], None] | None = None,
        *,
        first: int | None = None,
        uncounted: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> Iterator[tuple[Block, Any]]:
        """`step`'s result for each of this worker's batches, or for one of the `first` examples on every worker.

        A step that must not count is taken within `uncounted`.
        """
        modules, device = modules_of(find_items(self.recipe)), self.context.device
        lock_step, done = _LockStep(self.context.peers if sharded_modules(modules) else Peers()), 0

        def take(block: Block, counts: bool, *, has_met: bool = False) -> Any:
            if not has_met:
                lock_step.meet(block)
            rng.seed_all(rng.derive_seed("score", block.ids[0]), device)
            before = None if done or "random" in self._warnings.given else rng.get_states(device)
            with contextlib.nullcontext() if counts else uncounted():
                try:
                    result = step(to_device(block.batch, device))
                except Exception as error:
                    blame(error, f"in the step on {examples_of(self.name, block.ids)}")
                    raise
            if before is not None and rng.moved_since(before, device):
                self._warn_of_randomness(getattr(step, "__name__", "the step"))
            return result

        with rng.preserved(device), scoring_mode(modules, self.context.peers):
            for block in self._blocks(first):
                yield from self._in_order(block, take)
                done += len(block.ids)
                if progress:
                    progress(done)
            while filler := lock_step.meet(None):
                take(filler, False, has_met=True)
        if not (first or self._limit):
            self._check_pass(done)

    def _in_order(self, block: Block, take: Callable[[Block, bool], Any]) -> Iterator[tuple[Block, Any]]:
        """The block with its result where `collate` is shown to keep the order, and else each example with its own."""
        examples, block, size = block.examples, dataclasses.replace(block, examples=None), len(block.ids)
        if examples is None or size == 1:
            yield block, take(block, True)
            return
        collate = functools.partial(examples.collate, self.recipe.collate, self._generators)
        counts = self._takes_singly  # Metrics that the step updates itself count a batch rightly in any order.
        if not self._takes_singly:
            result = copies_of(take(block, True))  # The next step may reuse its buffers.
            if keeps_order(result, size, lambda some: take(dataclasses.replace(block, batch=collate(some)), False)):
                yield block, result
                return
            if size >= FEWEST_TO_TELL:
                self._takes_singly = True
                self._warnings.once(
                    "collate seems to reorder its examples, so they are taken one at a time, to keep each result with "
                    "its id. That is slow: sort inside the step, or pack with enforce_sorted=False."
                )
        for at, name in enumerate(block.ids):
            contents = None if block.contents is None else block.contents[at : at + 1]
            alone = Block(collate([at], rng.derive_seed("collate", name)), [name], block.keys[at : at + 1], contents)
            yield alone, take(alone, counts)

    def _check_pass(self, done: int) -> None:
        """After a whole one. A collective. The examples of a map-style data set were counted as they were fetched."""
        if self._iterable is not None:
            self._iterable.check_pass()
        due = (
            self._stream.total if self._stream else len(self._ids) if self._iterable and self._ids is not None else None
        )
        if due is not None and (delivered := sum(self.context.peers.gather(done))) != due:
            counted = "rows when they were counted" if self._stream else "example_ids"
            raise InputError(f'"{self.name}" gave {delivered} examples, but has {due} {counted}. Make the two agree.')

    @property
    def has_rows(self) -> bool:
        """Whether its examples arrive from elsewhere, in no fixed order."""
        return self._stream is not None

    @property
    def declared_fingerprint(self) -> str | None:
        return self._fingerprint

    def fingerprint(self, keys: np.ndarray) -> str:
        """Of the whole split, given the keys of all its examples."""
        return (
            fingerprint_of(keys) if self._fingerprint is None else f"{len(keys)}-{example_hash(self._fingerprint):016x}"
        )

    def content(self, mine: Iterable[int | None]) -> str | None:
        """Of the examples as they are, given `content_of` each block of this worker. A collective."""
        sums = [found for some in self.context.peers.gather(list(mine)) for found in some]
        if None in sums or self._unsteady:  # The recipe's word is then all that there is to go by.
            return None if self._fingerprint is None else f"{example_hash(self._fingerprint):016x}"
        return f"{sum(filter(None, sums)) % 2**64:016x}"

    def read_content(self) -> tuple[str, str | None]:
        """The fingerprint and the content, with a pass over the data alone."""
        with rng.preserved():
            mine = [(block.keys, content_of(block)) for block in self._blocks(None, collated=False)]
        keys = _joined(self.context.peers.gather(_joined([keys for keys, _ in mine])))
        return self.fingerprint(keys), self.content(content for _, content in mine)

    def examples(self, ids: Collection[Any]) -> dict[Any, Any]:
        """This worker's share of these, as the data set gives them. A stream is read once more for that."""
        with rng.preserved():
            if self._stream is not None:
                blocks = self._of_rows(list, None)
            elif self._iterable is not None:
                blocks = self._of_dataset(list, None)
            else:
                names = range(self.total or 0) if self._ids is None else list(map(_plain, self._ids))
                mine = {name: names.index(name) for name in ids if self.context.peers.rank == 0}
                fetcher = Fetcher(self.dataset, list, self.name, hashed=False, generators=self._generators)
                return {name: fetcher[BatchRequest([index], "")].batch[0] for name, index in mine.items()}
            return {
                name: one for block in blocks for name, one in zip(block.ids, block.batch, strict=True) if name in ids
            }

    def marks(self) -> Marks:
        """A fixed choice of the examples, to look for in the training data."""
        if self._iterable is not None:
            return marks_of_heads(self._iterable.heads)
        return {} if self.has_rows else Examples(self.dataset, self.name, self._generators).marks()

    def has_the_examples_of(self, other: "Split") -> bool:
        """In whatever order. Both are read whole only if their first examples differ. A collective."""

        def head(split: Split) -> list[Any]:
            return [block.keys.tolist() for block in split._blocks(_GLANCED, collated=False)]

        with rng.preserved():
            is_alike = self.has_rows or (self.total, head(self)) == (other.total, head(other))
        return all(self.context.peers.gather(is_alike)) or self.read_content()[0] == other.read_content()[0]

    def check_shares(self) -> None:
        """What only a whole pass shows of a stream that divides itself by rank, ahead of training. A collective."""
        if self._iterable is not None and self._iterable.division.workers > 1 and not self._limit:
            self.read_content()
            self._iterable.check_pass()

    def _blocks(self, first: int | None, *, collated: bool = True) -> Iterator[Block]:
        # Validation takes means, to which the order within a batch makes no difference. Nor does it to `first`.
        may_reorder = not (is_default(self.recipe.collate) or self.recipe.collate is Uncombined)
        is_checked = collated and not first and self._purpose != "validation" and may_reorder
        collate = self.recipe.collate if collated else _nothing
        if is_checked:
            travels = self.context.loader_workers > 0 and self._stream is None
            collate = functools.partial(collate_and_keep, collate, self._generators, travels=travels)
        for block in self._of_rows(collate, first) if self._stream else self._of_dataset(collate, first):
            yield dataclasses.replace(block, batch=block.batch[0], examples=block.batch[1]) if is_checked else block

    def _of_dataset(self, collate: Callable[[list[Any]], Any], first: int | None) -> Iterator[Block]:
        # Positions in a stream that divides itself depend on the number of workers.
        named = (self._ids is not None or self._fingerprint is not None) and not self._is_divided
        by_content = self._keyed and not named
        hashed: Any = (by_content and self._fingerprint is None) or (
            (by_content or bool(first) or self._purpose == "evaluation") and "if possible"
        )
        hash_of = functools.partial(steady_hash, self._unsteady) if self._unsteady else example_hash
        fetcher = functools.partial(
            Fetcher, collate=collate, split=self.name, hashed=hashed, generators=self._generators, hash_of=hash_of
        )
        for fetched in self._fetch(fetcher, first):
            if fetched.random_collate:
                self._warn_of_randomness("collate")
            ids = fetched.indices if self._ids is None else [_plain(self._ids[index]) for index in fetched.indices]
            contents = None if fetched.hashes is None else np.array(fetched.hashes, np.uint64)
            if self._unsteady:  # What repeats may be no more than a label, so the position counts too.
                yield Block(fetched.batch, ids, self._keys([*zip(ids, fetched.hashes or (), strict=True)]))
            else:
                keys = contents if by_content and contents is not None else self._keys(ids)
                yield Block(fetched.batch, ids, keys, contents)

    @property
    def _is_divided(self) -> bool:
        return self._iterable is not None and self._iterable.division.shares > 1

    def _fetch(self, fetcher: Callable[[Any], Fetcher], first: int | None) -> Iterator[Fetched]:
        peers, size = self.context.peers, first or self.batch_size
        if self._iterable is not None:
            for fetched in self._iterable.fetch(fetcher, size, first or self._limit, alike=bool(first)):
                if self._ids is not None and fetched.indices[-1] >= len(self._ids):
                    raise InputError(
                        f'example_ids("{self.name}") gives {len(self._ids)} ids, and there are more examples.'
                    )
                yield fetched
            return
        total = min(len(self.dataset), self._limit or len(self.dataset))
        start, stop = (0, min(total, first)) if first else share_of(total, peers.rank, peers.size)
        requests = (BatchRequest(range(at, min(at + size, stop)), "") for at in range(start, stop, size))
        yield from fetch_all(
            fetcher(self.dataset), requests, 0 if first else self.context.loader_workers, self.context.device
        )

    def _of_rows(self, collate: Callable[[list[Any]], Any], first: int | None) -> Iterator[Block]:
        assert self._stream is not None
        for number, rows in enumerate(self._stream.rows(self.batch_size)):
            if first and number:  # A stream must be drained before its next pass.
                continue
            if "id" not in rows[0]:
                raise InputError(
                    f'The rows of "{self.name}" have no "id" column, only {", ".join(rows[0])}. '
                    "Rows arrive in any order, so each needs a unique id."
                )
            ids, contents = [_plain(row["id"]) for row in rows], None
            by_content = self._keyed and self._fingerprint is None
            if by_content or self._purpose == "evaluation":
                with contextlib.nullcontext() if by_content else contextlib.suppress(InputError):
                    contents = np.array([example_hash(row) for row in rows], np.uint64)
            before = rng.get_states()
            try:
                batch = collate(rows)
            except Exception as error:
                blame(error, f"while collating {examples_of(self.name, ids)}")
                raise
            if rng.moved_since(before):
                self._warn_of_randomness("collate")
            yield Block(batch, ids, contents if by_content and contents is not None else self._keys(ids), contents)

    def _keys(self, ids: Sequence[Any]) -> np.ndarray:
        return np.array([example_hash(str(name)) for name in ids] if self._keyed else [], np.uint64)

    def _warn_of_randomness(self, where: str) -> None:
        self._warnings.once(
            f'{where} draws random numbers, so results on "{self.name}" depend on the batch size and the number of '
            "workers. Draw them in the data set, where each example has its own seed.",
            "random",
        )


def content_of(block: Block) -> int | None:
    """A sum that ties each example's content to its key, so that exchanging two examples' labels shows."""
    return None if block.contents is None else int((block.contents * (block.keys | np.uint64(1))).sum(dtype=np.uint64))


def _nothing(examples: list[Any]) -> None:
    return None


def share_of(total: int, rank: int, ranks: int) -> tuple[int, int]:
    return -(-total * rank // ranks), -(-total * (rank + 1) // ranks)


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.uint64), *arrays])


def _plain(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value
