"""The whole product, as real commands with nothing configured."""

import os
import pty
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import keepbest
from tests.support.commands import BIN, REPOSITORY, command
from tests.support.views import artifact_rows, mlflow_client, mlflow_runs, prefect_rows


def run_tool(*arguments, cwd=None):
    done = subprocess.run(list(map(str, arguments)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip_install(source, target):
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--no-compile"]
    run_tool(sys.executable, "-m", "pip", "install", *offline, "--target", target, source)
    return {path.relative_to(target) for path in (target / "keepbest").rglob("*")}


def test_the_demo_runs_from_a_wheel_and_is_recorded_in_prefect_and_mlflow(tmp_path, home):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    shutil.copytree(
        REPOSITORY, checkout, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info")
    )
    for step in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m all"):
        run_tool("git", *step.split(), cwd=checkout)
    run_tool(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", checkout)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    tops = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"keepbest"}
    assert pip_install(wheel, site) == pip_install(f"git+file://{checkout}", tmp_path / "from-git")
    shutil.rmtree(checkout)

    assert command("-m", "keepbest", "init", "mine", program="python", cwd=tmp_path, PYTHONPATH=site).status == 0
    demo = command("-m", "keepbest", "demo", "--json", program="python", cwd=tmp_path, PYTHONPATH=site)
    run, evaluation = demo.json["train"], demo.json["evaluate"]
    assert evaluation["metrics"]["test_accuracy"] >= 0.95 and evaluation["examples"] == 359
    assert evaluation["checkpoint"] == run["best"] and run["status"] == "finished"
    assert "\x1b" not in demo.err and "pid=" not in demo.err and "step 460/460" in demo.err
    assert Path(demo.err.splitlines()[0].removeprefix("Log: ")).read_text().count("Started a local Ray instance") == 1
    assert keepbest.resolve("digits")._stored.run.start.code.module == "keepbest.examples.digits"
    assert keepbest.resolve("digits")._stored.run.start.code.root == str(site)

    assert prefect_rows(home, "select state_type from flow_run") == [("COMPLETED",)] * 2
    assert prefect_rows(home, "select state_type from task_run") == [("COMPLETED",)] * 8
    for key, which in [("digits-best", "best"), (f"digits--{run['run']}-latest", "latest")]:
        assert artifact_rows(home, key)[0]["uri"] == run[which]["uri"]
    training, scoring = mlflow_runs(mlflow_client(home), "digits")
    assert (training.data.tags["keepbest.best"], training.data.tags["keepbest.latest"]) == (
        run["best"]["uri"],
        run["latest"]["uri"],
    )
    assert scoring.data.metrics["test_accuracy"] == evaluation["metrics"]["test_accuracy"]


def on_a_terminal(*arguments):
    primary, secondary = pty.openpty()
    streams = {"stdin": subprocess.DEVNULL, "stdout": secondary, "stderr": secondary}
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen([BIN / "keepbest", *map(str, arguments)], env=environment, **streams) as process:
        os.close(secondary)
        screen = b""
        with open(primary, "rb", buffering=0) as terminal, pytest.raises(OSError):  # How a closed terminal ends.
            while screen := screen + (terminal.read(4096) or os.close(-1)):
                pass
    return process.returncode, screen.decode()


@pytest.mark.on("s3")
@pytest.mark.slow
@pytest.mark.usefixtures("prefect_database", "mlflow_database")
def test_a_colleague_with_nothing_but_read_access_to_s3_evaluates_it(project, bucket, proxy, tmp_path):
    status, screen = on_a_terminal("train", project.config, "workers=2", f"storage={bucket}")
    assert status == 0 and "━" in screen and "toy/first finished at step 20" in screen, screen
    assert "pid=" not in screen and "Traceback" not in screen
    best = keepbest.resolve("toy", bucket)
    shutil.rmtree(project.folder)
    (tmp_path / "colleague").mkdir()
    proxy.rule = lambda method, path: None if method == "GET" else 403
    proxy.requests.clear()

    arguments = ["toy@best", "recipe=stored", "split=val", "workers=3", "--storage", bucket, "--json"]
    outcome = command(
        "evaluate", *arguments, cwd=tmp_path / "colleague", HOME=tmp_path / "colleague", KEEPBEST_HOME=None
    )
    assert outcome.json["metrics"] == pytest.approx(best.metrics, rel=1e-6)
    assert [worker["examples"] for worker in outcome.json["workers"]] == [9, 8, 8]
    assert outcome.json["uri"].startswith(str(tmp_path / "colleague/.keepbest"))
    weights = [path for _, path in proxy.requests if "safetensors" in path]
    assert weights and all("/model." in path for path in weights)
    assert len(weights) == len(set(weights))  # Once for the node's three workers.


@pytest.mark.slow
@pytest.mark.usefixtures("prefect_database", "mlflow_database")
def test_a_mistake_on_one_rank_shows_its_traceback_once_and_is_not_retried(project, home):
    outcome = command("train", project.config, "workers=2", "--storage", project.storage, TOY_FAULT="raise:13:1")
    line = 'raise ValueError("the toy " + "broke")'

    assert outcome.status == 1 and "ValueError: the toy broke" in outcome.err
    assert outcome.err.count(line) == outcome.err.count("Traceback") == 1 and "keepbest/training" not in outcome.err
    assert "[worker 1] about to fail" in outcome.err
    log = "\n".join(message for (message,) in prefect_rows(home, "select message from log"))
    assert log.count(line) == 1 and "[worker 1] about to fail" in log
    run = project.run()
    assert (run.status, run.state.attempt, run.state.step) == ("failed", 1, 10)
    assert [found.info.status for found in mlflow_runs(mlflow_client(home))] == ["FAILED"]
