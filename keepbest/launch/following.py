"""A Ray Job's output, to its end. The connection that carries it may break, or die without a word."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from keepbest.system.logs import chatter

OUTAGE_SECONDS = 120
_QUIET_SECONDS = 60  # Ray's log stream has no pings, so after this long a silence it is opened anew.
_POLL_SECONDS = 1.0


class Follower:
    """The log always streams from its start, so after a new connection what was seen is skipped."""

    def __init__(self, client: Any, job: str, give_line: Callable[[str], None]) -> None:
        self._client, self._job, self._give_line = client, job, give_line
        self._seen, self._partial = 0, ""
        self._failing_since: float | None = None

    def follow(self) -> str:
        """Returns how the job ended, in words."""
        while True:
            try:
                try:
                    asyncio.run(self._tail())
                except Exception as error:  # Its status alone says whether the cluster is there.
                    chatter(f"The job's log was cut: {error!r}\n")
                info, self._failing_since = self._client.get_job_info(self._job), None
                if info.status.is_terminal():
                    self._take(self._client.get_job_logs(self._job), 0)
                    return f"ended as {info.status}: {(info.message or '').partition(chr(10))[0][:300]}"
            except Exception as error:  # Ray raises plain and unrelated types.
                chatter(f"No answer from the cluster: {error!r}\n")
                self._failing_since = self._failing_since or time.monotonic()
                if time.monotonic() - self._failing_since > OUTAGE_SECONDS:
                    return f"could not be reached for {OUTAGE_SECONDS} seconds"
            time.sleep(_POLL_SECONDS)

    async def _tail(self) -> None:
        position = 0
        async with asyncio.timeout(_QUIET_SECONDS) as patience:
            async for text in self._client.tail_job_logs(self._job):
                patience.reschedule(asyncio.get_running_loop().time() + _QUIET_SECONDS)
                self._take(text, position)
                position += len(text)

    def _take(self, text: str, position: int) -> None:
        *lines, self._partial = (self._partial + text[max(self._seen - position, 0) :]).split("\n")
        self._seen = max(self._seen, position + len(text))
        for line in lines:
            self._give_line(line + "\n")
