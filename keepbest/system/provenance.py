"""What a run records about the code and the machine that started it."""

import functools
import getpass
import logging
import platform
import re
import subprocess
from collections.abc import Collection, Iterable, Mapping
from importlib import metadata
from typing import Any

from keepbest import __version__
from keepbest.errors import listing
from keepbest.system.secrets import holds_secret

log = logging.getLogger(__name__)

_PACKAGES = ("torch", "numpy", "ray", "prefect", "mlflow", "fsspec", "s3fs", "transformers", "lightning", "keras")
_FOR_SERVING = (
    "fsspec",
    "mlflow",
    "numpy",
    "pandas",
    "psutil",
    "pyarrow",
    "pydantic",
    "ruamel-yaml",
    "torch",
    "xxhash",
)
_LONGEST_DIFF = 2**20


def git_state(folder: str, stored: Collection[str]) -> dict[str, Any] | None:
    """The commit, and how the files that the run stores differ from it. Not the remote, whose URL may hold a token."""

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "--literal-pathspecs", "-C", folder, *arguments]
        return subprocess.run(command, capture_output=True, check=True, timeout=20).stdout.decode(errors="replace")

    try:
        state: dict[str, Any] = {"commit": git("rev-parse", "HEAD").strip()}
        state["dirty"] = bool(git("status", "--porcelain", "-uno"))
    except (OSError, subprocess.SubprocessError):
        return None
    if not state["dirty"]:
        return state
    diff = ("diff", "--no-ext-diff", "--no-textconv", "--no-color", "--no-relative", "--no-renames", "HEAD")
    try:
        prefix, kept, left_out = git("rev-parse", "--show-prefix").removesuffix("\n"), "", []
        for name in filter(None, git(*diff, "--name-only", "-z", "--").split("\0")):
            is_stored = name.startswith(prefix) and (path := name.removeprefix(prefix)) in stored
            part = git(*diff, "--src-prefix=a/", "--dst-prefix=b/", "--", path) if is_stored else ""
            fits = part and "\nBinary files " not in part and len(kept) + len(part) <= _LONGEST_DIFF
            if fits and not holds_secret(re.sub(r"(?m)^[-+]", "", part).encode()):  # It may take a secret out.
                kept += part
            else:
                left_out.append(name)
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("The uncommitted changes are not recorded, since git diff failed: %s", error)
        return state
    return state | {"diff": kept} | ({"left_out": left_out} if left_out else {})


def package_versions(modules: Iterable[str] = ()) -> dict[str, str]:
    """Of keepbest's own tools, of the distributions that hold these top-level modules, and of all that those need."""
    versions = {name: version for name in _PACKAGES if (version := _version(name))} | _needed_by(modules)
    return {"python": platform.python_version(), "keepbest": __version__} | dict(sorted(versions.items()))


def requirements(recorded: Mapping[str, str], imported: Iterable[str], own: Iterable[str]) -> list[str]:
    """For serving: of a run's `package_versions`, those that are there for what its code has `imported`.

    The code's `own` modules come with it, and so does keepbest.
    """
    unneeded = set(_unused_tools(frozenset(imported)))
    unneeded |= {"python", "keepbest", *map(_normalised, _distributions_of(frozenset(own)))}
    versions = {name: _version(name) for name in _FOR_SERVING} | dict(recorded)
    pins = {name: f"=={version.partition('+')[0]}" if version else "" for name, version in versions.items()}
    return [name + pins[name] for name in sorted(pins.keys() - unneeded)]


@functools.cache
def _unused_tools(imported: frozenset[str]) -> frozenset[str]:
    """Every checkpoint of a run asks this, and reading what each package needs takes a tenth of a second."""
    return frozenset(_PACKAGES) - _needed_by(imported).keys() - set(_FOR_SERVING)


def _normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _needed_by(modules: Iterable[str]) -> dict[str, str]:
    versions = {}
    waiting, seen = [*_distributions_of(frozenset(modules))], {"keepbest"}
    while waiting:
        if (name := _normalised(waiting.pop())) not in seen and (version := _version(name)):
            seen.add(name)
            versions[name] = version
            needs = (need for need in metadata.requires(name) or () if "extra" not in need.partition(";")[2])
            waiting += [re.split(r"[^\w.-]", need)[0] for need in needs]
    return versions


def warn_of_other_versions(recorded: Mapping[str, str], what: str) -> None:
    """A package that is absent here is evidently not needed, or else its import will say so."""
    own = {"python": platform.python_version(), "keepbest": __version__}
    now = {name: own.get(name) or _version(name) for name in recorded}
    if other := [
        f"{name} {then} (now {now[name]})" for name, then in recorded.items() if now[name] not in (None, then)
    ]:
        log.warning("%s was trained under other versions, so results may differ: %s.", what, listing(other, 12))


@functools.cache
def _distributions_of(modules: frozenset[str]) -> tuple[str, ...]:
    """Reading every distribution's list of files is slow, so each trial of a sweep gets the first one's answer."""
    holders = metadata.packages_distributions() if modules - set(_PACKAGES) else {}
    # An editable install may list no modules, so a module's own name is tried as well.
    return tuple(name for module in sorted(modules) for name in (*holders.get(module, ()), module) if name)


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except (metadata.PackageNotFoundError, ValueError):
        return None


def user_name() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return None
