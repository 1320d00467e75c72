"""Rank 0's slow business with the store while training goes on: what is logged, and the request to stop."""

import functools
import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Sequence

from keepbest.errors import KeepbestError
from keepbest.store.curves import Curves, Logged, write_segment
from keepbest.store.finding import each
from keepbest.store.liveness import stop_file
from keepbest.store.location import Location
from keepbest.store.media import Media, Unsaved, write_media
from keepbest.store.writer import AttemptWriter

log = logging.getLogger(__name__)

_BACKLOG_BYTES, _BACKLOG_FILES = 64 * 2**20, 1000


class CurveWriter:
    """What rank 0 has logged that is not in the store yet. Threads may share it."""

    def __init__(self, writer: AttemptWriter) -> None:
        self._writer = writer
        self._added: deque[Curves] = deque()
        self._unsaved: deque[Unsaved] = deque()
        self._unlisted: list[Media] = []
        self._unwritten: deque[Logged] = deque()
        self._number = 0
        self._writing = threading.RLock()

    def add(self, curves: Curves, media: Sequence[Unsaved] = ()) -> None:
        """A caller who logs faster than the store takes it waits here, so that memory stays bounded."""
        self._added.append(curves)
        self._unsaved += media
        waiting = list(self._unsaved) if media else []
        if len(waiting) > _BACKLOG_FILES or sum(getattr(one.content, "nbytes", 0) for one in waiting) > _BACKLOG_BYTES:
            self.write_media()

    def write_media(self) -> None:
        folder = self._writer.folder
        with self._writing:
            if waiting := list(self._unsaved):
                self._writer.check_not_removed()
                self._unlisted += each(folder, functools.partial(write_media, folder, self._writer.attempt), waiting)
                for _ in waiting:
                    self._unsaved.popleft()

    def write(self) -> None:
        writer = self._writer
        with self._writing:
            self.write_media()
            curves: Curves = defaultdict(list)
            for _ in range(len(self._added)):
                for name, points in self._added.popleft().items():
                    curves[name] += points
            if curves or self._unlisted:
                self._unwritten.append(Logged(curves, self._unlisted))
                self._unlisted = []
            while self._unwritten:  # A segment that failed is tried again as it was: it may have arrived.
                writer.check_not_removed()
                if write_segment(writer.folder, writer.state.id, writer.attempt, self._number, *self._unwritten[0]):
                    self._unwritten.popleft()
                self._number += 1


class Watcher(threading.Thread):
    """Looks for a stop marker, and writes the curves."""

    def __init__(self, run: Location, token: str, curves: CurveWriter) -> None:
        super().__init__(name="keepbest-watch", daemon=True)
        self.stop_requested = threading.Event()
        self._marker, self._curves = stop_file(run, token), curves
        self._done = threading.Event()

    def run(self) -> None:
        started = written = time.monotonic()
        while not self._done.wait(0.1 if self._marker.is_local else 1.0):
            try:
                # NFS remembers for a minute that a name is absent, unless its folder is read.
                if self._marker.is_local:
                    self._marker.parent.names()
                if self._marker.read_if_present() is not None:
                    self.stop_requested.set()
                self._curves.write_media()
                # Often at first, for whoever is watching; once a minute in the end, to keep files few.
                if time.monotonic() - written > min(max((written - started) / 20, 3), 60):
                    written = time.monotonic()
                    self._curves.write()
            except KeepbestError as error:
                log.debug("The store did not answer: %s", error)

    def close(self) -> None:
        self._done.set()
        self.join()
