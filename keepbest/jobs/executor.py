"""What a job asks of whatever runs it."""

import abc
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from keepbest.config.schema import Resources
from keepbest.errors import HungError, StoppedError, WorkerLostError
from keepbest.recipe.context import WorkerContext
from keepbest.recipe.importing import UsersCode
from keepbest.recipe.source import Bundle
from keepbest.system.stopping import Stops

log = logging.getLogger(__name__)

T = TypeVar("T")
Work = Callable[[UsersCode, WorkerContext], T]  # It is pickled, so it is a function of a module, or a partial of one.


@dataclass(frozen=True)
class RayData:
    """The splits that a recipe's `ray_dataset` is to be asked for."""

    params: Mapping[str, Any]
    splits: Sequence[str]
    batch_size: int
    for_training: bool = False


class Executor(abc.ABC):
    """Runs a function on every worker, and gives back rank 0's result or the first real failure."""

    keeps_workers = False  # Whether they are other processes, which stay from one piece of work to the next.

    def __init__(self, stops: Stops | None = None) -> None:
        self.stops = stops or Stops()
        #: Whether the present work saves and returns on `WorkerContext.pause`, and whether it has been asked to.
        self.may_grow = self.is_growing = False
        #: The URI of the run that the present work writes, and its claim's token.
        self.claim: tuple[str, str] | None = None
        #: Once it is set, by any thread, it is passed on as `WorkerContext.pause`.
        self.pause = threading.Event()
        self.purpose = ""  # For messages, where a job has two groups of workers.
        self._codes: list[UsersCode] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._codes:
            self._codes.pop().close()

    def code(self, bundle: Bundle) -> UsersCode:
        """For the job's own checks. It is imported again only once it has run, as some code cannot be twice."""
        for code in self._codes:
            if code.bundle == bundle and not code.has_run:
                return code
        self._codes.append(UsersCode(bundle))
        return self._codes[-1]

    @abc.abstractmethod
    def check(self, resources: Resources, beside: Resources | None = None) -> None:
        """Refuse what is known to be impossible, before anything starts. `beside` is wanted at the same time."""

    @abc.abstractmethod
    def renew(self) -> None:
        """Have the next work done by new processes, which inherit nothing from any earlier work."""

    def side_by_side(
        self, resources: Resources, wanted: int | None, most: int
    ) -> tuple[list["Executor"], dict[str, Any]]:
        """Executors that can work at the same time, this one first; and the resources that must change for that."""
        if (wanted or 1) > 1:
            log.info("In this process, trials run one after another.")
        return [self], {}

    @abc.abstractmethod
    def beside(self) -> "Executor":
        """One for another thread, with workers and `stops` of its own. Ask before this one's work begins."""

    def try_without_workers(self, work: Work[T], code: UsersCode, resources: Resources) -> T | None:
        """The result of one process, where that saves starting the workers. Otherwise None."""
        return None

    def warm_up(self, code: UsersCode, resources: Resources) -> None:
        """Wait until there are workers, so that a lack of room is no piece of work's failure."""
        if self.keeps_workers:
            self.run(_nothing, code, resources)

    def run(
        self,
        work: Work[T],
        code: UsersCode,
        resources: Resources,
        rows: RayData | None = None,
        is_paused: Callable[[T], bool] | None = None,
    ) -> T:
        """Again after a lost worker, as often as `retries` allows. A mistake of the recipe is not repeated.

        Work that has an `is_paused` for its result may be paused, and is then run again on more workers.
        """
        used, self.may_grow = 0, is_paused is not None
        while True:
            self.is_growing = False
            try:
                result = self._attempt(work, code, resources, rows)
            except WorkerLostError as error:
                if self.stops.since is not None:
                    raise StoppedError("Stopped.") from None
                # A flow makes an event of a message that names a run which hung.
                facts = {"hung": self.claim[0]} if self.claim and isinstance(error, HungError) else {}
                if (used := used + 1) > resources.retries:
                    if facts:
                        log.warning("%s", error, extra=facts)
                    raise WorkerLostError(f"{error} No retries are left (retries: {resources.retries}).") from None
                again = f"Starting the {self.purpose}workers again: retry {used} of {resources.retries}."
                log.warning("%s %s", error, again, extra=facts)
            else:
                if not (self.is_growing and is_paused and is_paused(result)) or self.stops.since is not None:
                    return result

    @abc.abstractmethod
    def _attempt(self, work: Work[T], code: UsersCode, resources: Resources, rows: RayData | None) -> T: ...


def _nothing(code: UsersCode, context: WorkerContext) -> None:
    return None
