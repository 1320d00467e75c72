"""The device, and the tests that need it."""

import os
import platform
import sys
from pathlib import Path
from typing import Any

import psutil
import pytest
import torch

import keepbest
from benchmarks.gpu.part import Note
from benchmarks.gpu.running import REPOSITORY
from keepbest.system.provenance import git_state


def device(folder: Path, note: Note) -> None:
    """A GPU that CUDA cannot start is a failure, so that the CPU's figures are not taken for its own."""
    source = git_state(str(REPOSITORY), ()) or {}
    note(
        python=platform.python_version(),
        torch=str(torch.__version__),
        cuda=torch.version.cuda,
        keepbest=keepbest.__version__,
        commit=source.get("commit"),
        is_modified=source.get("dirty"),
        system=platform.platform(),
        cores=os.cpu_count(),
        host_bytes=psutil.virtual_memory().total,
    )
    if count := torch.cuda.device_count():
        card = torch.cuda.get_device_properties(0)
        name, facts = card.name, {"capability": f"{card.major}.{card.minor}", "device_bytes": card.total_memory}
    else:
        name, facts = "cpu", {}
    note(name=name, gpus=count, **facts)
    print(
        f"{name}, with torch {torch.__version__}"
        + ("" if count else ". It finds no GPU, so the tests are skipped and all sizes are small.")
    )


class _Outcomes:
    """A plugin for pytest. A test that hangs stays "running"."""

    def __init__(self, note: Note) -> None:
        self._note, self.by_test = note, dict[str, str]()

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._set(nodeid, "running")

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.skipped and isinstance(report.longrepr, tuple):
            self._set(report.nodeid, f"skipped: {report.longrepr[2].removeprefix('Skipped: ')}")
        elif report.when == "call" or not report.passed:
            self._set(report.nodeid, report.outcome)

    def _set(self, test: str, outcome: str) -> None:
        self.by_test[test.partition("::")[2]] = outcome
        self._note(tests=self.by_test)


def tests(folder: Path, note: Note) -> None:
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # The machine's own plugins may not suit this pytest.
    os.chdir(REPOSITORY)
    options = ["-m", "gpu", "-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={folder / 'tests'}"]
    outcomes = _Outcomes(note)
    if status := pytest.main([*options, "tests/test_gpu.py"], plugins=[outcomes]):
        sys.exit(status)
    if torch.cuda.device_count() and "passed" not in outcomes.by_test.values():
        sys.exit("This machine has a GPU, and every test was skipped.")
