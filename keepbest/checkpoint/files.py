"""Writing one checkpoint's files. Every rank takes part, and rank 0 describes the result."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from urllib.parse import quote

import torch

from keepbest.checkpoint import layout
from keepbest.checkpoint.dedup import Borrow, borrowed
from keepbest.checkpoint.items import Captured
from keepbest.checkpoint.layout import DTYPE_NAMES, safetensors_header
from keepbest.checkpoint.pieces import RANK_0_KINDS, Piece
from keepbest.distributed.peers import Peers
from keepbest.errors import DivergedError
from keepbest.store.documents import checksum
from keepbest.store.location import Location
from keepbest.store.manifest import File, Index, Item, Part, Slice, TensorEntry
from keepbest.store.names import step_folder
from keepbest.store.pool import Offer, Pool

PARALLEL_FILES = 4
_SHAREABLE_BYTES = 16 * 2**10


@dataclass(frozen=True)
class Outline:
    """An item without its data: what the background needs once training has moved on."""

    item: Captured
    tensors: dict[str, tuple[torch.dtype, torch.Size]]

    @classmethod
    def of(cls, item: Captured) -> "Outline":
        return cls(replace(item, tensors={}), {key: (t.dtype, t.shape) for key, t in item.tensors.items()})


@dataclass
class Unchanged:
    """What is known of the weights' content before a save, by the digest of each piece."""

    seen: set[str] = field(default_factory=set)  # Met again, such a piece goes to the run's shared folder.
    shared: dict[str, tuple[Slice, File]] = field(default_factory=dict)  # Already there.

    @classmethod
    def of(cls, indexes: Iterable[Index], files: Mapping[str, File]) -> "Unchanged":
        known = cls()
        for entry in (entry for index in indexes for part in index.parts for entry in part.tensors.values()):
            for stored in entry.slices:
                if stored.digest:
                    known.seen.add(stored.digest)
                    if stored.file.startswith("shared/"):
                        known.shared[stored.digest] = (stored, files[stored.file])
        return known


Written = tuple[dict[str, Item], Unchanged]


@dataclass
class _Report:
    """One rank's report."""

    slices: dict[tuple[str, str], list[Slice]] = field(default_factory=lambda: defaultdict(list))
    files: dict[str, File] = field(default_factory=dict)


def shareable_digest(piece: Piece, kind: str) -> str | None:
    worthwhile = kind == "files" or (kind == "module" and piece.size >= _SHAREABLE_BYTES)
    return checksum(piece.chunks()) if worthwhile else None


