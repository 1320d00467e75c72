"""How a run's settings differ from those that it was trained with: in words, and as a refusal."""

from collections.abc import Mapping, Sequence
from typing import Any

from keepbest.errors import InputError, shortened
from keepbest.store.records import Difference
from keepbest.store.runs import StoredRun
from keepbest.system.secrets import alike


def differences(then: Any, now: Any, key: str = "") -> dict[str, Difference]:
    if not (isinstance(then, Mapping) and isinstance(now, Mapping)):
        return {} if alike(then, now) else {key: Difference(then=then, now=now)}
    parts = (differences(then.get(name), now.get(name), f"{key}.{name}".lstrip(".")) for name in {**then, **now})
    return {path: found for part in parts for path, found in part.items()}


def in_lines(what: Mapping[str, Difference]) -> list[str]:
    return [f"{key}: {_shown(found.then, 200)} then, {_shown(found.now, 200)} now" for key, found in what.items()]


def in_brief(what: Mapping[str, Difference]) -> str:
    return ", ".join(
        key if key in ("code", "data") else f"{key} from {_shown(found.then, 60)} to {_shown(found.now, 60)}"
        for key, found in what.items()
    )


def _shown(value: Any, width: int) -> str:
    return shortened(repr(value), width)


def accepting(keys: Sequence[str]) -> str:
    """The override."""
    return f"accept={','.join(dict.fromkeys(keys))}"


def refuse_differences(run: StoredRun, lines: list[str], advice: str = "") -> None:
    if lines:
        raise InputError(
            f"{run} exists, and was trained with other settings:\n"
            + "\n".join(f"  {line}" for line in lines)
            + "\nPut them back to continue it, or choose another run name; "
            + f"init_from={run}@latest starts from its weights.{advice}"
        )
