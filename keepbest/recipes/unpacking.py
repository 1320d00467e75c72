"""A folder from which a bundle can run: its own if that holds this version, or else a copy."""

import contextlib
import os
from pathlib import Path

from keepbest.errors import InputError
from keepbest.recipes.source import Bundle, read_matching, source_checksum

_LEVELS_ABOVE = 2


def own_folder(bundle: Bundle) -> Path | None:
    root = Path(bundle.code.root or "")
    try:
        same = all(source_checksum((root / path).read_bytes()) == wanted for path, wanted in bundle.checksums.items())
    except OSError:
        return None
    return root if bundle.code.root and same else None


def unpack(bundle: Bundle, top: Path) -> Path:
    """The bundle's files, amid links to whatever else lies where they came from, such as their data."""
    origin = Path(bundle.origin or "/code")
    source = origin.parents[:_LEVELS_ABOVE][-1] if origin.parents else origin
    root, files = top / origin.relative_to(source), bundle.files
    for path, expected in bundle.checksums.items():
        if (data := files[path] if path in files else read_matching(path, expected, bundle.origin)) is None:
            raise InputError(
                f"{path} was not sent to the cluster, since git ignores it, only its owner may read it, or it holds a "
                f"secret. Name it under include, or put the same file on the nodes, as {origin / path}."
            )
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(data)
    for made in [top, *(path for path in top.rglob("*") if path.is_dir())] if bundle.origin else ():
        with contextlib.suppress(OSError):
            for other in (source / made.relative_to(top)).iterdir():
                if other.name != "__pycache__" and not (made / other.name).exists():
                    (made / other.name).symlink_to(other)
    return root


def current_folder(bundle: Bundle, root: Path) -> Path | None:
    """The copy of the folder that the user was in, unless a cluster's `working_dir` has given the job its own."""
    if bundle.started_in is None or str(root) == bundle.origin:
        return None
    was_there = Path.cwd() == Path(os.path.normpath(Path(str(bundle.origin), bundle.started_in)))
    others = [os.path.relpath(path, bundle.started_in) for path in bundle.checksums if not path.endswith(".py")]
    needed = others and (was_there or not any(map(os.path.exists, others)))
    return root / bundle.started_in if needed and (root / bundle.started_in).is_dir() else None