class CheckpointFiles:
    def __init__(
        self, run: Location, step: int, tag: str, outlines: Mapping[str, Outline], peers: Peers, borrow: Borrow | None
    ) -> None:
        """With `borrow`, which only rank 0 calls, what is unchanged goes to the experiment's pool or comes from it."""
        self._run, self._step, self._tag, self._outlines, self._peers = run, step, tag, outlines, peers
        self._borrow = borrow

    def write(self, pieces: Sequence[Piece], known: Unchanged) -> Written:
        """Returns, on every rank, the manifest's items and what the next save may share."""
        self._peers.together(lambda: self._refuse_nan(pieces))
        per_rank = self._items_that_differ(pieces)
        if self._peers.rank:
            pieces = [p for p in pieces if p.item in per_rank or self._outlines[p.item].item.kind in RANK_0_KINDS]
        digested = [(piece, shareable_digest(piece, self._outlines[piece.item].item.kind)) for piece in pieces]
        if self._borrow is not None:
            wanted = {digest: piece.size for piece, digest in digested if digest}
            known = replace(known, shared=known.shared | borrowed(self._run, wanted, self._borrow, self._peers))
        reports = self._peers.together(lambda: self._write_tensors(digested, known))
        outlines = self._peers.gather({name: self._outlines[name] for name in per_rank})
        files = {path: file for report in reports for path, file in report.files.items()}
        indexes = {
            name: Index(
                parts=tuple(_part(name, mine[name], [report]) for mine, report in zip(outlines, reports, strict=True))
                if name in per_rank
                else (_part(name, outline, reports),)
            )
            for name, outline in self._outlines.items()
        }
        return self._peers.on_first(lambda: self._write_indexes(indexes, files)), Unchanged.of(indexes.values(), files)

    def _refuse_nan(self, pieces: Sequence[Piece]) -> None:
        for piece in pieces:
            if piece.is_parameter and piece.has_nan():
                raise DivergedError(f"{piece.item}.{piece.key} holds NaN at step {self._step}, and was not saved.")

    def _items_that_differ(self, pieces: Sequence[Piece]) -> set[str]:
        if self._peers.size == 1:
            return set()
        mine = {
            name: checksum(
                [json.dumps(outline.item.state).encode()]
                + [chunk for piece in pieces if piece.item == name for chunk in piece.chunks()]
            )
            for name, outline in self._outlines.items()
            if outline.item.kind not in RANK_0_KINDS
        }
        everyone = self._peers.gather(mine)
        return {name for name in mine if any(other.get(name) != mine[name] for other in everyone)}

    def _write_tensors(self, pieces: Sequence[tuple[Piece, str | None]], known: Unchanged) -> _Report:
        written = _Report()
        groups: dict[tuple[str, bool], list[tuple[Piece, str | None]]] = defaultdict(list)
        for piece, digest in pieces:
            kind = self._outlines[piece.item].item.kind
            if digest in known.shared:
                stored, written.files[known.shared[digest][0].file] = known.shared[digest]
                written.slices[piece.item, piece.key].append(stored.but(start=piece.start, stop=piece.stop))
            else:
                groups[piece.item, kind == "files" or digest in known.seen].append((piece, digest))
        files = [
            (self._tensor_path(item, shared, number), batch)
            for (item, shared), group in groups.items()
            for number, batch in enumerate(_batches(group))
        ]
        with ThreadPoolExecutor(PARALLEL_FILES) as pool:
            results = list(pool.map(lambda file: self._write_file(*file), files))
        for (path, batch), (written.files[path], offsets) in zip(files, results, strict=True):
            for (piece, digest), offset in zip(batch, offsets, strict=True):
                stored = Slice(file=path, offset=offset, start=piece.start, stop=piece.stop, digest=digest)
                written.slices[piece.item, piece.key].append(stored)
        return written

    def _write_file(self, path: str, batch: Sequence[tuple[Piece, str | None]]) -> tuple[File, list[int]]:
        header, offsets = safetensors_header(
            [
                (p.key, p.dtype, p.whole_shape)
                if p.whole_shape is not None
                else (f"{p.key}[{p.start}:{p.stop}]", p.dtype, (p.stop - p.start,))
                for p, _ in batch
            ]
        )
        chunks: list[bytes | memoryview] = [header, *(chunk for piece, _ in batch for chunk in piece.chunks())]
        pooled = self._borrow is not None and path.startswith("shared/")
        file = File(size=sum(map(len, chunks)), checksum=checksum(chunks), pooled=pooled)
        if pooled:
            where = {str(digest): offset for (_, digest), offset in zip(batch, offsets, strict=True)}
            Pool.of_run(self._run).add(path, Offer(file=file, offsets=where), chunks, self._run)
        else:
            (self._run / path).write(chunks)
        return file, offsets

    def _write_indexes(self, indexes: Mapping[str, Index], files: Mapping[str, File]) -> dict[str, Item]:
        def write(name: str) -> Item:
            index, path = indexes[name], f"{step_folder(self._step)}/{file_name(name)}.{self._tag}.index.json"
            data = index.to_bytes()
            (self._run / path).write([data])
            used = {found.file for part in index.parts for entry in part.tensors.values() for found in entry.slices}
            listed = {path: File(size=len(data), checksum=checksum([data]))} | {p: files[p] for p in sorted(used)}
            return Item(kind=self._outlines[name].item.kind, per_rank=len(index.parts) > 1, index=path, files=listed)

        with ThreadPoolExecutor(PARALLEL_FILES) as pool:
            return dict(zip(indexes, pool.map(write, indexes), strict=True))

    def _tensor_path(self, item: str, shared: bool, number: int) -> str:
        stem = f"{file_name(item)}.{self._tag}"
        stem = f"shared/{stem}.s{self._step}" if shared else f"{step_folder(self._step)}/{stem}"
        return f"{stem}.r{self._peers.rank}-{number:03d}.safetensors"


def file_name(item: str) -> str:
    """Distinct even where file names ignore case, as `G` and `g` must be."""
    plain = quote(item, safe="").replace(".", "_").replace("%", "")[:80]
    return plain if plain == item.lower() else f"{plain}-{checksum([item.encode()])[:4]}"


def _batches(group: list[tuple[Piece, str | None]]) -> Iterator[list[tuple[Piece, str | None]]]:
    """Files of bounded size. Wider dtypes go first in each, which keeps every tensor aligned."""
    batch: list[tuple[Piece, str | None]] = []
    size = 0
    for entry in sorted(group, key=lambda entry: -entry[0].dtype.itemsize):
        if batch and size + entry[0].size > layout.FILE_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(entry)
        size += entry[0].size
    yield batch


def _part(name: str, outline: Outline, reports: Sequence[_Report]) -> Part:
    def slices(key: str) -> tuple[Slice, ...]:
        found = (stored for report in reports for stored in report.slices.get((name, key), ()))
        return tuple(sorted(found, key=lambda stored: stored.start))

    tensors = {
        key: TensorEntry.model_construct(dtype=DTYPE_NAMES[dtype], shape=tuple(shape), slices=slices(key))
        for key, (dtype, shape) in outline.tensors.items()
    }
    return Part(state=outline.item.state, tensors=tensors, rebound=outline.item.rebound)
