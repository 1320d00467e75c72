"""A training run as Prefect artifacts, kept up to date by following its journal."""

import contextlib
import logging
import re
import time
from collections.abc import Callable, Iterator
from typing import Any
from uuid import UUID

from prefect import artifacts
from prefect.client.orchestration import get_client
from prefect.exceptions import PrefectHTTPStatusError
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

from keepbest.errors import KeepbestError
from keepbest.results.charts import learning_curve
from keepbest.store.documents import checksum
from keepbest.store.finding import survey
from keepbest.store.journal import RunJournal
from keepbest.store.leaderboards import Preference
from keepbest.store.location import Location
from keepbest.store.resolution import preference_among
from keepbest.store.runs import StoredCheckpoint, StoredRun, json_numbers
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


def record_uri(key: str, checkpoint: StoredCheckpoint, title: str) -> Any:
    """A table of one row, since a table's data is JSON that programs can read."""
    saved = checkpoint.saved
    row = {"uri": checkpoint.uri, "step": saved.step, **json_numbers(saved.metrics), "id": saved.id}
    return artifacts.create_table_artifact(
        [row], key=key, description=f"{markdown.text(title)}: {markdown.code(checkpoint.uri)}"
    )


def record_link(label: str, url: str) -> None:
    artifacts.create_markdown_artifact(markdown.link(label, url), description=markdown.text(label))


def record_image(image: str | None, key: str, description: str) -> None:
    if image:
        artifacts.create_image_artifact(image, key=key, description=markdown.text(description))


def delete_artifact(artifact: UUID) -> None:
    """On SQLite, Prefect refuses this while anything else is written, and its own retry waits for two seconds."""
    with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}), get_client(sync_client=True) as client:
        for _ in range(20):
            with contextlib.suppress(PrefectHTTPStatusError):
                return client.delete_artifact(artifact)
            time.sleep(0.1)
        client.delete_artifact(artifact)


class _Bar:
    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._id: UUID | None = None

    def record(self, done: int, total: int | None) -> None:
        percent = min(100.0, 100 * done / total) if total else 0.0
        description = f"{self._unit} {done}" + (f" of {total}" if total else "")
        if self._id is None:
            self._id = artifacts.create_progress_artifact(percent, description=description)  # type: ignore[assignment]
        else:
            artifacts.update_progress_artifact(self._id, percent, description)


class LiveSweep(logging.Handler):
    """Call `update` often. `on_end` is given the URI of each trial that ends or pauses."""

    def __init__(self, on_end: Callable[[str], None]) -> None:
        super().__init__()
        self._on_end, self._bar = on_end, _Bar("Trial")
        self._count = self._recorded = (0, 0)

    def emit(self, record: logging.LogRecord) -> None:
        if update := getattr(record, "progress", None):
            self._count = update.done, update.total
            if update.ended:
                self._on_end(update.ended)

    def update(self) -> None:
        if self._count != self._recorded:
            self._recorded = self._count
            with best_effort():
                self._bar.record(*self._count)


class LiveArtifacts(logging.Handler):
    """Call `update` often; it asks the store only for the journal's next entry."""

    def __init__(self, folder: Location) -> None:
        super().__init__()
        self._folder, self._journal = folder, RunJournal(folder)
        self._last = self._journal.newest()
        self._recorded: dict[str, str] = {}
        self._shown: dict[str, UUID] = {}
        self._others: list[StoredRun] | None = None
        self._preference: Preference | None = None
        self._bar = _Bar("Step")
        self._progress: logs.Progress | None = None
        self._due = {"journal": 0.0, "progress": 0.0, "latest": 0.0}

    def emit(self, record: logging.LogRecord) -> None:
        self._progress = getattr(record, "progress", self._progress)

    def update(self) -> None:
        with best_effort():
            if self._is_due("journal", 0.5 if self._folder.is_local else 2):
                for entry in self._journal.after(self._last):
                    if entry.event in ("commit", "score"):
                        run = StoredRun(self._folder, entry.state)
                        self._record_uris(run, latest=self._is_due("latest", 30))
                    self._last = entry
            if self._progress and self._is_due("progress", 3):
                self._bar.record(self._progress.done, self._progress.total)

    def finish(self, run: StoredRun) -> None:
        with best_effort():
            self._others = None
            self._record_uris(run, latest=True)
            self._bar.record(run.state.step, run.state.total_steps)

    def _is_due(self, what: str, interval: float) -> bool:
        due = time.monotonic() >= self._due[what]
        if due:
            self._due[what] = time.monotonic() + interval
        return due

    def _record_uris(self, run: StoredRun, *, latest: bool) -> None:
        if self._others is None:
            self._others = [other for other in survey(run.folder.parent).runs if other.name != run.name]
            self._preference = preference_among([*self._others, run])
        overall = rank_runs([*self._others, run], self._preference)
        for key, checkpoint, title in [
            (artifact_key("best", run.experiment, run.name), run.best, f"{run}@best"),
            (artifact_key("best", run.experiment), overall and overall.entries[0], f"{run.experiment}@best"),
            (artifact_key("latest", run.experiment, run.name), run.latest if latest else None, f"{run}@latest"),
        ]:
            if checkpoint and self._recorded.get(key) != checkpoint.saved.id:
                outdated, self._shown[key] = self._shown.get(key), record_uri(key, checkpoint, title)
                self._recorded[key] = checkpoint.saved.id
                if outdated:  # Or the flow run's page would have a card for each.
                    delete_artifact(outdated)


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
        image = learning_curve(run, best.saved.step if best else None)
        record_image(image, artifact_key("curve", run.experiment, run.name), f"Learning curve of {run}")
