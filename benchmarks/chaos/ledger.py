"""The check that nothing is lost: every checkpoint that a run ever committed, against what it holds now."""

from benchmarks.chaos.verdicts import require
from benchmarks.chaos.workloads import KEEP_BEST, KEEP_LAST, METRIC
from keepbest.store.journal import Entry, RunJournal
from keepbest.store.location import Location
from keepbest.store.names import attempt_of, is_manifest, step_folder
from keepbest.store.records import RunState, Saved
from keepbest.store.runs import StoredCheckpoint, StoredRun


class Ledger:
    """Of one run. It applies the retention rule by itself, and not through keepbest's code for it."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.committed: dict[str, Saved] = {}
        self.held: set[str] = set()  # The ids that a pin or an alias protects.
        self.has_moved = False  # Whether the last audit found new entries.
        self._last: Entry[RunState] | None = None
        self._files: dict[str, set[str]] = {}  # Of the checkpoints that have been verified.
        self._unlisted: set[str] = set()

    @property
    def run(self) -> StoredRun | None:
        return StoredRun(self.folder, self._last.state) if self._last else None

    def audit(self, *, thorough: bool = False) -> None:
        """While nothing writes. A checkpoint is read when it is first seen; later, its files are only looked for."""
        self._follow_journal()
        if (run := self.run) is None or not (self.has_moved or thorough):
            return
        require(not run.state.damaged, f"{run} has marked a checkpoint as damaged: {run.state.damaged}")
        present = {path for path in self.folder.walk() if path.startswith(("checkpoints/", "shared/"))}
        for checkpoint in run.checkpoints:
            self._check_whole(checkpoint, present, thorough)
        self._unlisted = present.difference(*(self._files[saved.id] for saved in run.state.checkpoints))

    def moment(self) -> str:
        """What its writer was doing when it died, going by the files that the last audit found."""
        if self._last is None or self._last.event in ("claim", "attempt"):
            return "start-up"
        state = self._last.state
        left = {path for path in self._unlisted if path.startswith("checkpoints/")}
        if any(attempt_of(path) < state.attempt for path in left):
            return "clearing up after the last"
        ahead = {path for path in left if path.rpartition("/")[0] > step_folder(state.step)}
        if left - ahead:
            return "pruning"
        if ahead:
            return "a commit" if any(map(is_manifest, ahead)) else "a save"
        return "steps" if state.status == "running" and state.step != state.total_steps else "a run's end"

    def _follow_journal(self) -> None:
        journal, self.has_moved = RunJournal(self.folder), False
        if self._last and not self.committed and not journal.stands(self._last):
            self._last = None  # A claim that never trained is taken back.
        require(not self._last or journal.stands(self._last), f"the journal of {self.folder} has lost an entry")
        for entry in journal.after(self._last):
            before, state = self._last.state.step if self._last else 0, entry.state
            require(state.step >= before, f"the saved step of {self.folder} went back from {before} to {state.step}")
            self.committed |= {saved.id: saved for saved in state.checkpoints}
            lost = sorted(self.committed[one].step for one in self._due() - {saved.id for saved in state.checkpoints})
            require(not lost, f"{self.folder} lost the checkpoints of steps {lost} in entry {entry.number}")
            self._last, self.has_moved = entry, True

    def _due(self) -> set[str]:
        by_step = {saved.step: saved for saved in self.committed.values()}
        scored = {saved.step: saved for saved in self.committed.values() if METRIC in saved.metrics}
        best = sorted(scored.values(), key=lambda saved: (saved.metrics[METRIC], saved.step))[:KEEP_BEST]
        last = [by_step[step] for step in sorted(by_step)[-KEEP_LAST:]]
        return {saved.id for saved in (*best, *last)} | self.held

    def _check_whole(self, checkpoint: StoredCheckpoint, present: set[str], thorough: bool) -> None:
        saved = checkpoint.saved
        if thorough or saved.id not in self._files:
            problems = checkpoint.verify()
            require(not problems, " ".join(problems))
            self._files[saved.id] = {saved.manifest, *checkpoint.manifest.files}
        missing = {path for path in self._files[saved.id] - present if path.startswith("checkpoints/")}
        require(not missing, f"{checkpoint} has lost {sorted(missing)}")
