"""A step that hangs is noticed and retried, and nothing else is taken for one."""

import logging
import threading

import pytest

from keepbest.config.loading import load_config
from keepbest.errors import InputError, WorkerLostError
from keepbest.recipe.context import WorkerContext
from keepbest.training import hangs
from tests.support.commands import command, finish, start
from tests.support.projects import same_weights

LIMIT = {"timeouts__step_seconds": 1}
LONG = 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workers", "hang"),
    [
        (2, "if self.run.rank == 0: time.sleep(3600)"),
        (2, "if self.run.rank == 1: time.sleep(3600)"),
        (2, "torch.distributed.recv(torch.ones(1), 1 - self.run.rank)"),
        (1, "try: time.sleep(3600)\n            except BaseException: self.optimizer.step()"),
        (1, "while True:\n                try: time.sleep(3600)\n                except Exception: pass"),
    ],
)
def test_a_run_whose_step_hangs_once_finishes_at_the_unbroken_bits(project, tmp_path, caplog, said, workers, hang):
    recipe = project.add(f"""
    def strike(self):
        if self.run.step == 14 and not os.path.exists(once := f"{tmp_path}/once-{{self.run.rank}}"):
            open(once, "w").close()
            {hang}
""")
    run = project.train(recipe=recipe, workers=workers, retries=1, timeouts__step_seconds=2)
    project.train(recipe=recipe, workers=workers, run="unbroken")

    assert run.status == "finished" and [attempt.from_step for attempt in run.state.attempts] == [0, 10]
    assert same_weights(project.weights(), project.weights("unbroken"))
    assert "Step 14 hung: it took more than 2 seconds" in said() and "retry 1 of 1" in said()
    [stacks] = [message for message in caplog.messages if "where the workers are" in message]
    assert "in strike" in stacks and stacks.count("in train_step") >= 1 and "No answer" not in stacks
    assert workers == 1 or "Workers 0, 1:" in stacks or ("Worker 0:" in stacks and "Worker 1:" in stacks)
    assert [record.hung for record in caplog.records if getattr(record, "hung", None)] == [run.folder.uri]


def test_with_no_retry_left_the_run_fails_and_keeps_its_checkpoints(project, monkeypatch):
    monkeypatch.setenv("TOY_FAULT", "hang:12")
    with pytest.raises(WorkerLostError, match=r"Step 12 hung.*timeouts\.step_seconds.*No retries are left"):
        project.train(**LIMIT)
    assert (project.run().status, project.run().state.step) == ("failed", 10)
    assert not [thread for thread in threading.enumerate() if thread.name in ("keepbest-steps", "keepbest-watch")]


NO_HANGS = {
    "the first step": f"""
    def strike(self):
        time.sleep({LONG} * (self.run.step == 1))
""",
    "a validation and what follows it": f"""
    def eval_step(self, batch):
        time.sleep({LONG} * (self.run.step == 10 and not self.__dict__.get("slept")))
        self.slept = self.run.step == 10
        return super().eval_step(batch)
    def after_validation(self, metrics):
        time.sleep({LONG} * (self.run.step == 10))
""",
    "data in the first epoch, and at the start of another": f"""
    def collate(self, examples):
        if self.run.step in (5, 10) and self.run.rank == self.run.world_size - 1 and self.model.training:
            time.sleep({LONG} * (self.run.step not in (seen := globals().setdefault("SEEN", set()))))
            seen.add(self.run.step)
        return super().collate(examples)
""",
    "compiling": f"""
    def strike(self):
        def backend(graph, inputs):
            time.sleep({LONG})
            return graph
        if self.run.step == 13 and self.run.rank == self.run.world_size - 1:
            torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
""",
    "a debugger": f"""
    def strike(self):
        import pdb
        class Thinking:
            def readline(self):
                time.sleep({LONG})
                return "continue\\n"
        if self.run.step == 13 and self.run.rank == 0:
            pdb.Pdb(stdin=Thinking(), stdout=open(os.devnull, "w"), nosigint=True).set_trace()
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("what", NO_HANGS)
def test_what_may_take_long_is_no_hang(project, what):
    run = project.train(recipe=project.add(NO_HANGS[what]), workers=2, **LIMIT)
    assert run.status == "finished" and len(run.state.attempts) == 1


def test_data_that_hangs_after_the_first_epoch_is_noticed(project):
    recipe = project.add("""
    def collate(self, examples):
        time.sleep(3600 * (self.run.step == 13))
        return super().collate(examples)
""")
    with pytest.raises(WorkerLostError, match="Step 14 hung"):
        project.train(recipe=recipe, **LIMIT)


def test_the_limit_is_learnt_from_the_longest_step(monkeypatch, caplog):
    monkeypatch.setattr(hangs, "_FLOOR_SECONDS", 0.1)
    errors, given_up = [], threading.Event()
    clock = hangs.StepClock(WorkerContext(abandon=lambda error, _: (errors.append(error), given_up.set())), None)
    with caplog.at_level(logging.WARNING), clock.running():
        for step, seconds in enumerate([0.2, 0.01, 0.3, 60], 1):  # The third is over the floor, and under ten firsts.
            clock.begin(step, is_cold=False)
            clock.fetched()
            given_up.wait(seconds)
    assert [str(error)[:11] for error in errors] == ["Step 4 hung"]


@pytest.mark.slow
def test_a_command_whose_step_cannot_be_interrupted_ends_and_can_be_resumed(project):
    recipe = project.add("""
    def strike(self):
        if self.run.step == 12:
            import ctypes
            lock, libc = ctypes.create_string_buffer(128), ctypes.CDLL(None)
            libc.pthread_mutex_lock(lock), libc.pthread_mutex_lock(lock)
""")
    limits = ("timeouts.step_seconds=1", "timeouts.stop_seconds=1")
    given = (f"recipe={project.folder / recipe}", f"storage={project.storage}", *limits)
    done = command("train", project.config, "--inline", *given)
    assert done.status and "in strike" in done.err and "cannot be interrupted" in done.err
    assert (project.run().status, project.run().state.step) == ("stopped", 10)


@pytest.mark.slow
def test_a_command_finishes_and_exits_though_a_thread_of_the_hung_step_never_ends(project, tmp_path):
    recipe = project.add(f"""
    def strike(self):
        from concurrent.futures import ThreadPoolExecutor
        if self.run.step == 12 and not os.path.exists("{tmp_path}/once"):
            open("{tmp_path}/once", "w").close()
            with ThreadPoolExecutor(1) as pool:
                pool.submit(time.sleep, 3600).result()
""")
    given = (f"recipe={project.folder / recipe}", f"storage={project.storage}", "timeouts.step_seconds=1")
    assert finish(start("train", project.config, "--inline", "--json", *given), 120).json["step"] == 20


def test_a_function_has_no_steps_to_time():
    with pytest.raises(InputError, match=r"timeouts\.step_seconds steers a recipe's loop"):
        load_config({"experiment": "toy", "function": "toy.py:train", "timeouts": {"step_seconds": 5}})
