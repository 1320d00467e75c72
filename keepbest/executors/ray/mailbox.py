"""The actor through which a driver hands work to workers that are already inside `fit`. It imports no torch."""

import asyncio
import contextlib
from typing import Any


class Mailbox:
    """Pieces of work are numbered from 0. They and their outcomes are references or bytes, and are never opened."""

    def __init__(self) -> None:
        self._work: dict[int, Any] = {}
        self._outcomes: dict[int, Any] = {}
        self._taken = self._paused = False
        self._changed = asyncio.Condition()

    async def post(self, number: int, work: Any) -> None:
        async with self._changed:
            self._work, self._outcomes = {number: work}, {}
            self._changed.notify_all()

    async def take(self, number: int) -> Any:
        async with self._changed:
            await self._changed.wait_for(lambda: any(posted >= number for posted in self._work))
            self._taken = True
            return next(iter(self._work.values()))

    async def was_taken(self) -> bool:
        return self._taken

    async def pause(self) -> None:
        async with self._changed:
            self._paused = True
            self._changed.notify_all()

    async def until_paused(self) -> None:
        async with self._changed:
            await self._changed.wait_for(lambda: self._paused)

    async def report(self, rank: int, outcome: Any) -> None:
        async with self._changed:
            self._outcomes[rank] = outcome
            self._changed.notify_all()

    async def outcomes(self, number: int, known: int, seconds: float) -> dict[int, Any] | None:
        """By rank, once there are more than `known`. None if the time runs out first.

        This call may overtake the one that posts its work, and must not answer with the work before.
        """
        async with self._changed:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._changed.wait_for(lambda: number in self._work and len(self._outcomes) > known)
                return dict(self._outcomes)
        return None
