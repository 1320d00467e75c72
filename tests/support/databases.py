"""Empty databases of Prefect and MLflow, whose tables take seconds to make and no time to copy."""

import contextlib
import sqlite3

import pytest

from keepbest.tracking.servers import start

FILES = {"prefect": "prefect/prefect.db", "mlflow": "mlflow/mlflow.db"}


class Databases:
    """Each is made on first use, as keepbest makes it, in a home that no test uses."""

    def __init__(self, home):
        self._home = home

    def copy_to(self, home, name):
        """The rest of a home, such as its passwords, is left for keepbest to make."""
        original, copy = self._home / FILES[name], home / FILES[name]
        if not original.exists():
            self._make(name)
        copy.parent.mkdir(parents=True, exist_ok=True)
        with (
            contextlib.closing(sqlite3.connect(original)) as source,
            contextlib.closing(sqlite3.connect(copy)) as target,
        ):
            source.backup(target)  # The file alone may lack what is still in its write-ahead log.

    def _make(self, name):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("KEEPBEST_HOME", str(self._home))
            if name == "prefect":
                start.start_prefect().child.stop()
            else:
                from keepbest.tracking.mlflow.database import create_if_absent

                create_if_absent()
