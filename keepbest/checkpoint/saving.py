"""Saving: copy the state aside and return, while a thread writes and commits it."""

import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from queue import SimpleQueue
from typing import Any

import torch
from pydantic import ValidationError

from keepbest.checkpoint.dedup import Borrow
from keepbest.checkpoint.files import CheckpointFiles, Outline, Unchanged, Written, shareable_digest
from keepbest.checkpoint.items import Captured, capture, kind_of, refuse_unreadable
from keepbest.checkpoint.pieces import Stage, cut, my_pieces
from keepbest.distributed.peers import Peers
from keepbest.errors import InputError
from keepbest.store.location import Location
from keepbest.store.manifest import Manifest
from keepbest.store.names import attempt_tag, step_folder
from keepbest.store.records import Saved
from keepbest.store.runs import StoredCheckpoint, read_run


class Saver:
    """One attempt's saves, one at a time. Every rank makes one, and makes the same calls.

    Rank 0 alone has a `commit`, which is called once all ranks' files are durable.
    A call may be interrupted anywhere: its step is then committed whole or not at all, and saving can go on.
    """

    def __init__(
        self,
        run: Location,
        attempt: int,
        commit: Callable[[Manifest, str], Saved] | None,
        peers: Peers | None = None,
        *,
        background: bool = True,
        tag: str | None = None,
        borrow: Borrow | None = None,
    ) -> None:
        """`tag` goes into the files' names. By default it is the one that the run's journal gives this attempt.

        With `borrow`, the first save uses the experiment's pool. Weights that rest only later may change again.
        """
        self._borrow = borrow
        self._run, self._attempt, self._commit = run, attempt, commit
        self._peers = (peers or Peers()).for_another_thread()
        self._stage = Stage() if background else None
        self._tag = tag or self._peers.on_first(lambda: _tag_of(run, attempt))
        self._thread = Background("keepbest-save")
        self._error: BaseException | None = None
        self._known = Unchanged()
        self._saves: Counter[int] = Counter()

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

    def expect_unchanged(self, digests: set[str]) -> None:
        self._known.seen |= digests

    def save(self, step: int, items: Mapping[str, Any], /, **facts: Any) -> None:
        """`facts` are further fields of the manifest. Raises what the save before this one raised."""
        self.wait()
        captured = capture(items)
        refuse_empty(captured)
        refuse_unreadable(captured)
        draft = self._draft(step, facts)
        # Now, and not in the thread: a tensor may be resized as soon as this returns.
        outlines = {name: Outline.of(item) for name, item in captured.items()}
        pieces = my_pieces(captured, self._peers.rank, self._peers.size)
        # No file is ever rewritten, even when a step is saved twice.
        tag = self._tag + (f"-{self._saves[step]}" if self._saves[step] else "")
        self._saves[step] += 1
        files, self._borrow = CheckpointFiles(self._run, step, tag, outlines, self._peers, self._borrow), None
        written: list[Written | BaseException] = []

        def write() -> None:
            try:
                written.append(files.write(pieces, self._known))
            except BaseException as error:
                written.append(error)

        def commit() -> None:
            self._finish(draft, f"{step_folder(step)}/manifest.{tag}.json", written[0])

        if self._stage is not None:
            self._stage.copy(pieces)
            self._thread.submit(write, commit)
            return
        # The thread reads live tensors. Only a caller who has waited until they are written has left them unchanged.
        self._thread.submit(write)
        self._thread.drain()
        self._thread.submit(commit)
        self.wait()

    def wait(self) -> None:
        """Block until the save in flight is committed, and raise its error if it has one."""
        self._thread.drain()
        self.raise_if_failed()

    def close(self) -> None:
        """`wait`, for the last time. The thread ends, and the copy of the state is given back."""
        self._thread.close()
        self._stage = None
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        if (error := self._error) is not None:
            self._error = None
            raise error

    def _draft(self, step: int, facts: Mapping[str, Any]) -> Manifest:
        try:
            return Manifest(
                step=step, attempt=self._attempt, time=0, workers=self._peers.size, **{"items": {}, **facts}
            )
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            raise InputError(f"Cannot save step {step} with {where}={first['input']!r:.80}. {first['msg']}.") from None

    def _finish(self, draft: Manifest, path: str, written: Written | BaseException) -> None:
        try:
            if isinstance(written, BaseException):
                raise written
            items, known = written
            # A commit that fails may have arrived, and pruned shared files that only the save before it used.
            self._known = Unchanged(known.seen, {d: at for d, at in self._known.shared.items() if d in known.shared})
            manifest = draft.but(time=time.time(), items=items | draft.items)
            self._peers.each(lambda: self._commit and self._commit(manifest, path))
            self._known = known
        except BaseException as error:
            self._error = error


def frozen_digests(items: Iterable[object]) -> set[str]:
    """The digests of this rank's part of the parameters that take no gradient."""
    parameters = (one for item in items if isinstance(item, torch.nn.Module) for one in item.parameters())
    frozen = (one for one in parameters if not (one.requires_grad or one.is_meta or torch.nn.parameter.is_lazy(one)))
    pieces = (piece for one in frozen if one.layout == torch.strided for piece in cut("", "", one))
    return {digest for piece in pieces if (digest := shareable_digest(piece, "module"))}


def _tag_of(run: Location, attempt: int) -> str:
    stored = read_run(run)
    marks = {found.number: found.mark for found in stored.state.attempts} if stored else {}
    return attempt_tag(attempt, marks.get(attempt))


def refuse_empty(captured: Mapping[str, Captured]) -> None:
    names = [name for name, item in captured.items() if item.kind not in ("loop", "files")]
    if not any(captured[name].tensors for name in names):
        found = f"its items ({', '.join(names)}) hold no tensors" if names else "there are no items"
        raise InputError(
            f"Refusing to save an empty checkpoint: {found}. "
            "In a recipe, make the model an attribute in setup: self.model = run.prepare(...)."
        )


Work = Callable[[], object]


class Background:
    """A thread that does one piece of work after another, for a caller who may be interrupted anywhere.

    A future that Ctrl-C makes its caller lose is never waited for, and an interrupt inside `threading`'s conditions can
    leave them locked. Here the caller keeps no record and holds no lock: each step is one call of a `SimpleQueue`.
    """

    def __init__(self, name: str) -> None:
        self._queue: SimpleQueue[Work | None] = SimpleQueue()
        weakref.finalize(self, self._queue.put, None).atexit = False
        self._thread = threading.Thread(target=_serve, args=(self._queue,), name=name, daemon=True)
        self._thread.start()

    def submit(self, *steps: Work) -> None:
        """An interrupt leaves all of the steps queued, or none. A step must not raise."""
        self._queue.put(lambda: [step() for step in steps])

    def drain(self) -> None:
        """Wait for all that has been submitted."""
        if self._thread.is_alive() and not sys.is_finalizing():  # By then the thread no longer runs.
            done: SimpleQueue[None] = SimpleQueue()
            self._queue.put(lambda: done.put(None))
            done.get()

    def close(self) -> None:
        """Wait for all that has been submitted, and end the thread."""
        self._queue.put(None)
        if not sys.is_finalizing():
            self._thread.join()


def _serve(queue: SimpleQueue[Work | None]) -> None:
    while (work := queue.get()) is not None:
        work()
        del work  # The work may hold the last reference to the saver, and to much memory.
