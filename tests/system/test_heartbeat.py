import threading

from keepbest.errors import StoreError
from keepbest.system.heartbeat import Heartbeat


def test_a_heartbeat_outlasts_an_outage_and_ends_when_stopped():
    beats, recovered = [], threading.Event()

    def beat():
        beats.append(threading.current_thread())
        if len(beats) < 3:
            raise StoreError("The store is down.")
        recovered.set()

    heartbeat = Heartbeat("test", 0.001, beat)
    assert recovered.wait(10)
    heartbeat.stop()
    assert not beats[0].is_alive()
