"""`keepbest du`: what takes the room. A file with several names counts once."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from keepbest.store.backends.base import Listed
from keepbest.store.finding import experiments, find_runs, is_pattern, no_such_experiment
from keepbest.store.location import Location
from keepbest.store.names import check_name, is_of_a_run

KINDS = ("checkpoints", "shared", "evaluations", "curves", "media", "journal", "code", "other")


def usage(storage: Location, scope: str | None) -> dict[str, Any]:
    """`parts` are a store's experiments, an experiment's runs, or a run's steps."""
    experiment, _, pattern = (scope or "").rstrip("/").partition("/")
    more: dict[str, Any] = {}
    if not experiment:
        found = [
            (name, kind, file) for name in experiments(storage) for _, kind, file in _of_experiment(storage / name)
        ]
    elif not pattern:
        if not (found := list(_of_experiment(storage / check_name(experiment, "an experiment")))):
            raise no_such_experiment(storage, experiment)
    else:
        runs = find_runs(storage, experiment, pattern)
        pooled = {path for run in runs for path in run.state.borrowed}
        pool = [file for file in (storage / experiment / "shared").files() if f"shared/{file.path}" in pooled]
        more["shared_with_experiment"], linked = sum(file.size for file in pool), {file.identity for file in pool}
        found = [
            (run.name if is_pattern(pattern) else _step_of(file.path), _kind_of(file.path), file)
            for run in runs
            for file in run.folder.files()
            if file.identity is None or file.identity not in linked
        ]
    return (
        {"uri": (storage / f"{experiment}/runs/{pattern}" if pattern else storage / experiment).uri.rstrip("/")}
        | _summed(found)
        | more
    )


def _of_experiment(folder: Location) -> Iterator[tuple[str, str, Listed]]:
    for file in sorted(folder.files(), key=lambda file: not file.path.startswith("shared/")):
        top, _, rest = file.path.partition("/")
        run, _, path = rest.partition("/")
        if top == "runs" and path:
            yield run, _kind_of(path), file
        else:
            yield (
                {"shared": "(shared weights)", "aliases": "(aliases)", "ranking": "(ranking)"}.get(top, "(other)"),
                {"shared": "shared", "aliases": "journal", "ranking": "journal"}.get(top, "other"),
                file,
            )


def _kind_of(path: str) -> str:
    top = path.partition("/")[0].replace("starts", "code").replace("scores", "curves")
    return top if top in KINDS and is_of_a_run(path) else "other"


def _step_of(path: str) -> str:
    return (
        f"step {int(path.split('/')[1][5:])}" if _kind_of(path) == "checkpoints" and "/step-" in path else "(the run)"
    )


def _summed(found: Iterable[tuple[str, str, Listed]]) -> dict[str, Any]:
    parts, seen, files = defaultdict[str, Counter[str]](Counter), set[object](), 0
    for part, kind, file in found:
        if file.identity is None or file.identity not in seen:
            parts[part][kind] += file.size
            seen.add(file.identity)
            files += 1
    total = sum(parts.values(), Counter[str]())
    rows = [{"name": name, "bytes": kinds.total(), "kinds": _kinds(kinds)} for name, kinds in parts.items()]
    return {
        "bytes": total.total(),
        "files": files,
        "kinds": _kinds(total),
        "parts": sorted(rows, key=lambda row: -row["bytes"]),
    }


def _kinds(sizes: Counter[str]) -> dict[str, int]:
    return {kind: sizes[kind] for kind in KINDS}
