"""Starting processes quickly. Most of a short job is imports, and a third of those is garbage collection.

`python -m keepbest.system.startup MODULE ARGUMENTS...` runs another module that way.
"""

import gc
import runpy
import sys

_USUAL, _RARELY = gc.get_threshold(), (100_000, 20, 20)

# Unless the user says otherwise, every worker and every resume goes through a `set` of names in the same order.
SAME_HASHES = {"PYTHONHASHSEED": "0"}


def collect_rarely() -> None:
    gc.set_threshold(*_RARELY)


def collect_as_usual() -> None:
    """For a process that goes on to hold tensors, which must not linger in cycles. It only undoes `collect_rarely`."""
    if gc.get_threshold() == _RARELY:
        gc.freeze()
        gc.set_threshold(*_USUAL)


if __name__ == "__main__":
    collect_rarely()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
