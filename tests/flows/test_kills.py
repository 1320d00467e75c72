"""Real signals to real processes. `make chaos` does the same at random moments."""

import json
import signal
import sys

import psutil
import pytest

from tests.support.commands import BIN, command, eventually, finish, start
from tests.support.projects import same_weights
from tests.support.views import family, living, mlflow_client, mlflow_runs, named, prefect_rows

pytestmark = pytest.mark.slow


@pytest.mark.usefixtures("prefect_database", "mlflow_database")
def test_one_run_survives_every_kind_of_kill_and_leaves_no_process(project, home):
    options = {"workers": 2, "loader_workers": 1, "epochs": 30}
    arguments = ["train", project.config, "--storage", project.storage, *(f"{k}={v}" for k, v in options.items())]

    def after_progress(process):
        """Its processes, once the next attempt has committed a checkpoint."""
        before = project.run()
        attempt, step = (before.state.attempt, before.state.step) if before else (0, 0)

        def progressed():
            assert process.poll() is None, finish(process).err
            return (
                (run := project.run())
                and run.state.attempt > attempt
                and run.latest
                and run.latest.manifest.attempt > attempt
            )

        eventually(progressed)
        assert project.run().state.step > step
        return family(process.pid)

    def mlflow_status():
        (run,) = mlflow_runs(mlflow_client(home))
        return run.info.status

    flow = start(*arguments, TOY_STEP_SECONDS=0.1)
    processes = after_progress(flow)
    training = named(processes, "RayTrainWorker")  # A loader process has its worker's name.
    next(process for process in training if process.parent() not in training).kill()
    processes += after_progress(flow)
    flow.send_signal(signal.SIGTERM)
    outcome = finish(flow)
    assert outcome.status != 0 and "retry 1 of 2" in outcome.err and "Traceback" not in outcome.err
    assert (project.run().status, mlflow_status()) == ("stopped", "KILLED")
    assert project.run().state.step == project.run().history()["train_loss"][-1].step  # No step was lost.
    eventually(lambda: not living(processes), 20)

    flow = start(*arguments, TOY_STEP_SECONDS=0.1)
    processes = after_progress(flow)
    psutil.Process(project.run().state.owner.pid).kill()
    outcome = finish(flow)
    assert outcome.status == 1 and "driver was killed by signal 9" in outcome.err
    assert (project.run().status, mlflow_status()) == ("lost", "KILLED")
    eventually(lambda: not living(processes), 20)

    flow = start(*arguments, TOY_STEP_SECONDS=0.1)
    processes = after_progress(flow)
    flow.kill()
    finish(flow)
    eventually(lambda: not living(processes), 60)
    assert (project.run().status, mlflow_status()) == ("stopped", "KILLED")

    assert command(*arguments, "--json").json["step"] == 300
    assert not prefect_rows(home, "select name from flow_run where state_type = 'RUNNING'")  # The next flow noticed.
    project.train(run="unbroken", **options)
    assert same_weights(project.weights(), project.weights("unbroken"))
    (run,) = mlflow_runs(client := mlflow_client(home))
    assert run.info.status == "FINISHED"
    for metric, every in (("train_loss", 1), ("val_loss", 10)):
        assert sorted(point.step for point in client.get_metric_history(run.info.run_id, metric)) == [
            *range(every, 301, every)
        ]


CALLER = """
import json, os, pathlib, sys, tempfile
from keepbest.flows import train
from keepbest.executors.ray.cluster import loopback_environment
os.environ.update(loopback_environment(pathlib.Path(tempfile.mkdtemp(dir=sys.argv[3]))))
import ray
ray.init(num_cpus=1, include_dashboard=False)
kept = ray.put("still here")
result = train(sys.argv[1], {"storage": sys.argv[2], "run": None})
print(json.dumps([result["run"], ray.get(kept)]))
"""


def test_two_flows_start_together_on_a_new_home_one_under_uv_and_one_beside_its_own_ray(project, home, tmp_path):
    uv = ["run", "--offline", "--no-project", "--python", sys.executable, BIN / "keepbest"]
    arguments = ["train", project.config, "run=null", "epochs=1000", "--storage", project.storage]
    under_uv = start(*uv, *arguments, program="uv", cwd=tmp_path, TOY_STEP_SECONDS=0.1)
    own_ray = start(
        "-c", CALLER, project.config, project.storage, tmp_path, program="python", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
    )

    name, kept = json.loads(finish(own_ray).out.splitlines()[-1])
    assert (project.run(name).status, kept) == ("finished", "still here")
    (other,) = set(project.run(name).folder.parent.names()) - {name}
    eventually(lambda: project.run(other).latest)
    processes = family(under_uv.pid)
    named(processes[1:], "keepbest train")[0].send_signal(signal.SIGINT)  # Ctrl-C

    outcome = finish(under_uv)
    assert outcome.status == 1 and "Traceback" not in outcome.err and f"run={other}" in outcome.err
    assert project.run(other).status == "stopped" and len(mlflow_runs(mlflow_client(home))) == 2
    assert not prefect_rows(home, "select name from task_run where state_type in ('PENDING', 'RUNNING')")
    eventually(lambda: not living(processes), 20)
