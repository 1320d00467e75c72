import contextlib
import signal
from types import SimpleNamespace

from keepbest.cli import up
from tests.support.commands import cli


def test_up_stops_even_if_a_library_swallows_the_interrupt(ports, tmp_path, monkeypatch):
    stopped, looks = [], []

    def look():
        looks.append(True)
        assert len(looks) == 1, "It went on."
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)

    child = SimpleNamespace(stop=lambda: stopped.append(True), process=SimpleNamespace(poll=lambda: None))
    server = SimpleNamespace(name="Prefect", url="http://127.0.0.1:1", credentials="a:b", child=child)
    server.wait_until_ready = lambda: None
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://127.0.0.1:1")
    monkeypatch.setattr(up.start, "start_prefect", lambda *arguments: server)
    monkeypatch.setattr(up.terminal, "send_chatter_to_file", lambda: None)
    monkeypatch.setattr("keepbest.tracking.prefect.lost.report_lost_flows", look)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        assert cli("up", "--prefect-port", ports.take()).status == 0 and stopped
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
