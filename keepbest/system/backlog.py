"""The runs that inline jobs have touched, noted in the home folder until a flow has shown them to MLflow."""

import contextlib
import hashlib
from collections.abc import Iterator

from keepbest.errors import InputError
from keepbest.system.home import home, home_folder

_FOLDER = "unsynced"


def note_run(uri: str) -> None:
    with contextlib.suppress(InputError, OSError):  # `keepbest sync` needs no note.
        data = uri.encode(errors="surrogateescape")
        (home_folder(_FOLDER) / hashlib.sha256(data).hexdigest()[:32]).write_bytes(data)


def noted_runs(prefix: str) -> Iterator[str]:
    """Those whose URIs start so. A note is dropped when the next run is asked for."""
    for note in sorted((home() / _FOLDER).glob("*")):
        with contextlib.suppress(FileNotFoundError):  # Another flow has been quicker.
            if (uri := note.read_bytes().decode(errors="surrogateescape")).startswith(prefix):
                yield uri
                note.unlink()
