"""A thread that keeps showing that its process lives, for a claim, a pin or a lease."""

import logging
import threading
from collections.abc import Callable

from keepbest.errors import KeepbestError

log = logging.getLogger(__name__)


class Heartbeat:
    """Calls `beat` every `seconds` until stopped. The first beat is the caller's, who wants to hear if it fails."""

    def __init__(self, name: str, seconds: float, beat: Callable[[], object]) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, args=(seconds, beat), name=name, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Waits for a beat that is under way, which could otherwise write again what the caller deletes next."""
        self._stopped.set()
        self._thread.join()

    def _keep_beating(self, seconds: float, beat: Callable[[], object]) -> None:
        while not self._stopped.wait(seconds):
            try:
                beat()
            except KeepbestError as error:  # A lease outlasts several beats, so a short outage costs nothing.
                log.debug("Missed a heartbeat: %s", error)
