"""`keepbest diff`: what differs between two runs, as they were at two checkpoints."""

import difflib
from dataclasses import dataclass
from typing import Any

from keepbest.store import resolution
from keepbest.store.differences import differences
from keepbest.store.evaluations import evaluations_of
from keepbest.store.finding import find_runs, is_pattern
from keepbest.store.location import Location
from keepbest.store.records import Start, opened_path, stored_path
from keepbest.store.references import Reference, parse_reference
from keepbest.store.runs import StoredCheckpoint, StoredRun, json_numbers

_MOST_LINES = 2000


@dataclass(frozen=True)
class _Side:
    run: StoredRun
    checkpoint: StoredCheckpoint | None  # A run that failed early has none, and is the one that people ask about.

    @property
    def start(self) -> Start:
        return self.checkpoint.start if self.checkpoint else self.run.start

    def config(self) -> dict[str, Any]:
        settled = {
            "params": self.checkpoint.params if self.checkpoint else self.run.state.params,
            "seed": self.start.seed,
        }
        watched = (
            {} if self.start.config else {"checkpoint": {"metric": self.run.state.metric, "mode": self.run.state.mode}}
        )
        return {
            key: value
            for key, value in (self.start.config | settled | watched).items()
            if key not in ("run", "storage")
        }

    def files(self) -> dict[str, tuple[str, str]]:
        """The checksum of each, and where the run keeps it."""
        code, opened = self.start.code, self.checkpoint.manifest.opened if self.checkpoint else {}
        sources = {path: (digest, stored_path(code, path)) for path, digest in code.files.items()} if code else {}
        return sources | {path: (file.checksum, opened_path(path, file.checksum)) for path, file in opened.items()}

    def origin(self) -> dict[str, Any]:
        code, git = self.start.code, self.start.git or {}
        installed = {f"{code.module} (installed)": code.digest} if code and not code.files else {}
        return installed | {"git commit": git.get("commit"), "uncommitted changes": git.get("dirty")}

    def data(self) -> dict[str, Any]:
        sample = self.checkpoint.training_data if self.checkpoint else self.run.state.training_data
        return {
            "train": sample and {"examples": sample.length, "digest": sample.digest},
            "val": self.checkpoint and self.checkpoint.saved.data,
            "snapshot": self.start.snapshot,
            "parent": self.start.parent and self.start.parent.uri,
        } | {found.record.split: found.record.data for found in self._evaluations() if found.record.split != "val"}

    def metrics(self) -> dict[str, float | None]:
        evaluated = {name: value for found in self._evaluations() for name, value in found.record.metrics.items()}
        return json_numbers(evaluated | self.checkpoint.saved.metrics) if self.checkpoint else {}

    def _evaluations(self) -> list[Any]:
        return evaluations_of(self.run, self.checkpoint.saved.id) if self.checkpoint else []


def diff(first: str, second: str, storage: Location) -> dict[str, Any]:
    """Each part holds `a` and `b` by key, where they differ."""
    a, b = _side(first, storage), _side(second, storage)
    ours, theirs = a.files(), b.files()
    changed = sorted(path for path in ours | theirs if ours.get(path, [""])[0] != theirs.get(path, [""])[0])
    code = {
        path: {
            "a": ours.get(path, [None])[0],
            "b": theirs.get(path, [None])[0],
            "diff": _patch(path, _text(a, path), _text(b, path)),
        }
        for path in changed
    }
    return {
        "a": str(a.checkpoint or a.run),
        "b": str(b.checkpoint or b.run),
        "config": _pairs(a.config(), b.config()),
        "code": _pairs(a.origin(), b.origin()) | code,
        "packages": _pairs(a.start.packages, b.start.packages),
        "data": _pairs(a.data(), b.data()),
        "metrics": _pairs(a.metrics(), b.metrics()),
    }


def _side(ref: str, storage: Location) -> _Side:
    reference = parse_reference(ref)
    if isinstance(reference, Reference) and "@" not in ref and not is_pattern(reference.runs):
        (run,) = find_runs(storage, reference.experiment, reference.runs)
        return _Side(run, run.best or run.latest)
    checkpoint = resolution.resolve(ref, storage.uri).checkpoint
    return _Side(checkpoint.run, checkpoint)


def _pairs(a: dict[str, Any], b: dict[str, Any]) -> dict[str, Any]:
    return {key: {"a": found.then, "b": found.now} for key, found in differences(a, b).items()}


def _text(side: _Side, path: str) -> bytes | None:
    return (side.run.folder / side.files()[path][1]).read_if_present() if path in side.files() else b""


def _patch(path: str, a: bytes | None, b: bytes | None) -> str:
    if a is None or b is None:
        return f"{path} is private, so only its checksum is kept."
    ours, theirs = (data.decode(errors="replace").splitlines() for data in (a, b))
    if b"\0" in a + b or len(ours) + len(theirs) > 20 * _MOST_LINES:
        return f"{len(a):,} bytes, and {len(b):,}"
    lines = list(difflib.unified_diff(ours, theirs, f"a/{path}", f"b/{path}", lineterm=""))
    return "\n".join(
        lines[:_MOST_LINES] + [f"and {len(lines) - _MOST_LINES:,} more lines"] * (len(lines) > _MOST_LINES)
    )
