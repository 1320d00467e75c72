"""What the fork server holds, and what its children run.

The server pays for the imports once. It never runs a job or opens a store, since neither survives a fork.
"""

import contextlib
import functools
import gc
import importlib
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from unittest import mock

from keepbest.cli import main
from keepbest.system.provenance import package_versions
from tests.support.faults import at_operation

# Not keepbest.store.backends.blobs, which refuses to work in a fork of the process that imported it.
_IMPORTED_BY_JOBS = (
    "numpy.ma",
    "s3fs",
    "torch._dynamo",
    "keepbest.executors.calls",
    "keepbest.executors.inline.executor",
    "keepbest.jobs.dispatch",
    "keepbest.jobs.evaluate",
    "keepbest.jobs.sweep",
    "keepbest.store.backends.s3",
    "keepbest.tracking.mlflow.publisher",
)

for _name in _IMPORTED_BY_JOBS:
    importlib.import_module(_name)
# Or each start would read the metadata of some fifty packages again.
mock.patch.multiple(
    metadata, version=functools.cache(metadata.version), requires=functools.cache(metadata.requires)
).start()
package_versions(["torch", "numpy"])
gc.freeze()  # Or each child's first collection would copy every page.


def run(arguments: Sequence[str], environment: Mapping[str, str], log: Path, fault: tuple[int, str] | None) -> None:
    """`fault` makes a folder fail, as the arguments of `at_operation`."""
    os.environ.update(environment)
    tempfile.tempdir = None
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    with at_operation(*fault) if fault else contextlib.nullcontext():
        sys.exit(main.run(arguments))
