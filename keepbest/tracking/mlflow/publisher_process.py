"""The process that talks to MLflow for a flow. Requests arrive on standard input, and events answer them."""

import json
import os
import queue
import signal
import sys
import threading
import time
from typing import Any

from keepbest.store.location import Location
from keepbest.store.runs import read_run
from keepbest.system.cores import stand_back
from keepbest.tracking.servers import addresses

_POLL_SECONDS = 2


def main() -> None:
    addresses.keep_libraries_quiet()
    os.nice(5)  # Training comes first.
    stand_back(True)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # If the flow is killed, use the grace period to say so.
    requests: queue.Queue[dict[str, Any] | None] = queue.Queue()

    def read() -> None:
        for line in sys.stdin:
            requests.put(request := json.loads(line))
            stand_back(request["do"] in ("follow", "later"))
        stand_back(False)
        requests.put(None)

    threading.Thread(target=read, daemon=True).start()
    # MLflow is imported last, so that its telemetry is already off and its import does not slow the training.
    from keepbest.tracking.mlflow.session import Session

    session, followed = Session(), ""
    session.attempt(session.check, now=True)
    while True:
        try:
            request = requests.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            if followed:
                session.attempt(lambda: session.run(followed, final=False), now=False)  # noqa: B023
            continue
        if request is None:
            break
        if request["do"] == "follow":
            followed = request["uri"]
        elif request["do"] == "later":
            session.attempt(lambda: session.trial(request["uri"]), now=False)  # noqa: B023
        else:
            followed, method = "", getattr(session, request.pop("do"))
            session.channel.send("done", links=session.attempt(lambda: method(**request), now=True))  # noqa: B023
    if followed:
        _outlast_the_driver(followed)
        session.attempt(lambda: session.run(followed), now=True)
    os._exit(0)


def _outlast_the_driver(uri: str) -> None:
    """The flow is gone. Its driver is saving and stopping, and MLflow should hear how that ends."""
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline and (run := read_run(Location(uri))) and run.status == "running":
        time.sleep(0.25)


if __name__ == "__main__":
    main()
