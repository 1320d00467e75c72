"""`train` then `evaluate` as whole commands, beside the same job glued by hand."""

from pathlib import Path

from benchmarks.measuring import medians, report, timed
from keepbest.executors.ray.embedded import loopback_environment
from tests.support.commands import REPOSITORY, command

GLUED = Path(__file__).parent / "glued/digits.py"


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
