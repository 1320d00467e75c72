"""The files of a project that are not shared: ignored by git, closed to others, or named like credentials."""

import os
import re
import stat
import subprocess
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from keepbest.system.secrets import holds_secret, is_secret

_OWN_EXAMPLES = Path(__file__).parents[1]  # They are public, though git ignores the environment that holds them.
# Such a name keeps a file's content out of the store. A wrong match costs a copy, since the checksum is still compared.
_CREDENTIALS_NAME = re.compile(
    r"(^|[^a-z])(secrets?|token|credentials?|creds|passwords?|keys?|apikey|auth|kaggle|service.account|env|pem)([^a-z]|$)"
)


def private_among(root: Path, paths: Iterable[str]) -> set[str]:
    """`paths` are relative to `root`. A symbolic link is private if it, or what it leads to, is."""
    private, folders = set(), defaultdict[Path, list[tuple[str, str]]](list)
    for path in paths:
        if (file := root / path).is_relative_to(_OWN_EXAMPLES):
            continue
        if (
            _is_named_as_a_credential(path)
            or _is_closed(file)
            or any(_is_closed(root / folder) for folder in Path(path).parents[:-1])
        ):
            private.add(path)
        for place in {file.parent.resolve() / file.name, file.resolve()}:
            folders[place.parent].append((place.name, path))
    for folder, entries in folders.items():
        ignored = _ignored(folder, [name for name, _ in entries])
        private.update(path for name, path in entries if name in ignored)
    return private


def is_credential(root: Path, path: str) -> bool:
    """Whether the file's content is the secret that its name suggests. Renewing a secret is no change to a run."""
    if not _is_named_as_a_credential(path):
        return False
    data = (root / path).read_bytes()
    return holds_secret(data) or is_secret(Path(path).stem, data.decode(errors="replace").strip())


def _is_named_as_a_credential(path: str) -> bool:
    """A module such as `env.py` is code, and is judged by its content alone."""
    return not path.endswith(".py") and _CREDENTIALS_NAME.search(path.lower()) is not None


def _is_closed(path: Path) -> bool:
    others = stat.S_IXGRP | stat.S_IXOTH if path.is_dir() else stat.S_IRGRP | stat.S_IROTH
    return not path.stat().st_mode & others


def _ignored(folder: Path, names: list[str]) -> set[str]:
    """Git is asked in each folder, which may be a submodule's. If it cannot answer, no file is known to be shared."""
    if not any((above / ".git").exists() for above in (folder, *folder.parents)):
        return set()
    asked = b"".join(os.fsencode(f"./{name}\0") for name in names)
    try:
        command = ["git", "--no-optional-locks", "-C", str(folder), "check-ignore", "-z", "--stdin"]
        answer = subprocess.run(command, input=asked, capture_output=True, timeout=20)
    except (OSError, subprocess.SubprocessError):
        return set(names)
    if answer.returncode > 1:
        return set(names)
    return {name.removeprefix("./") for name in os.fsdecode(answer.stdout).split("\0")}
