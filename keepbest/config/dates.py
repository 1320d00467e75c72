"""`as_of`, the time that a job's data is cut at."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from datetime import UTC, date, datetime, timedelta
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator

from keepbest.errors import InputError
from keepbest.store.records import shown

PLACEHOLDER = "{as_of}"


class _Clock(NamedTuple):
    time: datetime
    is_scheduled: bool


_clock: ContextVar[_Clock | None] = ContextVar("clock", default=None)


def parse(given: Any) -> datetime | Literal["now"]:
    """A date means its first moment, and a time with no zone is in UTC."""
    text = given.isoformat() if isinstance(given, date) else str(given).strip()
    if text.lower() == "now":
        return "now"
    try:
        time = datetime.fromisoformat(text)
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise ValueError("should be now, a date such as 2026-03-06, or a time such as 2026-03-06T02:00") from None


AsOf = Annotated[datetime | Literal["now"], BeforeValidator(parse)]


@contextlib.contextmanager
def standing_at(time: datetime, *, is_scheduled: bool) -> Iterator[None]:
    """Within it `now` does not move, so that a flow's parts and retries agree on it. An outer block's time holds."""
    outer = _clock.get() or _Clock(datetime.fromtimestamp(int(time.timestamp()), UTC), False)
    token = _clock.set(_Clock(outer.time, outer.is_scheduled or is_scheduled))
    try:
        yield
    finally:
        _clock.reset(token)


def now() -> datetime:
    return clock.time if (clock := _clock.get()) else datetime.now(UTC).replace(microsecond=0)


def is_scheduled() -> bool:
    """Whether a schedule has started this job, which is then dated unasked."""
    return bool((clock := _clock.get()) and clock.is_scheduled)


def resolved(given: datetime | Literal["now"] | None) -> datetime | None:
    if not isinstance(given, datetime):
        return now() if given or is_scheduled() else None
    if given > now() + timedelta(days=1):  # A day allows for somebody's own date being ahead of UTC's.
        raise InputError(
            f"as_of is {shown(given)}, which is in the future, so no run would count as newer until then. "
            "Give a date that has come."
        )
    return given


def filled_in(name: str, as_of: datetime) -> str:
    return name.replace(PLACEHOLDER, as_of.date().isoformat())


def stamp(as_of: datetime) -> str:
    """For what a schedule makes under a name with no placeholder. It may come round more often than daily."""
    return f"{as_of:%Y-%m-%d-%H%M%S}"
