"""Noticing a step that hangs. Every worker times its steps in a thread, and rank 0 judges for all of them."""

import contextlib
import json
import logging
import math
import threading
import time
import traceback
import uuid
from collections import defaultdict
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

import torch.distributed as dist

from keepbest.errors import HungError, listing
from keepbest.internals.dynamo import told_of_compiling
from keepbest.internals.python import frame_of, is_a_debuggers
from keepbest.recipe.context import WorkerContext

log = logging.getLogger(__name__)

_FLOOR_SECONDS, _TIMES_THE_LONGEST = 1800, 10
_EXCUSED_SECONDS = 7200  # A compiler or a cold data source may hang too.
_TICK_SECONDS = 1.0
_ANSWER_SECONDS = 5


class _Answer(NamedTuple):
    stack: str
    unexcused: float  # The seconds since this worker last did something that may take long.


class StepClock:
    """The loop only sets attributes here, so timing costs a step nothing. All ranks use it alike.

    Time is counted in the thread's own ticks, so none passes while the process is suspended or its machine sleeps.
    """

    def __init__(self, context: WorkerContext, given: float | None) -> None:
        self._context, self._given = context, given
        self._tick = min(_TICK_SECONDS, self._limit(0) / 5)
        self._step: int | None = None  # The one that is being timed.
        self._first: int | None = None
        self._excused_until = math.inf
        self._compiled_until = -math.inf
        self._asked = 0
        self._error: HungError | None = None
        self._over = threading.Event()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """For the thread that takes the steps. A collective."""
        peers = self._context.peers
        self._thread, self._key = threading.get_ident(), f"keepbest/stacks/{peers.share(uuid.uuid4().hex)}"
        watcher = threading.Thread(
            target=self._serve if peers.rank else self._judge, name="keepbest-steps", daemon=True
        )
        with told_of_compiling(self._compiling, self._compiled):
            watcher.start()
            try:
                yield
            finally:
                self._over.set()
                watcher.join()

    def begin(self, step: int, *, is_cold: bool) -> None:
        """Before its batch is fetched, which `is_cold` where that may have to fill a cache or start loaders."""
        self.raise_if_given_up()
        self._first = self._first or step
        self._step = step
        self._excused_until = math.inf if is_cold else min(self._excused_until, time.monotonic())

    def fetched(self) -> None:
        if self._step != self._first:
            self._excused_until = min(self._excused_until, time.monotonic())

    def rest(self) -> None:
        """What follows is no step, and may take any time."""
        self._step, self._excused_until = None, math.inf

    def raise_if_given_up(self) -> None:
        """A recipe may swallow the interruption, and what it makes of half a step must never be saved."""
        if self._error is not None:
            raise self._error

    def _compiling(self, _: object) -> None:
        self._compiled_until = math.inf

    def _compiled(self, _: object) -> None:
        self._compiled_until = time.monotonic()

    def _limit(self, longest: float) -> float:
        return self._given or max(_FLOOR_SECONDS, _TIMES_THE_LONGEST * longest)

    def _judge(self) -> None:
        timed, elapsed, longest, allowed, then = None, 0.0, 0.0, 0.0, time.monotonic()
        while not self._over.wait(self._tick):
            step, now = self._step, time.monotonic()
            elapsed, then = elapsed + min(now - then, 2 * self._tick), now
            if step != timed or step is None or self._is_in_a_debugger():
                longest = max(longest, elapsed) if timed and step != timed else longest
                timed, elapsed, allowed = step, 0, self._limit(longest)
            elif elapsed > allowed and step != self._first:  # The first may replay a stream, for any time.
                answers, limit = self._ask_everyone(), self._limit(longest)
                unexcused = min(answer.unexcused for answer in answers)
                if unexcused < limit and elapsed < _EXCUSED_SECONDS:
                    allowed = elapsed + limit - unexcused
                elif self._step == step and not self._is_in_a_debugger():
                    self._give_up(step, limit if unexcused >= limit else elapsed, answers)
                    return

    def _give_up(self, step: int, seconds: float, answers: list[_Answer]) -> None:
        ranks = defaultdict(list)
        for rank, answer in enumerate(answers):
            ranks[answer.stack].append(rank)
        stacks = (f"Worker{'s' * (len(some) > 1)} {listing(some, 64)}:\n{stack}" for stack, some in ranks.items())
        log.warning("Step %d does not end. This is where the workers are.\n%s", step, "\n".join(stacks))
        self._error = HungError(f"Step {step} hung: it took more than {seconds:.4g} seconds (timeouts.step_seconds).")
        self._context.abandon(self._error, self._over)

    def _ask_everyone(self) -> list[_Answer]:
        """Through the process group's store, since a collective would wait behind the one that hangs."""
        answers = {0: self._answer()}
        self._asked += 1
        size, key, deadline = self._context.peers.size, f"{self._key}/{self._asked}", time.monotonic() + _ANSWER_SECONDS
        if size > 1:
            with contextlib.suppress(RuntimeError):  # The store has gone with a worker.
                (store := _store()).set(key, "")
                while len(answers) < size and time.monotonic() < deadline and not self._over.wait(0.05):
                    for rank in (rank for rank in range(size) if rank not in answers):
                        if store.check([f"{key}/{rank}"]):
                            answers[rank] = _Answer(*json.loads(store.get(f"{key}/{rank}")))
        silent = _Answer("  No answer. It is frozen, or in native code that holds Python's lock.", math.inf)
        return [answers.get(rank, silent) for rank in range(size)]

    def _serve(self) -> None:
        seen = None
        with contextlib.suppress(RuntimeError):
            while not self._over.wait(self._tick):
                while seen == self._step and (store := _store()).check([key := f"{self._key}/{self._asked + 1}"]):
                    store.set(f"{key}/{self._context.peers.rank}", json.dumps(self._answer()))
                    self._asked += 1
                seen = self._step

    def _answer(self) -> _Answer:
        since = time.monotonic() - max(self._excused_until, self._compiled_until)
        frames = traceback.StackSummary.extract(self._frames())
        frames.reverse()
        return _Answer("".join(frames.format()).rstrip(), max(since, 0))

    def _frames(self) -> Iterator[tuple[FrameType, int]]:
        """Innermost first, as far as the recipe's `fit`."""
        for frame, line in traceback.walk_stack(frame_of(self._thread)):
            if frame.f_globals.get("__name__") == "keepbest.training.loop" and frame.f_code.co_name == "fit":
                return
            yield frame, line

    def _is_in_a_debugger(self) -> bool:
        return any(is_a_debuggers(frame) for frame, _ in self._frames())


def _store() -> dist.Store:  # type: ignore[name-defined]
    assert dist.group.WORLD is not None
    return dist.group.WORLD.get_group_store()
