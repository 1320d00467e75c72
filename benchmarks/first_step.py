"""From a command to a job's first step, on the servers of `keepbest up`, beside the same job inline."""

import functools
import time
from pathlib import Path

from benchmarks.commands import servers
from benchmarks.measuring import take_turns
from tests.support.commands import command
from tests.support.ports import Ports

_TIMED = """
import time
from pathlib import Path

from recipe import Digits


class Timed(Digits):
    def train_step(self, batch):
        if not Path({file!r}).exists():
            Path({file!r}).write_text(repr(time.time()))
        return super().train_step(batch)
"""


def first_step(folder: Path) -> None:
    """The project is the one that `init` writes, with its two workers."""
    project, stamp = folder / "project", folder / "first-step"
    assert command("init", project).status == 0
    (project / "timed.py").write_text(_TIMED.format(file=str(stamp)))
    config = project / "config.yaml"
    config.write_text(
        config.read_text().replace("recipe.py:Digits", "timed.py:Timed").replace("epochs: 20", "epochs: 1")
    )

    def wait(*words: str, **options: object) -> float:
        stamp.unlink(missing_ok=True)
        began = time.time()
        outcome = command(*words, cwd=project, **options)
        assert outcome.status == 0, outcome.out + outcome.err
        return float(stamp.read_text()) - began

    train = functools.partial(wait, "train", "config.yaml")
    with Ports() as ports, servers(project, ports.take(), ports.take()) as addresses:
        deployed = ("deployment", "run", "train/project", "--watch", "--watch-interval", "2")
        found = take_turns(
            {
                "inline": lambda: train("--inline"),
                "train": train,
                "deployment": lambda: wait(*deployed, program="prefect", **addresses),
                "without up": lambda: train(KEEPBEST_HOME=folder / "other-home"),
            }
        )
    found.report("keepbest train beside up", "train", "inline", 2)
    found.report("prefect deployment run", "deployment", "inline", None)
    found.report("keepbest train with nothing running", "without up", "inline", None)
