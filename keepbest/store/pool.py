"""The experiment's pool: files of weights that training never changed, which its runs share.

A file is offered to other runs for as long as its offer lies beside it. A run names a file in its journal, and only
then looks for the offer. Whoever deletes takes the offer away, and only then reads the journals. So one sees the other.
An offer is written once, before its file, and no name is ever used twice.
"""

import contextlib
from collections.abc import Collection, Iterable, Mapping

from keepbest.errors import AccessDeniedError, InvalidFileError, MissingFileError, NewerFormatError
from keepbest.store.documents import Document, checksum
from keepbest.store.finding import Survey, each, survey
from keepbest.store.index import Index
from keepbest.store.links import broken_links, in_words, is_link
from keepbest.store.location import Location
from keepbest.store.manifest import File
from keepbest.store.names import author_of
from keepbest.store.records import RunState
from keepbest.store.recovery import Sparing, is_half_copied
from keepbest.store.runs import StoredRun, read_run

_LEAST_SHARE = 0.25  # Of a file, that a run must have a use for. Unrelated models have tensors of zeros in common.


class Offer(Document):
    file: File
    offsets: dict[str, int]  # By the digest of each piece.


class Pool:
    """Paths are those of manifests, such as `shared/NAME`."""

    def __init__(self, experiment: Location) -> None:
        self.folder = experiment

    @classmethod
    def of_run(cls, run: Location) -> "Pool":
        return cls(run.parent.parent)

    def paths(self) -> set[str]:
        """Of the files that are there, or offered."""
        paths = (f"shared/{name}".removesuffix(".json") for name in (self.folder / "shared").names())
        return {path for path in paths if author_of(path)}

    def offers_of(self, wanted: Mapping[str, int]) -> dict[str, Offer]:
        """Few files that hold many of these pieces, which are given as sizes by digest."""

        def use(offer: Offer) -> int:
            return sum(left.get(digest, 0) for digest in offer.offsets)

        paths, left, chosen = sorted(self.paths()) if wanted else [], dict(wanted), {}
        offers = [
            (path, offer) for path, offer in zip(paths, each(self.folder, self._offer, paths), strict=True) if offer
        ]
        for path, offer in sorted(offers, key=lambda pair: -use(pair[1])):
            if use(offer) >= _LEAST_SHARE * offer.file.size:
                chosen[path], left = offer, {digest: n for digest, n in left.items() if digest not in offer.offsets}
        return chosen

    def take(self, path: str, offer: Offer, run: Location) -> bool:
        """Once the run's journal names the file. False if it is no longer offered, or is not whole."""
        data = memoryview(bytearray(offer.file.size))
        try:
            is_whole = self.offer_file(path).exists() and (self.folder / path).read_into([data])
        except MissingFileError:
            return False
        if is_whole and checksum([data]) == offer.file.checksum:
            (self.folder / path).link_as(run / path)
            return True
        return False

    def add(self, path: str, offer: Offer, chunks: list[bytes | memoryview], run: Location) -> None:
        """The name holds the mark of the run's present attempt, which protects it until a commit names it."""
        self.offer_file(path).create(offer.to_bytes())
        (self.folder / path).write(chunks)
        (self.folder / path).link_as(run / path)

    def release(self, candidates: Collection[str], removed: Collection[Location] = ()) -> set[str]:
        """Delete those that no run needs, and return them."""
        unused = self.unused(self.in_doubt(candidates, removed))
        each(self.folder, lambda path: self.offer_file(path).delete(), unused)
        unused = self.unused(unused)
        each(self.folder, lambda path: (self.folder / path).delete(), unused)
        (self.folder / "shared").remove_if_empty()
        return unused

    def in_doubt(self, candidates: Collection[str], going: Collection[Location]) -> set[str]:
        """Those that are there, less any that a run which stays is seen to name. One such run saves asking them all."""

        def named_by(folder: Location) -> tuple[str, ...]:
            with contextlib.suppress(InvalidFileError, NewerFormatError, AccessDeniedError):
                return run.state.borrowed if (run := read_run(folder)) else ()
            return ()

        if not (there := self.paths().intersection(candidates) if candidates else set()):
            return there
        index = Index(self.folder / "runs")
        users = {folder for path in there if (folder := index.last_seen_with(path, going))}
        return there.difference(*each(self.folder, named_by, users))

    def unused(self, paths: Collection[str]) -> set[str]:
        """None of them, while the needs of some run cannot be known."""
        if not paths:
            return set()
        found = survey(self.folder / "runs")
        return set() if self.why_needs_are_unknown(found) else self.unused_by(paths, found.runs)

    def unused_by(self, paths: Collection[str], runs: list[StoredRun]) -> set[str]:
        """A stray's files are not among those that its run's journal names."""
        unnamed = not_needed(paths, (run.state for run in runs))
        needs = each(self.folder, lambda run: Sparing(run.folder).needed_by_strays(unnamed, run.state), runs)
        return unnamed.difference(*needs)

    def why_needs_are_unknown(self, found: Survey) -> str | None:
        if is_link(shared := self.folder / "shared"):
            return f"{in_words(shared)}, which other runs may use"
        unknown = [*found.unreadable, *filter(is_half_copied, found.vacant), *broken_links(self.folder / "runs")]
        return f"{unknown[0].name} cannot be read, and may need them" if unknown else None

    def offer_file(self, path: str) -> Location:
        return self.folder / f"{path}.json"

    def _offer(self, path: str) -> Offer | None:
        with contextlib.suppress(MissingFileError, InvalidFileError, NewerFormatError):
            return Offer.parse(self.offer_file(path).read(), path)
        return None


def not_needed(paths: Collection[str], states: Iterable[RunState]) -> set[str]:
    named, writing = set[str](), set[tuple[int, str | None]]()
    for state in states:
        named.update(state.borrowed)
        if state.status == "running" and state.attempts:
            writing.add((state.attempt, state.attempts[-1].mark))
    return {path for path in paths if path not in named and author_of(path) not in writing}
