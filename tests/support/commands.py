"""The `keepbest` command, as a real process or in this one."""

import contextlib
import io
import json
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from keepbest.cli import main
from keepbest.system import logs

BIN = Path(sys.executable).parent
REPOSITORY = Path(__file__).parents[2]


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def cli(*arguments):
    """In this process: for commands that start nothing."""
    out, err = io.StringIO(), io.StringIO()
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            status = main.run([str(argument) for argument in arguments])
    finally:
        logs.log.propagate = True
    return Outcome(status, out.getvalue(), err.getvalue())


def start(*arguments, program="keepbest", prefix=(), cwd=None, **environment):
    variables = {name: str(value) for name, value in (os.environ | environment).items() if value is not None}
    command = [*prefix, BIN / program, *map(str, arguments)]
    return subprocess.Popen(command, env=variables, cwd=cwd, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def finish(process, timeout=600):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return Outcome(process.returncode, out, err)


def command(*arguments, **options):
    return finish(start(*arguments, **options))


def eventually(probe, timeout=400, what=""):
    """The first true value of `probe()`. A costly one is tried less often, to leave the cores to what it waits for."""
    deadline = time.monotonic() + timeout
    while True:
        began = time.monotonic()
        if value := probe():
            return value
        assert time.monotonic() < deadline, f"gave up waiting for {what or probe}"
        time.sleep(min(0.1 + 10 * (time.monotonic() - began), 1))


def blocks(page, language):
    """The code in a page of the manual."""
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (REPOSITORY / page).read_text())
