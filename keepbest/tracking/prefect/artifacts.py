"""A training run as Prefect artifacts, kept up to date by following its journal."""

import base64
import contextlib
import logging
import re
import time
from collections.abc import Iterator
from typing import Any
from uuid import UUID

from prefect import artifacts

from keepbest.errors import KeepbestError
from keepbest.results.charts import learning_curve
from keepbest.store.documents import checksum
from keepbest.store.location import Location
from keepbest.store.runs import StoredCheckpoint, StoredRun, find_runs, json_numbers, run_journal
from keepbest.store.selection import rank_runs
from keepbest.system import logs
from keepbest.tracking import markdown

log = logging.getLogger(__name__)


def artifact_key(suffix: str, *names: str) -> str:
    """`digits-best`, `digits--first-best`. Keys allow few characters, so a name that had to change gets a hash."""

    def slug(name: str) -> str:
        plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
        return plain if plain == name else f"{plain}-{checksum([name.encode()])[:6]}".lstrip("-")

    return f"{'--'.join(map(slug, names))}-{suffix}"


@contextlib.contextmanager
def best_effort() -> Iterator[None]:
    """Artifacts are a view. A Prefect server that is restarting must not stop the job."""
    try:
        yield
    except Exception as error:
        logs.chatter(f"An artifact was not recorded: {error!r}\n")


def record_uri(key: str, checkpoint: StoredCheckpoint, title: str) -> None:
    """A table of one row, since a table's data is JSON that programs can read."""
    saved = checkpoint.saved
    row = {"uri": checkpoint.uri, "step": saved.step, **json_numbers(saved.metrics), "id": saved.id}
    artifacts.create_table_artifact(
        [row], key=key, description=f"{markdown.text(title)}: {markdown.code(checkpoint.uri)}"
    )


def record_link(label: str, url: str) -> None:
    artifacts.create_markdown_artifact(markdown.link(label, url), description=markdown.text(label))


class LiveArtifacts(logging.Handler):
    """Call `update` often; it asks the store only for the journal's next entry."""

    def __init__(self, folder: Location) -> None:
        super().__init__()
        self._folder, self._journal = folder, run_journal(folder)
        head = self._journal.newest()
        self._next = head.number + 1 if head else 0
        self._recorded: dict[str, str] = {}
        self._others: list[StoredRun] | None = None
        self._bar: UUID | None = None
        self._progress: logs.Progress | None = None
        self._due = {"journal": 0.0, "progress": 0.0, "latest": 0.0}

    def emit(self, record: logging.LogRecord) -> None:
        self._progress = getattr(record, "progress", self._progress)

    def update(self) -> None:
        with best_effort():
            if self._is_due("journal", 0.5 if self._folder.is_local else 2):
                for entry in self._journal.since(self._next):
                    if entry.event == "commit":
                        run = StoredRun(self._folder, entry.state)
                        self._record_uris(run, latest=self._is_due("latest", 30))
                    self._next = entry.number + 1
            if self._progress and self._is_due("progress", 3):
                self._record_progress(self._progress.done, self._progress.total)

    def finish(self, run: StoredRun) -> None:
        with best_effort():
            self._others = None
            self._record_uris(run, latest=True)
            self._record_progress(run.state.step, run.state.total_steps)

    def _is_due(self, what: str, interval: float) -> bool:
        due = time.monotonic() >= self._due[what]
        if due:
            self._due[what] = time.monotonic() + interval
        return due

    def _record_uris(self, run: StoredRun, *, latest: bool) -> None:
        if self._others is None:
            self._others = [other for other in find_runs(run.storage, run.experiment) if other.name != run.name]
        overall = rank_runs([*self._others, run])
        for key, checkpoint, title in [
            (artifact_key("best", run.experiment, run.name), run.best, f"{run}@best"),
            (artifact_key("best", run.experiment), overall and overall.entries[0], f"{run.experiment}@best"),
            (artifact_key("latest", run.experiment, run.name), run.latest if latest else None, f"{run}@latest"),
        ]:
            if checkpoint and self._recorded.get(key) != checkpoint.saved.id:
                record_uri(key, checkpoint, title)
                self._recorded[key] = checkpoint.saved.id

    def _record_progress(self, done: int, total: int | None) -> None:
        percent = min(100.0, 100 * done / total) if total else 0.0
        description = f"Step {done} of {total}" if total else f"Step {done}"
        if self._bar is None:
            self._bar = artifacts.create_progress_artifact(percent, description=description)  # type: ignore[assignment]
        else:
            artifacts.update_progress_artifact(self._bar, percent, description)


def record_summary(run: StoredRun) -> None:
    """The table of checkpoints, and the learning curve."""
    best = run.best
    rows: list[dict[str, Any]] = [
        {
            "step": checkpoint.saved.step,
            "epoch": checkpoint.saved.epoch,
            **json_numbers(checkpoint.saved.metrics),
            "best": "yes" if best and checkpoint.saved.id == best.saved.id else "",
            "uri": checkpoint.uri,
        }
        for checkpoint in run.checkpoints
    ]
    key = artifact_key("checkpoints", run.experiment, run.name)
    artifacts.create_table_artifact(rows, key=key, description=f"Checkpoints of {markdown.text(run)}")
    with contextlib.suppress(KeepbestError):
        if image := learning_curve(run.history(), best.saved.step if best else None, run.state.metric):
            artifacts.create_image_artifact(
                f"data:image/svg+xml;base64,{base64.b64encode(image.encode()).decode()}",
                key=artifact_key("curve", run.experiment, run.name),
                description=f"Learning curve of {markdown.text(run)}",
            )
