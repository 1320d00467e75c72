"""Refusing to continue a run under other settings than it was trained with."""

from collections.abc import Iterator, Mapping
from typing import Any

from keepbest.errors import InputError
from keepbest.store.runs import StoredRun


def differences(then: Any, now: Any, key: str) -> Iterator[str]:
    if isinstance(then, Mapping) and isinstance(now, Mapping):
        for name in dict.fromkeys([*then, *now]):
            yield from differences(then.get(name), now.get(name), f"{key}.{name}".lstrip("."))
    elif then != now:
        yield f"{key}: {then!r:.200} then, {now!r:.200} now"


def refuse_differences(run: StoredRun, lines: list[str]) -> None:
    if lines:
        raise InputError(
            f"{run} exists, and was trained with other settings:\n"
            + "\n".join(f"  {line}" for line in lines)
            + "\nPut them back to continue it, or choose another run name; "
            + f"init_from={run}@latest starts from its weights."
        )
