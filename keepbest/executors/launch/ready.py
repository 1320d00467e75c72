"""Asking the process that `keepbest up` keeps ready for a driver, which is then a fork of it.

A fork must be what a new process would be. So a job gets one only if it has the same Python, limits and variables as
that process, and no imported file has changed. Otherwise the job starts a new process, as it does without `up`.
"""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keepbest.system import forks
from keepbest.system.home import home

# They differ between terminals and between flow runs, and no import reads them. A fork gets its own job's.
UNREAD = re.compile(
    r"(KEEPBEST|PREFECT|MLFLOW|SSH|GNOME_TERMINAL|KONSOLE_DBUS)_.*|AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN)"
    r"|_|PWD|OLDPWD|SHLVL|TMUX_PANE|WINDOW|WINDOWID|GPG_TTY|(I?TERM|XDG)_SESSION_ID|RAY_ADDRESS"
)
_OF_THE_PROCESS = ("Umask", "Uid", "Gid", "Groups", "CapEff", "NoNewPrivs", "Seccomp", "Cpus_allowed", "Mems_allowed")


def socket_path() -> Path:
    return home() / "up/ready"


def fork_of_ready(variables: Mapping[str, str]) -> forks.Fork | None:
    """A driver with pipes for its input and output, if one is ready for a job of this process."""
    if not socket_path().exists():
        return None
    (its_input, giving), (hearing, its_output) = os.pipe(), os.pipe()
    about = {"confines": confines(), "folders": path_folders(variables)}
    fork = forks.ask(str(socket_path()), variables, (its_input, its_output, its_output), about)
    for end in (its_input, its_output) if fork else (its_input, its_output, giving, hearing):
        os.close(end)
    if fork:
        fork.stdin, fork.stdout = os.fdopen(giving, "wb"), os.fdopen(hearing, "rb")
    return fork


def confines(process: Path = Path("/proc/self"), groups: Path = Path("/sys/fs/cgroup")) -> list[Any]:
    """What a child inherits and a fork cannot be given, so that no job gets out of its container or its limits."""
    status = [line for line in (process / "status").read_text().splitlines() if line.startswith(_OF_THE_PROCESS)]
    spaces = sorted(os.readlink(link) for link in (process / "ns").iterdir())
    limits = [(process / "limits").read_text(), (process / "cgroup").read_text().strip()]
    if limits[-1].startswith("0::"):  # Each terminal has a control group of its own, so only its limits count.
        group = groups / limits.pop().removeprefix("0::/")
        files = (one / name for one in (group, *group.parents) for name in ("cpu.max", "memory.high", "memory.max"))
        limits += [f"{file} {text}" for file in files if file.exists() and (text := file.read_text())[:3] != "max"]
    return [sys.executable, os.nice(0), *status, *spaces, *limits]


def read_by_imports(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in variables.items() if name != "PYTHONPATH" and not UNREAD.fullmatch(name)}


def path_folders(variables: Mapping[str, str]) -> list[str]:
    """Those of PYTHONPATH, to which Prefect adds each flow's project."""
    path = variables.get("PYTHONPATH")
    return [*map(os.path.abspath, path.split(os.pathsep))] if path else []
