"""Running parts one after another, each with a deadline, and keeping one report of them."""

import contextlib
import json
import os
import resource
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil

REPOSITORY = Path(__file__).parents[2]
FIGURES = "figures.json"
LAST_WORDS_SECONDS = 2
_KEPT_OUTPUT = 20_000


@dataclass(frozen=True)
class Part:
    name: str
    command: Sequence[str]  # It starts in an empty folder, and may leave a JSON object in the file `FIGURES` there.
    seconds: float


def run_parts(parts: Sequence[Part], out: Path) -> bool:
    """Whether all passed. The report is written after each, so it is there even if this process is killed."""
    results: dict[str, dict[str, Any]] = {part.name: {"status": "not run"} for part in parts}
    report = {"started": datetime.now(UTC).isoformat(timespec="seconds"), "passed": False, "device": None}

    def write() -> None:
        report["device"] = results.get("device", {}).get("figures", {}).get("name")
        report["passed"] = all(result["status"] == "passed" for result in results.values())
        out.write_text(json.dumps(report | {"parts": results}, indent=2) + "\n")

    write()
    for part in parts:
        print(f"\n== {part.name}, for at most {part.seconds:g} s", flush=True)
        results[part.name] = _run(part)
        write()
    print(f"\nOn {report['device'] or 'an unknown device'}:")
    for name, result in results.items():
        print(f"  {name:8} {result['status']} ({result['seconds']:.0f} s)")
    print(f"The report is in {out}.")
    return bool(report["passed"])


def _run(part: Part) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as temporary:
        folder, began = Path(temporary), time.monotonic()
        with (folder / "output").open("wb") as log:
            process = _start(part, folder, log)
        try:
            status = "failed" if process.wait(part.seconds) else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            _end(process)
        output = (folder / "output").read_text(errors="replace")
        print(output, end="", flush=True)
        figures = json.loads((folder / FIGURES).read_text()) if (folder / FIGURES).exists() else {}
    result = {"status": status, "seconds": round(time.monotonic() - began, 1), "figures": figures}
    return result if status == "passed" else result | {"output": output[-_KEPT_OUTPUT:]}


def _start(part: Part, folder: Path, log: Any) -> subprocess.Popen[bytes]:
    given = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    variables = {
        "PYTHONPATH": os.pathsep.join([str(REPOSITORY), *given]),
        "PYTHONFAULTHANDLER": "1",
        "PYTHONUNBUFFERED": "1",
        "TMPDIR": str(folder),  # What a killed part leaves behind is deleted with its folder.
    }
    return subprocess.Popen(
        part.command,
        cwd=folder,
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CORE, (0, 0)),  # An abort must dump no gigabytes.
    )


def _end(process: subprocess.Popen[bytes]) -> None:
    """keepbest's workers lead groups of their own, so they are found by descent. On SIGABRT each shows its stacks."""
    family: list[psutil.Process] = []
    if process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            leader = psutil.Process(process.pid)
            family = [*reversed(leader.children(recursive=True)), leader]
    for number in (signal.SIGABRT, signal.SIGKILL):
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.send_signal(number)
        # One that is stuck inside the driver may outlive even SIGKILL, so this wait has an end too.
        psutil.wait_procs(family, LAST_WORDS_SECONDS)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.poll()
