"""Checksums of the files that training data came from, since a sample of its examples can miss a corrected one."""

import os
from collections.abc import Container, Iterable, Mapping
from pathlib import Path

import xxhash

from keepbest.recipe.opened import SMALL_BYTES
from keepbest.recipe.private_files import is_credential

_WHOLE_BYTES = 2**30
_BLOCKS, _BLOCK_BYTES = 1024, 2**16  # What is read of a larger file, evenly spread.
_OF_THE_SYSTEM = ("/etc/", "/usr/", "/lib/", "/run/")  # Libraries read certificates and time zones for the recipe.


def stamps_of(files: Iterable[str], root: Path | None, code: Container[str]) -> dict[str, str]:
    """Paths within the code's folder are relative, since it may move. Files that count as `code` are left out."""
    found = {}
    for file in map(Path, files):
        name = file.relative_to(root) if root and file.is_relative_to(root) else file
        is_hidden = any(part.startswith(".") for part in name.parts) or str(name).startswith(_OF_THE_SYSTEM)
        if is_hidden or str(name) in code or (stamp := _stamp(file)) is None:
            continue
        if file.stat().st_size > SMALL_BYTES or not is_credential(file.parent, file.name):
            found[str(name)] = stamp
    return found


def changed_since(stamps: Mapping[str, str], root: Path | None) -> list[str]:
    """A file that is gone may have been a cache, or the data may lie elsewhere on this machine."""
    return [name for name, stamp in stamps.items() if _stamp(Path(root or "", name)) not in (stamp, None)]


def _stamp(file: Path) -> str | None:
    if not (file.is_file() and os.access(file, os.R_OK)):
        return None
    size = file.stat().st_size
    stride = _BLOCK_BYTES if size <= _WHOLE_BYTES else size // _BLOCKS
    digest = xxhash.xxh3_128()
    with file.open("rb") as opened:
        for at in range(0, size, stride):
            digest.update(os.pread(opened.fileno(), _BLOCK_BYTES, at))
    return f"{size}-{digest.hexdigest()}"
