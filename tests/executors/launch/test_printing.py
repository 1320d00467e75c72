import io
import os
import shutil

from keepbest.system import events, home, logs
from keepbest.system.events import Throttle


def test_a_flood_of_lines_goes_in_batches_and_none_is_lost():
    channel = events.Channel(stream := io.StringIO())
    throttle, lines = Throttle(channel), [f"line {number}" for number in range(100_000)]
    for line in lines:
        if throttle.admits(line):
            channel.send("log", message=line)
    throttle.close()
    *sent, last = map(events.decode, stream.getvalue().splitlines())
    assert [line for event in sent for line in (event.get("text") or event["message"]).split("\n")] == lines
    assert len(sent) < 2000 and sent[999]["kind"] == "log" and last["message"].endswith(lines[-1])


def test_a_full_home_disk_sends_the_log_elsewhere(monkeypatch, tmp_path, said):
    monkeypatch.setattr(shutil, "disk_usage", lambda path, usual=shutil.disk_usage: usual(path)._replace(free=0))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    logs.chatter("kept\n")
    assert not logs.log_file().is_relative_to(home.home()) and logs.log_file().read_text() == "kept\n"
    assert "is full" in said()


def test_a_log_that_cannot_grow_stops_nothing():
    with open("/dev/full", "w") as full:
        os.dup2(full.fileno(), logs.log_stream().fileno())
    logs.chatter("dropped\n")
    assert logs.log_file().read_text() == ""
