"""Saving: copy the state aside and return, while a thread writes and commits it."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from keepbest.errors import InputError
from keepbest.store.location import Location
from keepbest.store.manifest import Manifest
from keepbest.store.names import attempt_tag, step_folder
from keepbest.store.records import Saved
from keepbest.store.runs import StoredCheckpoint
from keepbest.tensors.items import Captured, capture, kind_of
from keepbest.tensors.peers import Peers
from keepbest.tensors.pieces import Piece, Stage, my_pieces
from keepbest.tensors.writing import CheckpointFiles, Outline, Unchanged, shareable_digest


class Saver:
    """One attempt's saves, one at a time. Every rank makes one, and makes the same calls.

    Rank 0 alone has a `commit`, which is called once all ranks' files are durable.
    """

    def __init__(
        self,
        run: Location,
        attempt: int,
        commit: Callable[[Manifest, str], Saved] | None,
        peers: Peers | None = None,
        *,
        background: bool = True,
    ) -> None:
        self._run, self._attempt, self._commit = run, attempt, commit
        self._peers = (peers or Peers()).for_another_thread()
        self._stage = Stage() if background else None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="keepbest-save")
        self._in_flight: Future[None] | None = None
        self._known = Unchanged()
        self._last_step, self._repeats = -1, 0

    def start_from(self, items: Mapping[str, Any], resumed: StoredCheckpoint | None = None) -> None:
        """Note the weights before training, so that those that never change are stored only once."""
        if resumed is not None:
            indexes = (
                resumed.index(n) for n, item in resumed.manifest.items.items() if item.kind in ("module", "files")
            )
            self._known = self._peers.on_first(lambda: Unchanged.of(indexes, resumed.manifest.files))
            return
        modules = capture({name: item for name, item in items.items() if kind_of(name, item) == "module"})
        mine = {shareable_digest(piece, "module") for piece in my_pieces(modules, self._peers.rank, self._peers.size)}
        self._known = Unchanged(seen={digest for found in self._peers.gather(mine) for digest in found if digest})

    def save(self, step: int, items: Mapping[str, Any], **facts: Any) -> None:
        """`facts` are further fields of the manifest. Raises what the save before this one raised."""
        self.wait()
        captured = capture(items)
        refuse_empty(captured)
        pieces = my_pieces(captured, self._peers.rank, self._peers.size)
        # No file is ever rewritten, even when a step is saved twice.
        self._last_step, self._repeats = step, self._repeats + 1 if step == self._last_step else 0
        tag = attempt_tag(self._attempt) + (f"-{self._repeats}" if self._repeats else "")
        if self._stage is not None:
            self._stage.copy(pieces)
        self._in_flight = self._thread.submit(self._write, step, tag, captured, pieces, facts)
        if self._stage is None:
            self.wait()

    def wait(self) -> None:
        """Block until the save in flight is committed, and raise its error if it has one."""
        in_flight, self._in_flight = self._in_flight, None
        if in_flight is not None:
            in_flight.result()

    def raise_if_failed(self) -> None:
        if self._in_flight is not None and self._in_flight.done():
            self.wait()

    def _write(
        self, step: int, tag: str, captured: Mapping[str, Captured], pieces: list[Piece], facts: Mapping[str, Any]
    ) -> None:
        outlines = {name: Outline.of(item) for name, item in captured.items()}
        items, known = CheckpointFiles(self._run, step, tag, outlines, self._peers).write(pieces, self._known)
        manifest = Manifest(
            step=step, attempt=self._attempt, time=time.time(), workers=self._peers.size, items=items, **facts
        )
        path = f"{step_folder(step)}/manifest.{tag}.json"
        self._peers.each(lambda: self._commit and self._commit(manifest, path))
        self._known = known


def refuse_empty(captured: Mapping[str, Captured]) -> None:
    names = [name for name, item in captured.items() if item.kind not in ("loop", "files")]
    if not any(captured[name].tensors for name in names):
        found = f"its items ({', '.join(names)}) hold no tensors" if names else "there are no items"
        raise InputError(
            f"Refusing to save an empty checkpoint: {found}. "
            "In a recipe, make the model an attribute in setup: self.model = run.prepare(...)."
        )
