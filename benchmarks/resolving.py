"""`resolve EXPERIMENT@best` over many runs of ten checkpoints each."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import keepbest
from benchmarks.measuring import medians, report, timed
from keepbest.store import runs
from keepbest.store.location import Location
from tests.support.buckets import Proxy
from tests.support.commands import command
from tests.support.stores import write_run


def resolve_many(folder: Path, storage: str) -> None:
    """The runs are copies of one run's journal, which is all that resolving reads."""
    journal = write_run(folder, "model", [1 / n for n in range(1, 11)], keep_last=None).folder / "journal"
    entries = {name: (journal / name).read() for name in journal.names()}

    def copy(number: int) -> None:
        for name, data in entries.items():
            (Location(storage) / f"toy/runs/{number}/journal/{name}").replace(data)

    for start, count in ((0, 100), (100, 1000)):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(copy, range(start, count)))
        whole = medians({"command": lambda: timed(lambda: command("resolve", "toy@best", "--storage", storage))}, 3)
        print(f"{count} runs: the whole command takes {whole['command']:.2f} s")
        if not Location(storage).is_local:
            _count_requests(storage, count)


def _count_requests(storage: str, count: int) -> None:
    with Proxy(os.environ["AWS_ENDPOINT_URL"]) as proxy, mock.patch.dict(os.environ, AWS_ENDPOINT_URL=proxy.url):
        keepbest.resolve("toy@best", storage)
        print(f"{count} runs: {len(proxy.requests)} requests")
        if count <= 100:
            proxy.rule = lambda method, path: time.sleep(0.02)
            together = timed(lambda: keepbest.resolve("toy@best", storage))
            with mock.patch.object(runs, "CONCURRENT_REQUESTS", 1):
                in_turn = timed(lambda: keepbest.resolve("toy@best", storage))
            report(f"{count} runs, with 20 ms added to each request", together, in_turn, "one at a time", None)
