"""The grammar of references: `experiment[/run][@selector]`, or a checkpoint's URI."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

from keepbest.errors import InputError
from keepbest.store.finding import is_pattern
from keepbest.store.location import Location, absolute_uri
from keepbest.store.names import check_name
from keepbest.store.records import Mode

_FORMS = (
    "Write EXPERIMENT@best, EXPERIMENT/RUN@latest, EXPERIMENT/RUN@step=N, "
    "EXPERIMENT@best:METRIC:min or :max, EXPERIMENT@ALIAS, or a checkpoint's URI."
)


@dataclass(frozen=True)
class Reference:
    experiment: str
    runs: str = "*"
    kind: Literal["best", "latest", "step", "alias"] = "best"
    metric: str | None = None
    mode: Mode | None = None
    step: int | None = None
    alias: str | None = None
    id_prefix: str | None = None  # Chooses among the saves of one step.


@dataclass(frozen=True)
class Address:
    """A checkpoint named by its URI."""

    run: Location
    step: int
    id_prefix: str | None = None


def parse_reference(text: str, base: Path | None = None) -> Reference | Address:
    text = text.strip()
    if found := re.fullmatch(r"(?:(.+)/)?checkpoints/step-(\d{1,18})(?:-([0-9a-f]{8,32}))?/*", text):
        return Address(Location(absolute_uri(found[1] or ".", base)), int(found[2]), found[3])
    if "://" in text or text.startswith(("/", "./", "../", "~")):
        raise InputError(
            f'"{text[:300]}" is not a checkpoint\'s URI, which ends like runs/NAME/checkpoints/step-00000120. '
            "To choose within a store, give EXPERIMENT@best and name the store with --storage."
        )
    scope, at, selector = text.partition("@")
    experiment, slash, runs = scope.partition("/")
    check_name(experiment, "an experiment")
    if slash:
        check_name(re.sub(r"[*?\[\]!]", "x", runs), "a run")
    runs = runs or "*"
    if not at or selector == "best":
        return Reference(experiment, runs)
    if selector == "latest":
        return Reference(experiment, runs, "latest")
    if found := re.fullmatch(r"best:(.+):(min|max)", selector):
        return Reference(experiment, runs, metric=found[1], mode=cast(Mode, found[2]))
    if selector.startswith("best:"):
        metric = selector.split(":")[1] or "METRIC"
        raise InputError(f'"{text}" needs a direction: write {scope}@best:{metric}:min or {scope}@best:{metric}:max.')
    if found := re.fullmatch(r"step=(\d{1,18})(?:-([0-9a-f]{8,32}))?", selector):
        if is_pattern(runs):
            raise InputError(f'"{text}" needs one run, since steps repeat: write {experiment}/RUN@{selector}.')
        return Reference(experiment, runs, "step", step=int(found[1]), id_prefix=found[2])
    if not slash and re.fullmatch(r"[A-Za-z][\w-]*", selector):
        return Reference(experiment, kind="alias", alias=selector)
    if selector == "all" or selector.startswith("top="):
        raise InputError(f'"{text[:300]}" names several checkpoints, which only evaluate and average take. {_FORMS}')
    raise InputError(f'"{text[:300]}" is not a reference. {_FORMS}')
