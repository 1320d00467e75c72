"""`gc` as a workload: killed while it removes old runs, and at work beside a live one."""

import itertools
import time

from benchmarks.chaos.blows import kill_now
from benchmarks.chaos.commands import Command, wait_for
from benchmarks.chaos.rounds import Round
from benchmarks.chaos.verdicts import require
from keepbest.store.finding import survey
from keepbest.store.names import is_temporary
from keepbest.store.pins import pin
from keepbest.store.runs import StoredRun, read_run
from keepbest.store.upkeep.labels import label
from tests.support.stores import adapted, own_run, promote

_OLD = "old"


class Collector:
    """Fills a second experiment with runs that `gc --keep-runs 1` must remove, and with some that it must spare."""

    def __init__(self, round_: Round) -> None:
        self._round, self._folder, self._numbers = round_, round_.storage / _OLD, itertools.count()
        self._seconds = {"planning": 0.1, "removing": 0.01 if round_.storage.is_local else 0.1}
        losses = {"best": 0.1, "tagged": 0.5, "pinned": 0.5, "aliased": 0.5}
        self._spared = {name: self._write(name, loss) for name, loss in losses.items()}
        label(self._spared["tagged"], {"keep": "true"}, None)
        pin(self._spared["pinned"].checkpoints, "reader:chaos", time.time() + 3600)
        promote(self._spared["aliased"].latest)
        self._newest = self._write("newest", 0.9)

    def kill(self, round_: Round) -> None:
        self._top_up()
        self._collect_and_kill("gc")
        round_.arena.census.check(20)
        self._audit()

    def beside_training(self, round_: Round) -> None:
        """It starts with the trainer, so it races the resume for what the last one left. Or else it meets its saves."""
        self._top_up()
        self._alias_the_latest()
        trainer = round_.start()
        if round_.dice.random() < 0.5:
            round_.aim.at_training(trainer)
        if round_.dice.random() < 0.5:
            self._collect().expect(0)
        else:
            self._collect_and_kill("gc beside a live run")
        if round_.wants_kills:
            kill_now(round_, trainer)
        else:
            trainer.expect(0)
            round_.settle(trainer)
        self._audit()

    def finish(self) -> None:
        """The next `gc` must finish what the killed ones began."""
        self._collect().expect(0)
        self._audit(thorough=True)
        runs, wanted = survey(self._folder / "runs").runs, {*self._spared, self._newest.name}
        needed = {path for run in runs for one in run.checkpoints for path in one.manifest.files}
        left = [
            path
            for path in self._paths()
            if (path.startswith("runs/") and path.split("/")[1] not in wanted)
            or (path.startswith("shared/") and path.removesuffix(".json") not in needed)
        ]
        require(not left, f"gc has left in {self._folder}: {sorted(left)}")

    def _collect(self) -> Command:
        return self._round.collect("--keep-runs", "1")

    def _collect_and_kill(self, victim: str) -> None:
        """Mostly after its first change to the store, since planning takes far longer than removing."""
        before, dice = self._paths(), self._round.dice
        command, moment = self._collect(), "planning" if dice.random() < 0.2 else "removing"
        if moment == "removing":
            wait_for(lambda: command.has_ended or self._paths() != before, "gc to remove something")
            self._seconds["planning"] = time.monotonic() - command.began
        time.sleep(dice.uniform(0, self._seconds[moment]))
        was_alive = command.kill()
        self._seconds[moment] *= 0.7 if command.output else 1.2  # It reports once it is done.
        if was_alive:
            moment = "reporting" if command.output else "planning" if self._paths() == before else "removing"
            self._round.count_kill(victim, moment)

    def _write(self, name: str, loss: float, base: int = 0) -> StoredRun:
        run: StoredRun = own_run(self._round.storage.uri, f"{_OLD}/{name}", loss, model=adapted(base=base))
        return run

    def _top_up(self) -> None:
        """Some share their frozen weights with the runs that stay, and some have their own."""
        if len(survey(self._folder / "runs").runs) <= len(self._spared) + 1:
            for number in itertools.islice(self._numbers, 2):
                self._newest = self._write(f"junk-{number}", 0.9, base=number % 2 * number)

    def _alias_the_latest(self) -> None:
        """Once. Retention would soon remove it otherwise."""
        for ledger in self._round.ledgers.values():
            if not ledger.held and (run := read_run(ledger.folder)) and run.latest:
                promote(run.latest)
                ledger.audit()
                ledger.held.add(run.latest.saved.id)

    def _paths(self) -> set[str]:
        return {path for path in self._folder.walk() if not is_temporary(path)}

    def _audit(self, *, thorough: bool = False) -> None:
        """A run that is still listed has all its files."""
        runs, present = {run.name: run for run in survey(self._folder / "runs").runs}, self._paths()
        for before in (*self._spared.values(), self._newest):
            now = runs.get(before.name)
            require(now and now.state.checkpoints == before.state.checkpoints, f"gc has removed {before.folder}")
        for checkpoint in (one for run in runs.values() for one in run.checkpoints):
            files = checkpoint.manifest.files.items()
            missing = {path if file.pooled else f"runs/{checkpoint.run.name}/{path}" for path, file in files} - present
            require(not missing, f"{checkpoint} in {self._folder} has lost {sorted(missing)}")
            problems = checkpoint.verify() if thorough else []
            require(not problems, " ".join(problems))
        self._round.audit(thorough=thorough)
