"""`keepbest.train` and `keepbest.evaluate`, and what they leave of their caller."""

import gc
import json
import logging
import os
import random
import signal
import sys
import threading
import traceback

import numpy as np
import psutil
import pytest
import torch

import keepbest
from keepbest.errors import InputError, RecipeError, WorkerLostError
from tests.support.commands import cli, command
from tests.support.projects import CONFIG, same_weights

MESSY = """
    def setup(self, run):
        import logging, signal, sys, helper
        super().setup(run)
        os.environ["LEFT_BEHIND"] = "1"
        os.environ.pop("WAS_THERE", None)
        os.chdir("/")
        sys.path.insert(0, "/nowhere")
        signal.signal(signal.SIGUSR1, print)
        logging.getLogger().setLevel(logging.DEBUG)
        torch.set_num_threads(3)
        torch.use_deterministic_algorithms(True)
        self.owner = keepbest.State(name=helper.OWNER)
"""


def the_process():
    return {
        "signals": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "folder": os.getcwd(),
        "environment": dict(os.environ),
        "path": (list(sys.path), list(sys.path_hooks)),
        "modules": {name: sys.modules.get(name) for name in ("helper", "toy", "variant0")},
        "threads": set(threading.enumerate()),
        "children": {child.pid for child in psutil.Process().children()},
        "group": torch.distributed.is_initialized(),
        "random": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "torch": (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), torch.is_grad_enabled()),
        "logging": (logging.root.level, list(logging.getLogger("keepbest").handlers), sys.excepthook),
    }


@pytest.mark.parametrize(("workers", "fault"), [(1, "none:0"), (2, "none:0"), (1, "raise:13"), (2, "raise:13:1")])
def test_a_call_leaves_its_caller_as_it_was(project, monkeypatch, workers, fault):
    (project.folder / "helper.py").write_text("OWNER = 'recipe'")
    monkeypatch.setitem(sys.modules, "helper", type(sys)("helper"))
    monkeypatch.setenv("WAS_THERE", "1")
    monkeypatch.setenv("TOY_FAULT", fault)
    options = {"recipe": project.add(MESSY), "workers": workers, "loader_workers": 1}
    before = the_process()

    def assert_unchanged():
        now = the_process()
        assert now == before | {"threads": before["threads"] & now["threads"]}  # Earlier tests' threads may have ended.

    if fault == "none:0":
        project.train(**options)
    else:
        with pytest.raises(RecipeError, match="the toy broke"):
            project.train(**options)
    assert_unchanged()
    project.evaluate(workers=workers)
    assert_unchanged()
    assert project.weights(item="owner") == {"name": "recipe"}


def test_the_callers_own_torch_settings_do_not_reach_the_recipe(project):
    recipe = project.add("""
    def train_step(self, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return super().train_step(batch)
""")
    project.train(run="plain", recipe=recipe, epochs=1)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
            project.train(recipe=recipe, epochs=1)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert same_weights(project.weights(), project.weights("plain"))


def test_a_caller_with_a_process_group_keeps_it(project):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        group = torch.distributed.group.WORLD
        assert project.train(epochs=1).status == "finished" and torch.distributed.group.WORLD is group
    finally:
        torch.distributed.destroy_process_group()


def test_forked_workers_and_loaders_leave_the_callers_garbage_alone(project, tmp_path):
    class Garbage:
        def __del__(self):
            (tmp_path / f"collected by {os.getpid()}").touch()

    recipe = project.add("""
    def collate(self, examples):
        if self.run.rank or torch.utils.data.get_worker_info():
            __import__("gc").collect()
        return super().collate(examples)
""")
    gc.disable()
    try:
        garbage = Garbage()
        garbage.itself = garbage
        del garbage
        project.train(recipe=recipe, workers=2, loader_workers=1, epochs=None, steps=1)
    finally:
        gc.enable()
    assert [file.name for file in tmp_path.glob("collected*")] == [f"collected by {os.getpid()}"]


def test_a_second_call_runs_the_edited_recipe_and_its_edited_helper(project):
    recipe = project.add(
        "    def setup(self, run): super().setup(run); import helper; self.n = keepbest.State(n=helper.N)"
    )
    for number in (1, 2):  # Of one length and within a second, which Python's cache of bytecode would miss.
        (project.folder / "helper.py").write_text(f"N = {number}")
        project.train(run=f"r{number}", recipe=recipe, epochs=1)
        assert project.weights(f"r{number}", "n") == {"n": number}


@pytest.mark.slow
def test_twenty_calls_do_not_grow_memory(project):
    recipe = project.add("""
    table = torch.ones(2**23)  # 32 MiB in the module, and as much in the recipe.
    def setup(self, run): super().setup(run); self.wide = nn.Linear(2**12, 2**11)
""")
    sizes = []
    for number in range(20):
        project.train(run=f"r{number}", recipe=recipe, epochs=None, steps=1)
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[-1] - sizes[3] < 100 * 2**20
    assert not [found for found in gc.get_objects() if type(found).__module__ == "variant0"]


def test_a_forked_worker_may_drop_the_model_of_an_earlier_job(project, monkeypatch):
    monkeypatch.setattr(random, "last_model", None, raising=False)  # As a library or a notebook might hold it.
    recipe = project.add("""
    def setup(self, run):
        super().setup(run)
        random.last_model = self.model
""")
    for name in ("first", "second"):
        project.train(recipe=recipe, run=name, workers=2, timeouts__collective_seconds=20)
    assert same_weights(project.weights("first"), project.weights("second"))


