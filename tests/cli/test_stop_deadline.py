"""Inline, a stop ends a job whose step hangs, and leaves the run stopped and ready to resume."""

import os
import signal
import subprocess
import textwrap

import psutil
import pytest

from tests.support.commands import BIN, eventually, finish, start
from tests.support.projects import same_weights

# HANG is `how:rank`. To lock a mutex twice is to hang in a way that no signal interrupts.
HANGING = """
    def hang(self):
        import ctypes
        how, rank = os.environ.get("HANG", ":0").split(":")
        if not how or int(rank) != self.run.rank:
            return
        open(os.environ["HUNG"], "w").close()
        while how == "stubborn":
            try:
                time.sleep(3600)
            except BaseException:
                pass
        if how == "python":
            time.sleep(3600)
        library, mutex = (ctypes.PyDLL if how == "locked" else ctypes.CDLL)(None), ctypes.create_string_buffer(64)
        library.pthread_mutex_lock(mutex)
        library.pthread_mutex_lock(mutex)

    def train_step(self, batch):
        if self.run.step == 12:
            self.run._writer.wait()
            self.hang()
        return super().train_step(batch)

    def eval_step(self, batch):
        if not self.run._trains:
            self.hang()
        return super().eval_step(batch)
"""
LATE = "did not finish within 0.5 seconds"


def stopped(process, hung, number=signal.SIGTERM):
    """The outcome of a job that gets this signal once it hangs. None of its processes may outlast it."""
    try:
        eventually(lambda: hung.exists() or process.poll() is not None)
        others = psutil.Process(process.pid).children(recursive=True)
        os.kill(process.pid, number)
    finally:
        outcome = finish(process, 120)
    eventually(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in others), 20)
    assert "Traceback" not in outcome.err
    return outcome


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hang", "workers", "number", "status"),
    [
        ("python:0", 1, signal.SIGTERM, 1),
        ("stubborn:0", 1, signal.SIGTERM, 1),
        ("native:0", 1, signal.SIGINT, 1),
        ("locked:0", 2, signal.SIGTERM, -signal.SIGKILL),
        ("locked:1", 2, signal.SIGTERM, 1),
    ],
)
def test_a_command_ends_and_its_run_resumes_exactly(project, tmp_path, hang, workers, number, status):
    given = {"recipe": project.folder / project.add(HANGING), "workers": workers, "loader_workers": 1}
    words = [f"{key}={value}" for key, value in (given | {"timeouts.stop_seconds": 0.5}).items()]
    process = start(
        "train", project.config, "--inline", "--storage", project.storage, *words, HANG=hang, HUNG=tmp_path / "hung"
    )
    outcome = stopped(process, tmp_path / "hung", number)

    assert outcome.status == status and LATE in outcome.err
    assert (project.run().status, project.run().state.step) == ("stopped", 10) and LATE in project.run().state.message
    for run in ("first", "unbroken"):
        project.train(run=run, **given | {"recipe": str(given["recipe"])})
    assert same_weights(project.weights(), project.weights("unbroken"))


@pytest.mark.slow
def test_an_evaluation_that_hangs_in_native_code_ends_too(project, tmp_path):
    project.train(recipe=project.add(HANGING), epochs=1)
    words = ["toy", "timeouts.stop_seconds=0.5", "--inline", "--storage", project.storage]
    outcome = stopped(start("evaluate", *words, HANG="native:0", HUNG=tmp_path / "hung"), tmp_path / "hung")
    assert outcome.status == 1 and project.run().status == "finished"


def caller(project, hung, hang):
    given = {"recipe": str(project.folder / project.add(HANGING)), "storage": project.storage}
    script = f"""
        import keepbest
        try:
            keepbest.train({str(project.config)!r}, {given | {"timeouts.stop_seconds": 0.5}!r})
        except BaseException as error:
            print(type(error).__name__, error)
    """
    return subprocess.Popen(
        [BIN / "python", "-c", textwrap.dedent(script)],
        env=os.environ | {"HANG": hang, "HUNG": str(hung)},
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


@pytest.mark.slow
@pytest.mark.parametrize(("number", "error"), [(signal.SIGTERM, "StoppedError"), (signal.SIGINT, "KeyboardInterrupt")])
def test_a_caller_gets_an_exception_and_lives_on(project, tmp_path, number, error):
    outcome = stopped(caller(project, tmp_path / "hung", "python:0"), tmp_path / "hung", number)
    assert outcome.status == 0 and outcome.out.startswith(error) and LATE in outcome.out
    assert project.run().status == "stopped"


@pytest.mark.slow
def test_ctrl_c_never_ends_a_callers_process_and_sigterm_does(project, tmp_path):
    process = caller(project, tmp_path / "hung", "native:0")
    try:
        eventually(lambda: (tmp_path / "hung").exists())
        os.kill(process.pid, signal.SIGINT)
        assert any("It stops as soon as that returns" in line for line in process.stderr)
        assert project.run().status == "stopped" and process.poll() is None
    finally:
        outcome = stopped(process, tmp_path / "hung")
    assert outcome.status == 1


def test_a_callers_own_wake_up_pipe_hears_its_signals_and_is_put_back(project):
    recipe = project.add("""
    def train_step(self, batch):
        import select, signal
        if self.run.step == 1:
            signal.raise_signal(signal.SIGUSR1)
            assert select.select([int(os.environ["PIPE"])], [], [], 60)[0]
        return super().train_step(batch)
""")
    reading, writing = os.pipe2(os.O_NONBLOCK)
    handler, before = signal.signal(signal.SIGUSR1, lambda *_: None), signal.set_wakeup_fd(writing)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PIPE", str(reading))
            project.train(recipe=recipe, epochs=1)
        assert signal.SIGUSR1 in os.read(reading, 99)
    finally:
        assert signal.set_wakeup_fd(before) == writing
        signal.signal(signal.SIGUSR1, handler)
        os.close(reading)
        os.close(writing)


def test_sigterm_to_a_process_that_the_recipe_forked_is_no_stop(project):
    recipe = project.add("""
    def train_step(self, batch):
        import signal
        if self.run.step == 1 and not (child := os.fork()):
            signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
            signal.raise_signal(signal.SIGTERM)
        if self.run.step == 1:
            os.waitpid(child, 0)
            time.sleep(0.5)
        return super().train_step(batch)
""")
    assert project.train(recipe=recipe, epochs=1, timeouts__stop_seconds=0.01).status == "finished"
