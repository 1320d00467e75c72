"""`resolve EXPERIMENT@best` over many runs of ten checkpoints each."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import keepbest
from benchmarks.measuring import report, take_turns, timed
from keepbest.store import finding
from keepbest.store.location import Location
from keepbest.store.names import step_folder
from tests.support.commands import command
from tests.support.s3 import Proxy
from tests.support.stores import write_run


def resolve_many(folder: Path, storage: str) -> None:
    """The runs are copies of one run's journal and of its best checkpoint, which is all that resolving reads."""
    run = write_run(folder, "model", [1 / n for n in range(1, 11)], keep_last=None)
    wanted = ("journal/", f"{step_folder(run.best.saved.step)}/")
    files = {path: (run.folder / path).read() for path in run.folder.walk() if path.startswith(wanted)}

    def copy(number: int) -> None:
        for path, data in files.items():
            (Location(storage) / f"toy/runs/{number}/{path}").replace(data)

    def resolve() -> None:
        outcome = command("resolve", "toy@best", "--storage", storage)
        assert outcome.status == 0, outcome.err

    for start, count in ((0, 100), (100, 1000)):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(copy, range(start, count)))
        whole = take_turns({"command": lambda: timed(resolve)}, 3)
        print(f"{count} runs: the whole command takes {whole.median('command'):.2f} s")
        if not Location(storage).is_local:
            _count_requests(storage, count)


def _count_requests(storage: str, count: int) -> None:
    with Proxy(os.environ["AWS_ENDPOINT_URL"]) as proxy, mock.patch.dict(os.environ, AWS_ENDPOINT_URL=proxy.url):
        keepbest.resolve("toy@best", storage)
        print(f"{count} runs: {len(proxy.requests)} requests")
        if count <= 100:
            proxy.rule = lambda method, path: time.sleep(0.02)
            together = timed(lambda: keepbest.resolve("toy@best", storage))
            with mock.patch.object(finding, "CONCURRENT_REQUESTS", 1):
                in_turn = timed(lambda: keepbest.resolve("toy@best", storage))
            report(f"{count} runs, with 20 ms added to each request", together, in_turn, "one at a time", None)
