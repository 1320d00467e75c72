"""The process that `keepbest up` keeps ready, without the servers."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from keepbest.executors.launch import ready
from keepbest.executors.launch.running import driver_environment, run_job
from keepbest.system.home import home_folder
from keepbest.system.processes import Child
from tests.support.commands import eventually
from tests.support.projects import same_weights

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks its jobs.")


@pytest.fixture
def server(home, tmp_path, monkeypatch):
    """Python imports `sitecustomize` unasked, so it stands for any installed file."""
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    home_folder("up")
    command = [sys.executable, "-P", "-m", "keepbest.system.startup", "keepbest.executors.ready_process"]
    child = Child(command, grace=1, env=driver_environment())
    eventually(ready.socket_path().exists, 120)
    yield child
    child.kill()


def is_forked():
    """Once the process is ready, for whichever job it has last seen."""
    eventually(ready.socket_path().exists, 120)
    variables = driver_environment() | {"RAY_ADDRESS": "127.0.0.1:1"}
    variables.pop("PYTEST_CURRENT_TEST", None)
    if fork := ready.fork_of_ready(variables):
        Child(fork, grace=1).kill()
        fork.stdin.close()
        fork.stdout.close()
    return fork is not None


@pytest.mark.slow
def test_a_job_gets_a_fork_only_if_a_new_process_would_be_the_same(server, tmp_path, monkeypatch):
    assert is_forked()
    (project := tmp_path / "flow").mkdir()
    (project / "recipe.py").touch()
    monkeypatch.setenv("PYTHONPATH", f"{project}:{os.environ['PYTHONPATH']}")
    monkeypatch.setenv("PREFECT__FLOW_RUN_ID", "another")
    assert is_forked()

    before = os.umask(0o027)
    try:
        assert not is_forked()
    finally:
        os.umask(before)
    assert is_forked()

    for change in (
        lambda: monkeypatch.setenv("OMP_NUM_THREADS", "1"),
        lambda: (tmp_path / "site/sitecustomize.py").write_text("# Upgraded."),
        lambda: (project / "gmpy2.py").write_text("raise ImportError"),  # SymPy looks for it, and does without.
    ):
        change()
        assert not is_forked()
        assert is_forked()


@pytest.mark.slow
def test_jobs_that_are_forks_train_as_inline_ones_do_and_leave_nothing_to_the_next(server, project, monkeypatch):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    (project.folder / "probe.py").write_text(f"""
import json, os, random, numpy as np, psutil, threadpoolctl, torch
from toy import Toy

DRAWN = [random.random(), np.random.rand(), torch.rand(1).item()]
WAS_MARKED, torch.marked = getattr(torch, "marked", os.getpid()) != os.getpid(), os.getpid()

class Probe(Toy):
    def setup(self, run):
        super().setup(run)
        if name := os.environ.get("KEEPBEST_PROBE"):
            facts = {{
                "drawn": DRAWN,
                "was marked": WAS_MARKED,
                "first job's variable": os.environ.get("KEEPBEST_FIRST"),
                "threads": [one["num_threads"] for one in threadpoolctl.threadpool_info() if one["user_api"] == "blas"],
                "ancestors": [parent.pid for parent in psutil.Process().parents()],
            }}
            with open(f"{project.folder}/{{name}}-{{run.rank}}.out", "w") as file:
                json.dump(facts, file)
""")
    options = {"recipe": "probe.py:Probe", "workers": 2, "cpus_per_worker": 1}
    for name in ("first", "second"):
        with monkeypatch.context() as patch:
            patch.setenv("KEEPBEST_PROBE", name)
            patch.setenv(f"KEEPBEST_{name.upper()}", "set")
            run_job(project.plan(run=name, **options))
    facts = [json.loads(file.read_text()) for file in sorted(project.folder.glob("*.out"))]
    assert [one["first job's variable"] for one in facts] == ["set", "set", None, None]
    assert all(server.process.pid in one["ancestors"] and not one["was marked"] for one in facts)
    assert {count for one in facts for count in one["threads"]} == {1}
    assert len({number for one in facts for number in one["drawn"]}) == 12
    eventually(lambda: all(one.status() == "zombie" for one in psutil.Process(server.process.pid).children(True)))
    project.train(run="inline", **options)
    assert same_weights(project.weights("second"), project.weights("inline"))


@pytest.mark.slow
def test_no_import_reads_a_variable_that_may_differ_between_jobs():
    script = """
import json, os, sys
read, get = set(), type(os.environ).__getitem__

type(os.environ).__getitem__ = lambda environment, name: read.add(name) or get(environment, name)
type(os.environ).__iter__ = lambda environment: iter(())  # Some libraries go through all, for a prefix of their own.
from keepbest.executors.preloading import preload
assert preload()
print(json.dumps([sorted(read), sorted(sys.modules)]))
"""
    output = subprocess.check_output([sys.executable, "-c", script], env=driver_environment())
    read, modules = json.loads(output)
    assert "RAY_DEDUP_LOGS" in read and not [name for name in read if ready.UNREAD.fullmatch(name)]
    assert not {"transformers", "prefect", "mlflow", "keepbest.store.backends.blobs"} & set(modules)


def test_a_control_group_counts_by_its_limits(tmp_path):
    def confines(group):
        (process := tmp_path / "process/ns").mkdir(parents=True, exist_ok=True)
        for name, text in {"status": "Uid: 1\nVmRSS: " + group, "limits": "", "cgroup": f"0::/{group}\n"}.items():
            (process.parent / name).write_text(text)
        return ready.confines(process.parent, tmp_path / "groups")

    for group, limit in {"user": "9000", "user/one": "max", "user/two": "max", "user/small": "100"}.items():
        (tmp_path / "groups" / group).mkdir(parents=True)
        (tmp_path / "groups" / group / "memory.max").write_text(f"{limit}\n")
    assert confines("user/one") == confines("user/two") != confines("user/small")
    assert confines("user/one") != confines("elsewhere")


@pytest.mark.slow
def test_a_worker_that_gets_no_fork_starts_as_ray_would_start_it(project):
    """The driver imports the recipe before it starts Ray, and so can leave a socket that nobody answers."""
    recipe = project.add(f"""
    if "RANK" not in os.environ:
        os.unlink(socket := os.environ["KEEPBEST_SCRATCH"] + "/forks")
        open(socket, "w").close()
    def setup(self, run):
        import psutil
        super().setup(run)
        with open({str(project.folder / "parent")!r}, "w") as file:
            file.write(psutil.Process().parent().name())
""")
    run_job(project.plan(recipe=recipe, workers=1, cpus_per_worker=1))
    assert project.run().status == "finished" and (project.folder / "parent").read_text() == "raylet"
