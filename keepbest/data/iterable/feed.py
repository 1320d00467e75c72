"""Training batches from a stream. It is read one step ahead, which is how a step is known to be its epoch's last."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Collection, Generator, Iterator, Mapping
from typing import Any

from keepbest.checkpoint.digest import digest
from keepbest.checkpoint.encoding import Encoder
from keepbest.checkpoint.stateful import get_state
from keepbest.data.batches import Layout, copies_of, layout_of
from keepbest.data.blame import blame
from keepbest.data.dependencies import Dependencies
from keepbest.data.feed import Feed, declared_sample
from keepbest.data.fetching import generators_of
from keepbest.data.fingerprint import example_hash
from keepbest.data.iterable.loaders import Loaders
from keepbest.data.iterable.pooling import Step, steps_of
from keepbest.data.iterable.reader import Chunk, Pass, Reader
from keepbest.data.iterable.source import Source, open_another
from keepbest.data.iterable.survey import Division, Survey, marks_of_heads, survey
from keepbest.data.samples import Marks
from keepbest.distributed.peers import Peers
from keepbest.errors import InputError
from keepbest.recipe.base import Recipe
from keepbest.recipe.context import WorkerContext
from keepbest.state import rng
from keepbest.store.records import DataSample
from keepbest.system.logs import Warnings

log = logging.getLogger(__name__)

_COUNTING_SECONDS = 120
_MOST_TOLD = 1000  # Changes in one pass that a replay repeats.
_UNREPEATABLE = 'dataset("train") gives other examples each time that it is read.'
_SEED_IT = "Draw from the global generators, or seed your own."


class IterableFeed(Feed):
    def __init__(self, recipe: Recipe, context: WorkerContext, batch_size: int, seed: int, dataset: Any) -> None:
        super().__init__(recipe, context, batch_size, seed)
        self._source = Source(recipe, "train", dataset, seed)
        self._survey: Survey | None = None
        self._division = Division()  # Of the present pass.
        self._workers_then = context.peers.size
        self._pass: Pass | None = None
        self._next: dict[str, Any] = {}  # Where the next step is: "cursors" and "pooled".
        self._saved: Mapping[str, Any] = {}  # The place that a resume has yet to find.
        self._between: Any = None  # The source's state at the end of a pass, as a checkpoint had it.
        self._reader: Reader | None = None  # The one in this process.
        self._dependencies: Dependencies | None = None
        self._generators: list[Any] = []
        self._drawn: object = None
        self._example: list[Any] = []
        self._per_epoch: int | None = None
        self._warnings = Warnings(speaks=context.peers.rank == 0)

    def remedy(self) -> str:
        loaders = self._context.loader_workers
        if loaders > 1 and self._division.readers == 1:
            return "Only one loader reads the stream. Have the stream divide itself by get_worker_info()."
        if self._division.workers < self._context.peers.size:
            return "Every worker reads the whole stream, and keeps its own part. Have the stream divide itself by rank."
        return f"Raise loader_workers, which is {loaders}, or decode and tokenize ahead of time."

    def steps_in(self, epochs: int) -> int:
        self._per_epoch = self._per_epoch or self._count() // self._batch_size
        if not self._per_epoch:
            raise self._too_short()
        return epochs * self._per_epoch

    def steps_left(self, epochs: int, done: int) -> int | None:
        return max(epochs * self._per_epoch - done, 1) if self._per_epoch else None

    def sample(self, like: DataSample | None, place: Mapping[str, Any]) -> DataSample:
        """A stateful source is not read from its start for this. Its examples are compared at its place instead."""
        if declared := declared_sample(self._recipe, None):
            return declared
        if like and self._source.is_stateful and place.get("division") and not (place["ends_epoch"] or self.may_differ):
            return like
        found = self._surveyed(like.sampled if like else None)
        head, division = found.heads[0][0], found.division
        how = f"/{division.workers}x{division.readers}"
        if like and not (division.repeatable and like.digest.endswith(how)) and like.length is None:
            return like  # Other shares have other heads.
        return DataSample(length=None, sampled=len(head), digest=f"{example_hash(head):016x}{how}")

    def marks(self) -> Marks:
        return marks_of_heads(self._survey.shares if self._survey else [])

    def files(self) -> Collection[str]:
        return self._survey.files if self._survey else ()

    def layout(self) -> Layout:
        return layout_of(self._recipe.collate, self._example[0]) if self._example else {}

    def place(self) -> dict[str, Any]:
        stream = {"division": dataclasses.asdict(self._division), "workers": self._context.peers.size}
        return super().place() | (stream if self._pass else {})

    def details(self) -> Any:
        if self._saved or self._pass is None:
            return dict(self._saved) or None
        self._note_what_was_told()
        details: dict[str, Any] = {"attributes": self._source.attributes.changed()}
        if self.ends_epoch:
            details["between"] = self._source.state_between_passes() if self._between is None else self._between
        else:
            details |= {"pass": dict(vars(self._pass)), **self._next}
        paths = {*details["attributes"], *self._pass.attributes}
        details["origins"] = self._source.attributes.origins(paths)
        return details if _is_storable(details) else self._without_states(details)

    def go_on_from(self, step: int, epoch: int, place: Mapping[str, Any]) -> None:
        self.epoch, self.ends_epoch = epoch, place.get("ends_epoch", True) or "division" not in place
        if "division" in place:
            self._division, self._pass = Division(**place["division"]), Pass(epoch, 0)
            self._source.reopens = self._division.reopens
            self._workers_then = place["workers"]

    def go_on_with(self, details: Any) -> None:
        if not isinstance(details, Mapping) or "attributes" not in details:
            return
        if self.may_differ:  # What it made of a list of files, say, must not replace a new list.
            now = self._source.attributes.origins(details["origins"])
            details = _without(details, {path for path, was in details["origins"].items() if now.get(path) != was})
        moved = not self.ends_epoch and self._workers_then != self._context.peers.size
        if moved and (self._division.workers > 1 or self._surveyed().division.workers > 1):
            cause = "The stream divides itself among the workers, whose number has changed, so this epoch begins again."
            if not self.is_elastic:
                self.refuse_inexact(f"{cause} Go on with workers={self._workers_then} to keep its place.")
            self._warnings.once(cause)
            self.epoch, self.ends_epoch = self.epoch - 1, True
            details = {"attributes": details["pass"]["attributes"], "between": details["pass"]["state"]}
        if not (self.ends_epoch or self._division.repeatable):
            self.refuse_inexact(f"{_UNREPEATABLE} So its place in this epoch cannot be found. {_SEED_IT}")
        if self.ends_epoch:
            self._surveyed()  # Now, since it rewinds the source.
        self._source.attributes.put(details["attributes"])
        self._saved, self._between = ({}, details["between"]) if self.ends_epoch else (details, None)

    def batches(self) -> Generator[Any, None, None]:
        while True:
            is_new = not self._saved
            with contextlib.closing(self._steps()) as steps:
                if (upcoming := self._ahead(steps)) is None and is_new:
                    raise self._too_short()
                while (step := upcoming) is not None:
                    upcoming = self._ahead(steps)
                    self.ends_epoch = upcoming is None
                    self._next = {"cursors": upcoming.cursors, "pooled": upcoming.pooled} if upcoming else {}
                    yield step.chunk.batch if step.chunk.batch is not None else self._collate(step)

    def _ahead(self, steps: Iterator[Step]) -> Step | None:
        self._note_what_was_told()
        step, peers = next(steps, None), self._context.peers
        if self._reader is not None:
            self._note()
        # A file that grows can be longer for one worker than for another.
        return step if self._division.workers > 1 or all(peers.flags(step is not None)) else None

    def _steps(self) -> Generator[Step, None, None]:
        source, saved, peers = self._source, self._saved, self._context.peers
        if saved:
            self._pass, self._saved = Pass(**saved["pass"]), {}
            self._pass.told = list(self._pass.told)
        else:
            attributes = source.attributes.changed()
            state = source.state_between_passes() if self._between is None else self._between
            state = source.first_state if self.epoch == 0 else state
            self._division, self.epoch = self._surveyed().division, self.epoch + 1
            self._pass = Pass(self.epoch, rng.derive_seed(self._seed, "stream", self.epoch), attributes, state)
        this, division, self._between = self._pass, self._division, None
        size = self._batch_size // division.workers
        processes = division.readers if division.readers > 1 else min(self._context.loader_workers, 1)
        source.renew()
        # The stream is given its own epoch, so the run's does not count.
        methods = ["dataset"] if source.attributes.of_recipe else []
        self._reader, self._dependencies = None, Dependencies(self._recipe, source.dataset, methods, ignored=("epoch",))
        self._generators = list(source.attributes.generators().values())
        self._note()

        def read(number: int) -> Iterator[Chunk]:
            reader = Reader(source, this, saved["cursors"][number] if saved else None, shares=division.shares)
            self._reader = reader
            chunks = reader.chunks(size, measured=division.workers == 1)
            return self._collated(chunks, number) if processes else chunks

        with contextlib.closing(Loaders(read, processes, source.dataset, this.seed)) as readers:
            firsts = [readers.next_of(number) for number in range(readers.count)]
            self._example = self._example or [copies_of(c.examples[0]) for c in firsts if c.examples][:1]
            self.types.note_some(example for chunk in firsts for example in chunk.examples)
            self._report({trouble for some in peers.gather([chunk.trouble for chunk in firsts]) for trouble in some})
            yield from steps_of(readers, peers if division.workers > 1 else Peers(), size, saved.get("pooled", 0))
            self._check_length([readers.next_of(number) for number in range(readers.count)])

    def _check_length(self, ends: list[Chunk]) -> None:
        """Only of a stream whose length `total_steps` goes by. It may drop an end that fills no step."""
        read, due = sum(chunk.end for chunk in ends), min(chunk.due or 0 for chunk in ends)
        if read // self._batch_size < due // self._batch_size:
            raise self._source.cut_short(read, due)

    def _collated(self, chunks: Iterator[Chunk], number: int) -> Iterator[Chunk]:
        """In a loader process. The first chunk brings one example along, for `layout`."""
        own = generators_of(self._recipe, None, "train")
        for count, chunk in enumerate(chunks):
            kept = copies_of(chunk.examples[: None if chunk.is_last else count == 0])
            if not chunk.is_last:
                own.seed(seed := self._collate_seed(number, chunk.cursor["read"]))
                chunk.batch = self._collate_with(seed, chunk)
            yield dataclasses.replace(chunk, examples=kept)

    def _collate(self, step: Step) -> Any:
        read = (step.chunk.cursor or step.cursors[0])["read"]
        return self._collate_with(self._collate_seed(-step.pooled, read), step.chunk)

    def _collate_seed(self, reader: int, read: int) -> int:
        return rng.derive_seed(self._seed, "collate", self.epoch, self._context.peers.rank, reader, read)

    def _collate_with(self, seed: int, chunk: Chunk) -> Any:
        start = 0 if self._division.workers > 1 else self._context.peers.rank * self.size
        with rng.preserved():
            rng.seed_all(seed)
            try:
                return self._recipe.collate(chunk.examples[start : start + self.size])
            except Exception as error:
                place = f"from example {chunk.cursor['read'] + start} on" if chunk.cursor else "pooled at the end"
                blame(error, f"while collating a batch of {self._source.name}, {place}")
                raise

    def _note(self) -> None:
        """How the stream stands. Whatever differs before it is next read is the recipe's doing."""
        assert self._dependencies is not None
        self._dependencies.note(closely=False)
        self._drawn = digest([*map(get_state, self._generators)])

    def _note_what_was_told(self) -> None:
        if self._dependencies is None or self._pass is None or self.ends_epoch:
            return
        if not self._dependencies.has_changed(closely=False) and self._drawn == digest(
            [*map(get_state, self._generators)]
        ):
            return
        self._note()
        if self._reader is None:
            self._warnings.once(
                "The recipe has changed what its stream or collate reads. Loader processes see that only from the next "
                "epoch, or from a resume. Make the change in train_step, or set loader_workers to 0."
            )
            return
        told, attributes = self._pass.told, self._source.attributes.changed()
        if digest(attributes) != digest(told[-1][1] if told else self._pass.attributes):
            self._pass.told = [*told[1 - _MOST_TOLD :], (self._reader.read, attributes)]

    def _surveyed(self, length: int | None = None) -> Survey:
        if self._survey is None or length not in (None, len(self._survey.heads[0][0])):
            attributes, loaders = self._source.attributes.changed(), self._context.loader_workers
            self._survey = found = survey(self._source, self._context.peers, loaders, length)
            self._source.attributes.put(attributes)
            if not found.division.repeatable:
                self._warnings.once(
                    f"{_UNREPEATABLE} So each worker reads it on its own, and a resume within an epoch needs "
                    f"accept=state. {_SEED_IT}"
                )
            elif found.overlaps and self.counts_epochs:
                raise InputError(
                    'dataset("train") gives its workers or loader processes the same examples in different orders, so '
                    "each would be trained on more than once an epoch. Shuffle with one seed on all, and keepbest "
                    "divides it. Or give steps in place of epochs."
                )
            if loaders > found.division.readers and self._context.peers.rank == 0:
                log.info("One loader process reads the stream, since it does not divide itself by get_worker_info().")
        return self._survey

    def _report(self, troubles: set[str]) -> None:
        if "differs" in troubles and self._division.repeatable:
            if not (self.may_differ or declared_sample(self._recipe, None)):
                raise InputError(
                    'dataset("train") no longer has the examples that it had at the checkpoint\'s place, so continuing '
                    "would not be the same run. Its data has changed, or it depends on something that training "
                    "changes. Add accept=data to go on from as far into it all the same."
                )
            self._warnings.once(
                'dataset("train") has other examples at the checkpoint\'s place. It goes on from as far in.'
            )
        elif "replayed" in troubles:
            self._warnings.once(
                'The state_dict of dataset("train") did not lead back to its place, so the epoch was read again up to '
                "there, which is exact but slow. The state may leave out a shuffle buffer, or be updated after yield."
            )

    def _count(self) -> int:
        """The examples of a pass."""
        division, source = self._division if self._pass else self._surveyed().division, self._source
        if division.workers == 1 and (length := source.declared_length()) is not None:
            return length
        if self._pass is not None:
            source = Source(self._recipe, "train", open_another(self._recipe, "train"), self._seed)
        advice = "Ask for it in setup" if self._pass and source.dataset is self._source.dataset else ""
        if self._context.peers.rank == 0:
            log.info('Counting the examples of dataset("train") for run.total_steps. With steps, there is no need.')
        deadline = time.monotonic() + _COUNTING_SECONDS

        def count(number: int) -> Iterator[int | None]:
            reader = Reader(source, Pass(1, 0, state=source.first_state))
            in_time = all(time.monotonic() < deadline for _ in reader.chunks(256, marked=False))
            yield reader.read if in_time else None

        if not advice:
            source.renew()
            processes = division.readers if division.readers > 1 else min(self._context.loader_workers, 1)
            with contextlib.closing(Loaders(count, processes, source.dataset, 0)) as readers:
                mine = [readers.take(number) for number in range(readers.count)]
            source.rewind()
            counts = [
                n for some in (self._context.peers if division.workers > 1 else Peers()).gather(mine) for n in some
            ]
            if None not in counts:
                return sum(filter(None, counts))
        reason = f"{advice}, or give" if advice else f"It did not end within {_COUNTING_SECONDS} seconds. Give"
        raise InputError(f'run.total_steps needs the length of dataset("train"). {reason} steps in place of epochs.')

    def _without_states(self, details: dict[str, Any]) -> dict[str, Any]:
        self._warnings.once(
            'The state_dict of dataset("train") holds more than plain values, so a resume reads the epoch again.'
        )

        unfit = {path for path, value in details["attributes"].items() if not _is_storable(value)}
        details = _without(details, unfit) | {"between": None}
        if not self.ends_epoch:
            details["pass"]["state"] = None
            details["cursors"] = [cursor | {"mark": cursor["mark"] | {"state": None}} for cursor in details["cursors"]]
        return details

    def _too_short(self) -> InputError:
        return InputError(
            f'Epoch {max(self.epoch, 1)} of dataset("train") has fewer examples than batch_size {self._batch_size}. '
            + ("Have __iter__ start from the beginning each time." if self.epoch > 1 else "Lower batch_size.")
        )


def _is_storable(value: Any) -> bool:
    try:
        Encoder("").encode(value)
    except InputError:
        return False
    return True


def _without(details: Mapping[str, Any], paths: set[str]) -> dict[str, Any]:
    def kept(values: Mapping[str, Any]) -> dict[str, Any]:
        return {path: value for path, value in values.items() if path not in paths}

    found = {**details, "attributes": kept(details["attributes"])}
    if this := details.get("pass"):
        told = [(read, kept(values)) for read, values in this["told"]]
        found["pass"] = this | {"attributes": kept(this["attributes"]), "told": told}
    return found
