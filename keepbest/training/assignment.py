"""What the workers of a training attempt are told, and what they report."""

from dataclasses import dataclass, field
from typing import Any, Literal

from keepbest.config.schema import Config
from keepbest.store.location import Location
from keepbest.store.records import Start


@dataclass(frozen=True)
class Assignment:
    """The workers' view of a job whose run has been claimed."""

    folder: Location
    token: str  # The owner's, for whom the workers write.
    config: Config  # With its parameters settled.
    start: Start
    pause_at: int | None = None  # Training stops at the first validation from this step on.
    is_detached: bool = False  # Other workers validate what these save.


@dataclass(frozen=True)
class Ending:
    outcome: Literal["finished", "stopped"]
    message: str = ""
    seconds: dict[str, Any] = field(default_factory=dict)
    advice: tuple[str, ...] = ()
    is_paused: bool = False  # Stopped as the assignment asked.
