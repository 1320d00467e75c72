"""`--inline` as real commands: debuggers, profilers and Ctrl-C."""

import json
import os
import pstats
import signal
import subprocess

import psutil
import pytest

from tests.support.commands import BIN, cli, command, eventually, finish, start
from tests.support.projects import same_weights


def typing(lines, *arguments):
    words = [BIN / "python", *map(str, arguments)]
    done = subprocess.run(words, input="\n".join([*lines, ""]), capture_output=True, text=True, timeout=120)
    return done.returncode, done.stdout + done.stderr


def train(project, *more):
    return ["train", project.config, "--inline", "--storage", project.storage, *more]


@pytest.mark.slow
def test_breakpoint_stops_rank_0_in_the_recipe(project):
    recipe = project.add("""
    def train_step(self, batch):
        if self.run.step == 2:
            breakpoint()
        return super().train_step(batch)
""")
    words = train(project, f"recipe={project.folder / recipe}", "workers=2")
    status, screen = typing(["p ('seen', self.run.rank, len(batch['y']))", "c"], "-m", "keepbest", *words)
    assert status == 0 and "('seen', 0, 3)" in screen and "finished at step 20" in screen


@pytest.mark.slow
def test_under_pdb_an_error_stops_in_the_recipes_own_frame(project, monkeypatch):
    monkeypatch.setenv("TOY_FAULT", "raise:2")
    _, screen = typing(
        ["c", "p ('seen', what, self.run.step)", "q", "q"], "-m", "pdb", "-m", "keepbest", *train(project)
    )
    assert "('seen', 'raise', 2)" in screen


@pytest.mark.slow
def test_a_profiler_sees_the_recipe(project, tmp_path):
    assert typing([], "-m", "cProfile", "-o", tmp_path / "profile", "-m", "keepbest", *train(project))[0] == 0
    calls = {name: facts[0] for (_, _, name), facts in pstats.Stats(str(tmp_path / "profile")).stats.items()}
    assert calls["strike"] == 20


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_after_ctrl_c_or_a_kill_no_process_is_left_and_the_run_resumes_exactly(project, number):
    process = start(*train(project, "workers=2", "loader_workers=1", "epochs=4"), TOY_STEP_SECONDS=0.15)
    eventually(lambda: (run := project.run()) and run.checkpoints)
    others = psutil.Process(process.pid).children(recursive=True)
    os.kill(process.pid, number)
    outcome = finish(process)

    assert len(others) >= 3
    eventually(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in others), 20)
    if number == signal.SIGINT:
        assert (outcome.status, project.run().status) == (1, "stopped") and "Traceback" not in outcome.err
        assert f"stopped at step {project.run().latest.saved.step}. Train with run=first" in outcome.err
    for run in ("first", "unbroken"):
        project.train(run=run, workers=2, epochs=4)
    assert same_weights(project.weights(), project.weights("unbroken"))


@pytest.mark.slow
def test_what_the_recipe_prints_does_not_spoil_the_json_and_sets_have_one_order(project):
    recipe = project.add("""
    def setup(self, run):
        super().setup(run)
        print("chatter", hash("name")); os.system("echo chatter of a child")
""")
    first, second = (
        command(
            *train(project, f"recipe={project.folder / recipe}", f"run={run}", "epochs=1", "--json"),
            PYTHONHASHSEED=None,
        )
        for run in "ab"
    )
    assert json.loads(first.out)["status"] == "finished" and "chatter of a child" in first.err
    assert {line for line in first.err.splitlines() if "chatter" in line} <= set(second.err.splitlines())


def test_predict_compare_and_promote(project, tmp_path):
    project.train(run="poor", params__lr=1e-4, params__scored=200)
    project.train(run="good", params__scored=200)
    words = ["--inline", "--json", "--storage", project.storage]

    assert cli("predict", "toy/good", "--out", tmp_path / "out", *words).json["rows"] == 200
    assert cli("compare", "toy/good", "toy/poor", *words).json["metrics"]["test_loss"]["difference"] < 0
    assert [cli("promote", f"toy/{run}", *words).json["promoted"] for run in ("poor", "good", "poor")] == [
        True,
        True,
        False,
    ]
    assert cli("promote", "toy", "--rollback", *words).json["checkpoint"]["run"] == "poor"