def test_a_mapping_serves_as_the_config_and_the_json_is_that_of_the_commands(project, monkeypatch, capsys):
    monkeypatch.chdir(project.folder)
    run = keepbest.train(CONFIG | {"storage": project.folder / "store", "epochs": np.int64(1)}, {"params.lr": 0.01})
    scores = keepbest.evaluate("toy@best", {"split": "val"}, project.folder / "store")

    assert (run["status"], run["params"]["lr"], scores["metrics"]) == (
        "finished",
        0.01,
        pytest.approx(run["best"]["metrics"]),
    )
    words = ["--storage", "store", "--inline", "--json"]
    assert cli("train", "config.yaml", "epochs=1", "params.lr=0.01", *words).json == json.loads(json.dumps(run))
    assert cli("evaluate", "toy@best", "split=val", *words).json == scores | {"reused": True}
    with pytest.raises(InputError, match=r'"recipe.py:Recipe".*%%writefile'):
        keepbest.train(CONFIG | {"recipe": keepbest.Recipe})


@pytest.mark.parametrize("rank", [0, 1])
def test_the_users_own_exception_is_the_cause_and_its_frames_come_first(project, monkeypatch, rank):
    monkeypatch.setenv("TOY_FAULT", f"raise:2:{rank}")
    with pytest.raises(keepbest.KeepbestError) as failure:
        project.train(workers=2)
    cause, lines = failure.value.__cause__, str(failure.value).splitlines()
    assert (type(cause), str(cause)) == (ValueError, "the toy broke")
    assert lines[0] == f"The recipe failed on worker {rank}:" and "toy.py" in lines[2]
    assert rank or traceback.extract_tb(cause.__traceback__)[0].name == "train_step"


def test_a_worker_that_dies_is_replaced_as_often_as_retries_allows(project, monkeypatch, tmp_path, said):
    project.train(run="unbroken", workers=2)
    monkeypatch.setenv("TOY_FAULT", "die:13:1")
    with pytest.raises(WorkerLostError, match=r"Worker 1 died.*No retries are left"):
        project.train(workers=2)
    monkeypatch.setenv("TOY_ONCE", str(tmp_path / "once"))
    project.train(workers=2, retries=1)
    assert "retry 1 of 1" in said() and same_weights(project.weights(), project.weights("unbroken"))


CUT_OFF = """
    def collate(self, examples):
        from multiprocessing import connection
        def die(link, key):
            link.close()
            time.sleep(2)  # A killed process closes its sockets before its parent can tell that it is dead.
            os._exit(1)
        if torch.utils.data.get_worker_info() and not os.path.exists(once := os.environ["ONCE"]):
            open(once, "w").close()
            connection.deliver_challenge = die
        return torch.utils.data.default_collate(examples)
"""


def test_a_loader_process_that_dies_as_it_hands_over_a_batch_costs_a_retry(project, monkeypatch, tmp_path, said):
    monkeypatch.setenv("ONCE", str(tmp_path / "once"))
    given = {"recipe": project.add(CUT_OFF), "loader_workers": 1}
    project.train(retries=1, **given)
    assert "lost a loader process" in said() and "retry 1 of 1" in said()
    project.train(run="unbroken", **given)
    assert same_weights(project.weights(), project.weights("unbroken"))


def test_a_connection_that_breaks_in_the_recipes_code_in_a_loader_process_is_the_recipes_failure(project):
    source = """
    def collate(self, examples):
        if torch.utils.data.get_worker_info(): raise ConnectionResetError("The database hung up.")
        return torch.utils.data.default_collate(examples)
"""
    with pytest.raises(RecipeError, match="The database hung up"):
        project.train(recipe=project.add(source), loader_workers=1)


def test_a_recipe_file_that_trains_when_imported_is_told_why_it_cannot(project):
    with (project.folder / "toy.py").open("a") as file:
        file.write(f"keepbest.train({str(project.config)!r})")
    with pytest.raises(InputError, match='if __name__ == "__main__"'):
        project.train()


@pytest.mark.slow
def test_it_works_in_a_jupyter_kernel(project):
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(cwd=str(project.folder))
    shown = []
    try:
        for cell in (
            "import keepbest, torch; torch.ones(999, 999).matmul(torch.ones(999, 999))",
            "run = keepbest.train('config.yaml', {'workers': 2, 'loader_workers': 1})",
            "print('scored', keepbest.evaluate(run['best']['uri'])['examples'])",
        ):
            reply = client.execute_interactive(cell, timeout=120, output_hook=lambda m: shown.append(m["content"]))
            assert reply["content"]["status"] == "ok", shown
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    text = "".join(content.get("text", "") for content in shown)
    assert "step 20/20" in text and "scored 25" in text


@pytest.mark.slow
def test_a_call_imports_neither_ray_nor_prefect_nor_mlflow(project):
    script = "import sys, keepbest; keepbest.train(sys.argv[1]); keepbest.evaluate('toy'); print(sorted(sys.modules))"
    outcome = command("-c", script, project.config, program="python")
    assert outcome.status == 0 and not {"ray", "prefect", "mlflow"} & set(eval(outcome.out))


@pytest.mark.slow
def test_importing_the_executor_installs_no_hook():
    script = """
import os, sys
def spy(*arguments, **options): print(sys._getframe(1).f_globals["__name__"])
os.register_at_fork = sys.addaudithook = spy
import keepbest.executors.inline.executor, keepbest.jobs.dispatch
"""
    outcome = command("-c", script, program="python")
    assert outcome.status == 0 and "keepbest" not in outcome.out, outcome.out + outcome.err
