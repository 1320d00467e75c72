"""How `make gpu-check` runs its parts. CI runs the parts themselves, with nothing but torch and the gathered wheels."""

import json
import sys

import psutil
import pytest

from benchmarks.gpu.__main__ import PARTS
from benchmarks.gpu.running import FIGURES, LAST_WORDS_SECONDS, Part, run_parts
from tests.support.commands import eventually

# Its worker leaves the process group, as keepbest's do, and has to be killed.
HANGS = f"""
import json, pathlib, subprocess, time
worker = subprocess.Popen(["sh", "-c", "trap '' ABRT; exec sleep 600"], start_new_session=True)
pathlib.Path({FIGURES!r}).write_text(json.dumps({{"worker": worker.pid}}))
def waits_for_ever(): time.sleep(600)
waits_for_ever()
"""


def part(name, source, seconds=600):
    return Part(name, [sys.executable, "-S", "-c", source], seconds)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_a_hang_costs_one_part_which_shows_its_stack_and_leaves_no_process(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.gpu.running.LAST_WORDS_SECONDS", 0.5)
    out = tmp_path / "report.json"
    reads_report = f"import shutil; shutil.copy({str(out)!r}, {FIGURES!r})"
    assert not run_parts([part("hangs", HANGS, 3), part("next", reads_report)], out)

    report = json.loads(out.read_text())
    hung, after = report["parts"].values()
    assert (report["passed"], hung["status"], after["status"]) == (False, "timed out", "passed")
    assert "in waits_for_ever" in hung["output"]
    assert eventually(lambda: is_gone(hung["figures"]["worker"]), 60)
    assert after["figures"]["parts"] == {"hangs": hung, "next": {"status": "not run"}}


def test_the_report_names_the_device_and_passes_only_if_every_part_does(tmp_path):
    out, device = tmp_path / "report.json", part("device", f"""open({FIGURES!r}, "w").write('{{"name": "abacus"}}')""")
    assert run_parts([device], out)
    assert json.loads(out.read_text()).items() >= {"device": "abacus", "passed": True}.items()

    assert not run_parts([part("fails", "raise ValueError('no such kernel')"), device], out)
    report = json.loads(out.read_text())
    assert (report["passed"], report["device"], report["parts"]["fails"]["status"]) == (False, "abacus", "failed")
    assert "ValueError: no such kernel" in report["parts"]["fails"]["output"]


def test_if_every_part_hangs_there_is_still_time_to_unpack_the_wheels():
    assert sum(seconds + 2 * LAST_WORDS_SECONDS for _, seconds in PARTS.values()) <= 600 - 40
