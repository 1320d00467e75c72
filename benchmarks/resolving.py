"""`@best`, `ls`, `rm` of one run and an idle `gc`, on an experiment of 1,000 finished runs of ten saves each."""

import itertools
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.measuring import take_turns, timed
from keepbest.store.index import FOLDER
from keepbest.store.location import Location
from keepbest.system.home import home
from tests.support.commands import command
from tests.support.s3 import Proxy
from tests.support.stores import own_run

RUNS = 1000
MOST_REQUESTS = {"@best": 50, "ls": 50, "rm": 100, "gc": 100}


def resolve_many(folder: Path, storage: str) -> None:
    """Each command is a new process. In a bucket it is asked with no index, and then a second time."""
    _fill(folder, Location(storage))
    numbers = itertools.count()
    commands: dict[str, Callable[[], tuple[str, ...]]] = {
        "@best": lambda: ("resolve", "toy@best"),
        "ls": lambda: ("ls", "toy"),
        "gc": lambda: ("gc", "--yes"),
        "rm": lambda: ("rm", f"toy/{next(numbers)}", "--yes"),
    }
    for name, words in commands.items():

        def ask(words: Callable[[], tuple[str, ...]] = words, **environment: str) -> None:
            outcome = command(*words(), "--storage", storage, **environment)
            assert outcome.status == 0, outcome.err

        if Location(storage).is_local:
            print(f"{name}: {take_turns({name: lambda: timed(ask)}, 3).median(name):.2f} s")
        else:
            _compare(name, ask)


def _compare(name: str, ask: Callable[..., None]) -> None:
    def ask_first(**environment: str) -> None:
        shutil.rmtree(home() / FOLDER, ignore_errors=True)
        ask(**environment)

    with Proxy(os.environ["AWS_ENDPOINT_URL"]) as proxy:
        ask_first(AWS_ENDPOINT_URL=proxy.url)
        first = len(proxy.requests)
        ask(AWS_ENDPOINT_URL=proxy.url)
        second = len(proxy.requests) - first
    verdict = "met" if second <= MOST_REQUESTS[name] else "MISSED"
    print(f"{name}: {first:,} requests the first time, {second:,} the second (target {MOST_REQUESTS[name]}: {verdict})")
    times = take_turns({"the first time": lambda: timed(ask_first), "again": lambda: timed(ask)}, 3, warm_up=False)
    times.report(f"{name}, the second time", "again", "the first time", None)


def _fill(folder: Path, storage: Location) -> None:
    """Whole copies of one run, since a listing costs by the file. They share the weights of a frozen base."""
    run = own_run(folder, "toy/model", *(1 / n for n in range(1, 11)))
    for path in (run.home / "shared").walk():
        (storage / f"toy/shared/{path}").replace((run.home / f"shared/{path}").read())
    files = {path: (run.folder / path).read() for path in run.folder.walk() if path not in run.state.borrowed}

    def copy(number: int) -> None:
        for path, data in files.items():
            (storage / f"toy/runs/{number}/{path}").replace(data)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(copy, range(RUNS)))
    print(f"{RUNS:,} runs of {len(files)} files each", flush=True)
