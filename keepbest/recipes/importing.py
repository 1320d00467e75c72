"""Importing a user's code, and showing its errors without keepbest's own frames."""

import contextlib
import importlib
import importlib.util
import os
import sys
import tempfile
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from keepbest.errors import InputError, KeepbestError, RecipeError, did_you_mean, listing
from keepbest.recipes.opened import OpenedFiles
from keepbest.recipes.reach import is_keepbest_file
from keepbest.recipes.source import Bundle, source_checksum

_MIRRORED_LEVELS = 3  # The code's own folder, and two above it.


@dataclass
class Imported:
    """Where imported code runs from, and what it has read."""

    root: Path | None = None
    folder: Path | None = None  # Its current folder, where that must be another than the process's.
    at_import: OpenedFiles = field(default_factory=OpenedFiles)
    opened: OpenedFiles = field(default_factory=OpenedFiles)


_imported: WeakKeyDictionary[Any, Imported] = WeakKeyDictionary()
_unpacked: dict[str, Path] = {}


def imported(code: Any) -> Imported:
    return _imported.setdefault(code, Imported())


@contextlib.contextmanager
def running(code: Any) -> Iterator[Imported]:
    """For one job: relative paths lead to this version's files, and what it reads is noted."""
    found = imported(code)
    found.opened = found.at_import.copy()
    with contextlib.chdir(found.folder or Path.cwd()), found.opened.watching():
        yield found


def import_code(bundle: Bundle) -> Any:
    """The named class or function: from its own folder if that holds this version, else from the bundle."""
    code, opened = bundle.code, OpenedFiles()
    root = (
        (Path(code.root) if code.root and _holds(Path(code.root), bundle) else _unpack(bundle)) if code.file else None
    )
    folder = _current_folder(bundle, root) if root else None
    try:
        with contextlib.chdir(folder or Path.cwd()), opened.watching():
            module = _import_files(bundle, root) if root else importlib.import_module(code.module)
    except Exception as error:
        raise InputError(f"{code} cannot be imported:\n{user_traceback(error)}") from None
    if not hasattr(module, code.name):
        defined = [name for name, value in vars(module).items() if getattr(value, "__module__", 0) == module.__name__]
        raise InputError(
            f'{code.file or code.module} has no "{code.name}".{did_you_mean(code.name, defined)} '
            f"It defines: {listing(defined)}."
        )
    if isinstance(found := getattr(module, code.name), type):
        _imported.setdefault(found, Imported(root, folder, opened)).folder = folder
    return found


@contextlib.contextmanager
def users_code(what: str) -> Iterator[None]:
    try:
        yield
    except KeepbestError:
        raise
    except (Exception, SystemExit) as error:
        raise RecipeError(f"{what} failed:\n{user_traceback(error)}") from None


def user_traceback(error: BaseException) -> str:
    """The traceback from the first frame of the user's code on."""
    summary = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in summary.stack if not _is_ours(frame.filename)]
    summary.stack = traceback.StackSummary.from_list(frames or summary.stack)
    return "".join(summary.format()).rstrip()


def _is_ours(filename: str) -> bool:
    return is_keepbest_file(filename) or "importlib" in filename or filename.endswith("contextlib.py")


def _import_files(bundle: Bundle, root: Path) -> ModuleType:
    code = bundle.code
    file = root / str(code.file)
    _put_first(root, [path for path in bundle.checksums if path.endswith(".py")])
    if "/" in str(code.file) and not code.module.startswith("keepbest."):
        return importlib.import_module(code.module)
    # By its plain name where that is free, so that sibling modules and loader processes can import it.
    name = code.module
    if name in sys.modules or not name.isidentifier():
        name = f"_keepbest_recipe_{source_checksum(f'{root}{code.digest}{bundle.opened}'.encode())[:16]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            # From the source: cached bytecode can miss an edit made within the same second.
            exec(compile(file.read_bytes(), str(file), "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _put_first(root: Path, paths: Iterable[str]) -> None:
    """Make this version's modules the ones that get imported, though another's had the same names."""
    sys.path[:] = [str(root), *(entry for entry in sys.path if entry != str(root))]
    importlib.invalidate_caches()
    tops = {path.split("/")[0].removesuffix(".py") for path in paths} - {"keepbest", *sys.stdlib_module_names}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in tops and not str(getattr(module, "__file__", "")).startswith(f"{root}{os.sep}"):
            del sys.modules[name]


def _holds(root: Path, bundle: Bundle) -> bool:
    try:
        return all(source_checksum((root / path).read_bytes()) == wanted for path, wanted in bundle.checksums.items())
    except OSError:
        return False


def _unpack(bundle: Bundle) -> Path:
    """The bundle's files, amid links to whatever else lies where they came from, such as their data."""
    key = repr((bundle.checksums, bundle.origin))
    if key in _unpacked and _unpacked[key].is_dir():
        return _unpacked[key]
    top = Path(tempfile.mkdtemp(prefix="keepbest-code-", dir=os.environ.get("KEEPBEST_SCRATCH")))
    origin = Path(bundle.origin or "/code")
    source = origin.parents[: _MIRRORED_LEVELS - 1][-1] if origin.parents else origin
    root, files = top / origin.relative_to(source), bundle.files
    for path in bundle.checksums:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(files[path])
    for made in [top, *(path for path in top.rglob("*") if path.is_dir())] if bundle.origin else ():
        with contextlib.suppress(OSError):
            for other in (source / made.relative_to(top)).iterdir():
                if other.name != "__pycache__" and not (made / other.name).exists():
                    (made / other.name).symlink_to(other)
    _unpacked[key] = root
    return root


def _current_folder(bundle: Bundle, root: Path) -> Path | None:
    """The copy of the folder that the user was in, unless a cluster's `working_dir` has given the job its own."""
    if bundle.started_in is None or str(root) == bundle.origin:
        return None
    was_there = Path.cwd() == Path(os.path.normpath(Path(str(bundle.origin), bundle.started_in)))
    others = [os.path.relpath(path, bundle.started_in) for path in bundle.checksums if not path.endswith(".py")]
    needed = others and (was_there or not any(map(os.path.exists, others)))
    return root / bundle.started_in if needed and (root / bundle.started_in).is_dir() else None
