"""What grows with use, at its usual size and at ten times that; and a year of nightly runs."""

import contextlib
import random
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch

import keepbest
from benchmarks.measuring import extra_memory, report, take_turns, timed
from keepbest.results.charts import learning_curve
from keepbest.store.finding import find_runs
from keepbest.store.journal import RunJournal
from keepbest.store.location import Location
from keepbest.store.upkeep.gc import Policy, plan_collection
from tests.support.commands import command
from tests.support.projects import Project
from tests.support.stores import bytes_in, own_run, promote, write_run


def journal(folder: Path) -> None:
    sizes, seconds, model = {}, {}, torch.nn.Linear(2, 2)
    for saves in (200, 2000):
        began = time.perf_counter()
        with keepbest.open_run(f"toy/{saves}", storage=folder, metric="val_loss", mode="min", keep_last=None) as run:
            for step in range(saves):
                run.save(step, {"val_loss": 0.5}, model=model)
        sizes[saves], seconds[saves] = bytes_in(f"{run.uri}/journal") / 1e6, time.perf_counter() - began
    report("the journal of 2,000 kept saves", sizes[2000], sizes[200], "of 200", 12, "MB")
    report("2,000 kept saves", seconds[2000], seconds[200], "200", None)


def listing(folder: Path) -> None:
    state = write_run(folder, "model", [0.3, 0.2, 0.1]).state.but(params={f"setting_{n}": n for n in range(20)})
    (journal := RunJournal(Location(f"{folder}/one"))).start_afresh("copy", state, 0)
    entry = journal.file(0).read()
    for count in (400, 4000):
        for number in range(count):
            run = Location(f"{folder}/of-{count}/runs/{number}")
            (run / "journal/9999999999.json").replace(entry)
            (run / state.checkpoints[-1].manifest).replace(b"")  # All that is asked is whether it is there.
    found = take_turns(
        {name: lambda name=name: _timed_command("ls", name, "--storage", folder) for name in ("of-400", "of-4000")}, 3
    )
    found.report("ls of 4,000 runs", "of-4000", "of-400", 10)


def many_metrics(folder: Path) -> None:
    """MLflow's client is a stand-in that takes everything at once, so that the figure is keepbest's own."""
    from keepbest.tracking.mlflow.runs import RunMirror

    found = {}
    for steps in (1000, 10_000):
        with keepbest.open_run(f"toy/{steps}", storage=folder) as run:
            for step in range(steps):
                run.log(step, dict(zip(map(str, range(500)), torch.rand(500).tolist(), strict=True)))
                if step % 100 == 99:
                    run.save(step, model=torch.nn.Linear(2, 2))
        (stored,) = find_runs(Location(str(folder)), "toy", str(steps))
        mirror = RunMirror(mock.Mock(log_metrics=lambda *_: None), stored.folder)
        mirror.mlflow_run = mock.Mock()

        def follow_and_draw(mirror: RunMirror = mirror, stored=stored) -> None:
            mirror._log_curves(stored, listing=True)
            learning_curve(stored, None)

        found[steps] = bytes_in((stored.folder / "curves").uri) / 1e6, extra_memory(follow_and_draw) / 1e6
    report("500 metrics over 10,000 steps, stored", found[10_000][0], found[1000][0], "1,000", 10.5, "MB")
    print(f"extra memory to follow and draw them: {found[10_000][1]:.0f} MB; 1,000 steps: {found[1000][1]:.0f} MB")


def printing(folder: Path) -> None:
    project, found = Project(folder / "project", folder / "store"), {}
    for lines in (0, 20_000, 200_000):
        recipe = project.add(f"""
    def train_step(self, batch):
        for line in range({lines // 20}): print("a line of the usual length, with a loss of", line / 7)
        return super().train_step(batch)
""")
        _timed_command(
            "train", project.config, f"recipe={project.folder / recipe}", f"run={lines}", "--storage", project.storage
        )
        found[lines] = time.time() - project.run(str(lines)).state.ended
    print(
        "from the end of training to that of the command: "
        + "; ".join(f"{n:,} lines: {s:.1f} s" for n, s in found.items())
    )


def shared_base(folder: Path) -> None:
    base = torch.nn.Linear(8660, 8660).requires_grad_(False)
    for number in range(10):
        own_run(folder, f"toy/{number}", 0.2, 0.1, model=torch.nn.Sequential(base, torch.nn.Linear(8660, 16)))
    report("ten runs on one frozen base", bytes_in(folder) / 1e6, base.weight.nbytes / 1e6, "the base", 1.1, "MB")


def year(folder: Path) -> None:
    """Each night trains a head on a frozen base. About one in twelve is promoted, and gc runs once a week."""
    chance, base = random.Random(0), torch.nn.Linear(1600, 1600).requires_grad_(False)
    policy, most = Policy.parse("30d", 10), 0
    for night in range(365):
        model = torch.nn.Sequential(base, torch.nn.Linear(1600, 160))
        with _days_ago(365 - night):
            for name in ("tidy", "untidy"):
                run = own_run(folder / name, f"toy/night-{night}", *(chance.random() for _ in range(6)), model=model)
                if night % 12 == 0:
                    promote(run.best)
            most = max(most, bytes_in(folder / "tidy"))
            if night % 7 == 6:
                plan_collection(Location(str(folder / "tidy")), None, policy).carry_out()
    limit = base.weight.nbytes + (30 + 7 + 6 + 1) * 5 * 1.05 * model[1].weight.nbytes
    report("the store at its largest", most / 1e6, limit / 1e6, "the base and 44 runs of 5 checkpoints", 1, "MB")
    for name in ("tidy", "untidy"):
        commands = {"ls": ("ls", "toy"), "@best": ("resolve", "toy@best")}
        found = take_turns(
            {
                key: lambda words=words, name=name: _timed_command(*words, "--storage", folder / name)
                for key, words in commands.items()
            },
            3,
        )
        runs = len(keepbest.runs("toy", folder / name))
        print(
            f"{name}: {runs} runs, {bytes_in(folder / name) / 1e6:.0f} MB; "
            f"ls {found.median('ls'):.2f} s, @best {found.median('@best'):.2f} s (target 2)"
        )


@contextlib.contextmanager
def _days_ago(days: int) -> Iterator[None]:
    with mock.patch("time.time", lambda now=time.time: now() - days * 86400):
        yield


def _timed_command(*words: object) -> float:
    def run() -> None:
        outcome = command(*words)
        assert outcome.status == 0, outcome.err

    return timed(run)
