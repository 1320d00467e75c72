"""Kill, pause and starve jobs at random moments, and compare the end with an unbroken job's."""

import argparse
import contextlib
import logging
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.chaos import flows, inline
from benchmarks.chaos.arena import PROGRAMS, STORES, Arena
from benchmarks.chaos.census import cpu_seconds
from benchmarks.chaos.verdicts import BrokenPromiseError, Cell
from keepbest.errors import KeepbestError


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--inline", type=int, default=1000, metavar="N", help="kills of inline jobs")
    through = parser.add_mutually_exclusive_group()
    through.add_argument("--flows", type=int, default=40, metavar="N", help="kills through Prefect and Ray")
    through.add_argument("--kills", type=int, metavar="N", help="kills through Prefect and Ray, on each store")
    parser.add_argument("--seed", type=int, default=0, help="it fixes the choices, and not the machine's timing")
    parser.add_argument("--stores", nargs="+", choices=STORES, default=STORES)
    parser.add_argument("--workloads", nargs="+", choices=inline.WORKLOADS, default=inline.WORKLOADS)
    options = parser.parse_args()
    if options.kills is not None:
        options.flows = options.kills * len(options.stores)
    return options


def _torment(arena: Arena, cell: Cell, kills: int, seed: int) -> None:
    """A failure ends this row of the table, and no other."""
    print(f"{', '.join(cell)}: {kills} kills", flush=True)
    began, used, path = time.monotonic(), cpu_seconds(), flows if cell.path == "flow" else inline
    try:
        path.torment(arena, cell, kills, random.Random(f"{seed} {' '.join(cell)}"))
    except (BrokenPromiseError, KeepbestError) as error:
        arena.tally.failures[cell] = str(error)
        arena.census.end_strays()
        print(f"  FAILED: {error}", flush=True)
    counts = arena.tally.counts[cell]
    counts["seconds"], counts["CPU seconds"] = round(time.monotonic() - began), round(cpu_seconds() - used)


def main() -> int:
    options = _options()
    if missing := [PROGRAMS[s] for s in options.stores if s in PROGRAMS and not shutil.which(PROGRAMS[s])]:
        sys.exit(f"This needs {' and '.join(missing)} on PATH, or fewer --stores. See .ci/run for how to install them.")
    shares = inline.share_out(options.inline, options.stores, options.workloads)
    shares |= flows.share_out(options.flows, options.stores, options.workloads)
    if not shares:
        sys.exit("These options leave nothing to kill.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logging.getLogger("keepbest").setLevel(logging.WARNING)
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"Seed {options.seed}. Logs and stores are in {folder}, which stays unless every check passes.", flush=True)
    with contextlib.ExitStack() as stack:
        arena = Arena(folder, options.stores, stack)
        for cell, kills in shares.items():
            try:
                _torment(arena, cell, kills, options.seed)
            except KeyboardInterrupt:
                arena.tally.failures[cell] = "interrupted before its checks"
                break
    arena.tally.show()
    if not arena.tally.failures:
        shutil.rmtree(folder)
    return 1 if arena.tally.failures else 0


if __name__ == "__main__":
    sys.exit(main())
