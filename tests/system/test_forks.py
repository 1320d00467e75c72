import os
import signal
import socket
import subprocess
import sys

import pytest

from keepbest.system import forks
from keepbest.system.processes import Child, lives
from tests.support.commands import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks its jobs.")

SERVER = """
import os, sys
from keepbest.system import forks

seen, listener = [], forks.listen(sys.argv[1])
print("listening", flush=True)
exec(forks.serve(listener, lambda variables, code: "decline" not in variables, new_session=True))
"""


@pytest.fixture
def server(tmp_path):
    (folder := tmp_path / ("long" * 40)).mkdir()
    path = str(folder / "socket")
    command = [sys.executable, "-c", SERVER, path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"OF_THE_SERVER": "1"}) as process:
        assert process.stdout.readline() == b"listening\n"
        process.path = path
        yield process
        process.kill()


def run(server, code, **variables):
    reading, writing = os.pipe()
    fork = forks.ask(server.path, variables, (0, writing, writing), code)
    os.close(writing)
    with open(reading) as output:
        return output.read().strip(), fork and fork.wait()


def test_a_fork_has_its_askers_folder_and_variables_and_nothing_of_another_fork(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "seen.append(1); print(seen, dict(os.environ), os.getcwd(), os.getsid(0) == os.getpid())"
    assert run(server, code, FIRST="é") == (f"[1] {{'FIRST': 'é'}} {tmp_path} True", 0)
    assert run(server, code, SECOND="2") == (f"[1] {{'SECOND': '2'}} {tmp_path} True", 0)


def test_the_asker_hears_how_its_fork_ended(server):
    assert run(server, "sys.exit(3)") == ("", 3)
    assert run(server, "os.kill(os.getpid(), 9)") == ("", -9)


def test_there_is_no_fork_if_the_server_declines_or_has_gone(server, tmp_path):
    assert run(server, "print(1)", decline="") == ("", None)
    server.kill()
    server.wait()
    assert run(server, "print(1)") == ("", None)
    assert forks.ask(str(tmp_path / "no/such"), {}, (0, 1, 2), "") is None


def test_an_asker_that_dies_midway_does_not_end_the_server(server, monkeypatch):
    monkeypatch.chdir(os.path.dirname(server.path))
    for sent in (b"", b'.["/", {'):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect("socket")
            connection.sendall(sent)
    assert run(server, "print(1)") == ("1", 0)


def test_a_fork_outlives_its_server_and_is_stopped_like_any_child(server):
    fork = forks.ask(server.path, {}, (0, 1, 2), "import time; time.sleep(600)")
    child = Child(fork, grace=60)
    server.kill()
    server.wait()
    assert fork.poll() is None and lives(fork.pid)
    child.stop()
    assert fork.returncode == -signal.SIGTERM
    eventually(lambda: not lives(fork.pid))
