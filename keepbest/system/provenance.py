"""What a run records about the code and the machine that started it."""

import contextlib
import getpass
import platform
import subprocess
from importlib import metadata
from typing import Any

from keepbest import __version__

_PACKAGES = ("torch", "numpy", "ray", "prefect", "mlflow", "fsspec", "s3fs", "transformers", "lightning", "keras")


def git_state(folder: str) -> dict[str, Any] | None:
    """The commit, and whether tracked files differ from it. Not the remote, whose URL may hold a token."""

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", folder, *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=20).stdout.strip()

    try:
        return {"commit": git("rev-parse", "HEAD"), "dirty": bool(git("status", "--porcelain", "-uno"))}
    except (OSError, subprocess.SubprocessError):
        return None


def package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "keepbest": __version__}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def user_name() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return None
