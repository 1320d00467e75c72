"""`python -m benchmarks.gpu [PART...] [--out FILE]`. It imports no torch, so a driver that hangs cannot stop it."""

import argparse
import signal
import sys
from pathlib import Path

from benchmarks.gpu.running import Part, run_parts

# By name: the function, and its deadline in seconds. With the time to unpack the wheels, they fit into ten minutes.
PARTS = {
    "device": ("suite.device", 45),
    "tests": ("suite.tests", 235),
    "steps": ("steps.steps", 85),
    "save": ("saving.pause", 70),
    "load": ("saving.load", 50),
    "memory": ("saving.memory", 50),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description="Test and measure keepbest on a GPU.")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"), help="the report (default: %(default)s)")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"No part is called {', '.join(sorted(unknown))}. There are: {', '.join(PARTS)}.")
    if not given.out.parent.is_dir() or given.out.is_dir():
        parser.error(f"--out must name a file in a folder that exists, and is {given.out}.")
    parts = [
        Part(name, [sys.executable, "-m", "benchmarks.gpu.part", function], seconds)
        for name, (function, seconds) in PARTS.items()
        if name in ("device", *(given.parts or PARTS))
    ]
    for number in (signal.SIGTERM, signal.SIGHUP):  # A part has a session of its own, which these would not reach.
        signal.signal(number, signal.default_int_handler)
    return 0 if run_parts(parts, given.out) else 1


if __name__ == "__main__":
    sys.exit(main())
