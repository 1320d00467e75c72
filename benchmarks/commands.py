"""Whole commands: `train` then `evaluate` beside the same job glued by hand, and `--inline`."""

import subprocess
from collections.abc import Callable
from pathlib import Path

from benchmarks.measuring import medians, report, timed
from keepbest.executors.ray.embedded import loopback_environment
from tests.support.commands import REPOSITORY, command

GLUED = Path(__file__).parent / "glued/digits.py"
RELEASE = "39bf7499da0be7625b3a53963743e268b0535fdd"


def whole_commands(folder: Path) -> None:
    """Both have their databases already. The peer's only settings are those that keep it on this machine."""
    offline = loopback_environment(folder)

    def succeed(*arguments: object, **options: object) -> None:
        outcome = command(*arguments, cwd=folder, **options)
        assert outcome.status == 0, outcome.err

    def ours() -> None:
        succeed("train", REPOSITORY / "configs/digits.yaml", "epochs=10", "checkpoint.every_epochs=1")
        succeed("evaluate", "digits@best", "--force")

    def glued() -> None:
        for verb in ("train", "evaluate"):
            succeed(GLUED, verb, program="python", PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS=120, **offline)

    found = medians({"ours": lambda: timed(ours), "glued": lambda: timed(glued)}, 1)
    report("train then evaluate", found["ours"], found["glued"], "glued by hand", 0.7)


def inline(folder: Path) -> None:
    """The released command has its databases already."""
    (released := folder / "released").mkdir()
    archive = subprocess.run(["git", "archive", RELEASE], cwd=REPOSITORY, capture_output=True, check=True).stdout
    subprocess.run(["tar", "x"], cwd=released, input=archive, check=True)
    assert command("init", folder / "mine").status == 0
    recipe = (folder / "mine/recipe.py").read_text()
    (folder / "mine/misshapen.py").write_text(recipe.replace("nn.Linear(64,", "nn.Linear(63,"))

    def python(*arguments: object, status: int = 0, **environment: object) -> Callable[[], float]:
        def run() -> None:
            outcome = command(*arguments, program="python", cwd=folder / "mine", **environment)
            assert outcome.status == status and (not status or "shapes" in outcome.err), outcome.err

        return lambda: timed(run)

    train = ("-m", "keepbest", "train", "config.yaml", "workers=1")
    contenders = {
        "inline": python(*train, "--inline"),
        "flow": python(*train),
        "released": python(*train, PYTHONPATH=released, KEEPBEST_HOME=folder / "released-home"),
        "error": python(*train, "recipe=misshapen.py:Digits", "--inline", status=1),
        "imports": python("-c", "import torch, torch._dynamo"),
    }
    found = medians(contenders, 3)
    report("train --inline", found["inline"], found["released"], "the first release's train", 0.3)
    report("train", found["flow"], found["released"], "the first release's train", None)
    report("a shape error, inline", found["error"], found["imports"], "importing torch and torch._dynamo", 1.5)
