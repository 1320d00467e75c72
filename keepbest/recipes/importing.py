"""Importing a user's code, and showing its errors without keepbest's own frames."""

import contextlib
import importlib
import importlib.util
import os
import sys
import tempfile
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from keepbest.errors import InputError, KeepbestError, RecipeError, did_you_mean, listing
from keepbest.recipes.source import Bundle, source_checksum

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def import_code(bundle: Bundle) -> Any:
    """The named class or function: from its own folder if that holds this version, else from the bundle."""
    code = bundle.code
    try:
        module = _import_files(bundle) if code.file else importlib.import_module(code.module)
    except Exception as error:
        raise InputError(f"{code} cannot be imported:\n{user_traceback(error)}") from None
    if not hasattr(module, code.name):
        defined = [name for name, value in vars(module).items() if getattr(value, "__module__", 0) == module.__name__]
        raise InputError(
            f'{code.file or code.module} has no "{code.name}".{did_you_mean(code.name, defined)} '
            f"It defines: {listing(defined)}."
        )
    return getattr(module, code.name)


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
    ours = filename.startswith(_PACKAGE) and not filename.startswith(f"{_PACKAGE}examples")
    return ours or "importlib" in filename or filename.endswith("contextlib.py")


def _import_files(bundle: Bundle) -> ModuleType:
    code = bundle.code
    root = Path(code.root) if code.root and _holds(Path(code.root), code.files) else _unpack(bundle)
    file = root / str(code.file)
    _put_first(root, code.files)
    if "/" in str(code.file) and not code.module.startswith("keepbest."):
        return importlib.import_module(code.module)
    # By its plain name where that is free, so that sibling modules and loader processes can import it.
    name = code.module
    if name in sys.modules or not name.isidentifier():
        name = f"_keepbest_recipe_{source_checksum(f'{root}{code.digest}'.encode())[:16]}"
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


def _holds(root: Path, files: dict[str, str]) -> bool:
    try:
        return all(source_checksum((root / path).read_bytes()) == expected for path, expected in files.items())
    except OSError:
        return False


def _unpack(bundle: Bundle) -> Path:
    root = Path(tempfile.mkdtemp(prefix="keepbest-code-", dir=os.environ.get("KEEPBEST_SCRATCH")))
    files = bundle.files
    for path in bundle.code.files:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(files[path])
    return root
