"""Importing a user's code, from its own folder if that holds the job's version, and otherwise from a copy.

The import leaves nothing in the process, since the next job may have another version of the code.
"""

import contextlib
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from keepbest.errors import InputError, did_you_mean, listing
from keepbest.recipe.opened import OpenedFiles
from keepbest.recipe.source import Bundle, installed_root, read_matching, source_checksum
from keepbest.recipe.tracebacks import from_users_frames, user_traceback
from keepbest.state.authors import is_library_file, is_users_file

_ALIAS = "_keepbest_recipe"
_LEVELS_ABOVE = 2


class UsersCode:
    """One import of a bundle. Its modules are in `sys.modules` only within `entered`, where they hide the host's."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.root: Path | None = None
        self.opened = OpenedFiles()
        self.libraries: set[str] = set()  # Modules that importing it has brought in.
        self.has_run = False  # Its globals may then have changed.
        self._copy: tempfile.TemporaryDirectory[str] | None = None
        if bundle.code.file and not (own := _own_folder(bundle)):
            self._copy = tempfile.TemporaryDirectory(prefix="keepbest-code-", dir=os.environ.get("KEEPBEST_SCRATCH"))
            self.root = _unpack(bundle, Path(self._copy.name))
        elif bundle.code.file and not bundle.code.is_installed:  # A library that is unchanged is imported as any other.
            self.root = own
        self._folder = _current_folder(bundle, self.root) if self.root else None
        self._paths = [str(self.root)] if self.root else []  # And whatever the code itself adds to `sys.path`.
        self._hosts_own = set(sys.path)
        self._modules: dict[str, ModuleType] = {}
        self._main: ModuleType | None = None
        self._is_entered = False
        files = (path for path in bundle.checksums if path.endswith(".py") and self.root)
        self._tops = {path.split("/")[0].removesuffix(".py") for path in files} - {"keepbest", *sys.stdlib_module_names}

    @property
    def value(self) -> Any:
        """The named class or function. Ask within `entered`."""
        code = self.bundle.code
        if self._main is None:
            before = set(sys.modules)
            try:
                with contextlib.chdir(self._folder or Path.cwd()), self.opened.watching():
                    self._main = self._import()
                self.libraries = {name for name in set(sys.modules) - before if "." not in name}
            except Exception as error:
                raise InputError(f"{code} cannot be imported:\n{user_traceback(error)}") from from_users_frames(error)
        if not hasattr(self._main, code.name):
            here = self._main.__name__
            defined = [name for name, value in vars(self._main).items() if getattr(value, "__module__", 0) == here]
            raise InputError(
                f'{code.file or code.module} has no "{code.name}".{did_you_mean(code.name, defined)} '
                f"It defines: {listing(defined)}."
            )
        return getattr(self._main, code.name)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        if self._is_entered:
            yield
            return
        path, hosts = list(sys.path), dict(sys.modules)
        hidden = {name: sys.modules.pop(name) for name in hosts if self._is_named(name)}
        sys.modules.update(self._modules)
        sys.path[:] = [*self._paths, *(entry for entry in path if entry not in self._paths)]
        sys.path_hooks.insert(0, self._finder)
        self._forget_finders()
        self._is_entered = True
        try:
            yield
        finally:
            self._is_entered = False
            self._paths += [entry for entry in sys.path if entry not in path and entry not in self._paths]
            self._forget_finders()
            sys.path_hooks.remove(self._finder)
            sys.path[:] = path
            new = {name: module for name, module in list(sys.modules.items()) if hosts.get(name) is not module}
            self._modules = {name: sys.modules.pop(name) for name, module in new.items() if self._owns(name, module)}
            sys.modules.update(hidden)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """For a worker: relative paths lead to this version's files, and what it reads is noted."""
        self.has_run = True
        with self.entered(), contextlib.chdir(self._folder or Path.cwd()), self.opened.watching():
            yield

    def host_path(self) -> list[str]:
        """`sys.path` without this code's folders, for a new process that will import the code itself."""
        return [entry for entry in sys.path if entry not in self._paths or entry in self._hosts_own]

    def close(self) -> None:
        self._modules, self._main = {}, None
        if self._copy is not None:
            self._copy.cleanup()

    def _import(self) -> ModuleType:
        code = self.bundle.code
        if self.root and "/" in str(code.file) and not code.module.startswith("keepbest."):
            return importlib.import_module(code.module)
        found = None if self.root else importlib.util.find_spec(code.module)  # This imports the parent packages.
        if found and (code.module in sys.modules or found.submodule_search_locations):
            return importlib.import_module(code.module)
        if not (self.root or found):
            raise ModuleNotFoundError(f"No module named {code.module!r}")
        file = str(found.origin) if found else str(Path(str(self.root), str(code.file)))
        # By its plain name where that is free, so that sibling modules can import it.
        name = code.module if found or (code.module.isidentifier() and code.module in self._tops) else _ALIAS
        spec = importlib.util.spec_from_file_location(name, file, loader=_FromSource(name, file))
        assert spec is not None and spec.loader is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    def _is_named(self, name: str) -> bool:
        installed = not self.root and name == self.bundle.code.module
        return installed or name == _ALIAS or name.partition(".")[0] in self._tops

    def _owns(self, name: str, module: ModuleType) -> bool:
        facts = vars(module) if isinstance(module, ModuleType) else {}
        file = facts.get("__file__")
        return self._is_named(name) or (isinstance(file, str) and file.endswith(".py") and self._holds(file))

    def _holds(self, path: str) -> bool:
        path = os.path.abspath(path) + os.sep
        inside = any(path.startswith(os.path.join(os.path.abspath(top), "")) for top in self._paths)
        return inside and is_users_file(path)

    def _finder(self, path: str) -> importlib.machinery.FileFinder:
        if not (self._holds(path) and os.path.isdir(path or ".")):
            raise ImportError
        extensions = (importlib.machinery.ExtensionFileLoader, importlib.machinery.EXTENSION_SUFFIXES)
        return importlib.machinery.FileFinder(path, extensions, (_FromSource, [".py"]))

    def _forget_finders(self) -> None:
        for path in list(sys.path_importer_cache):  # A copy, since another thread may be importing.
            if isinstance(path, str) and self._holds(path):
                sys.path_importer_cache.pop(path, None)


class _FromSource(importlib.machinery.SourceFileLoader):
    """Cached bytecode can miss an edit that was made within the same second."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


def _own_folder(bundle: Bundle) -> Path | None:
    code = bundle.code
    if (folder := installed_root(code.module) if code.is_installed else code.root) is None:
        return None
    root = Path(folder)
    try:
        same = all(source_checksum((root / path).read_bytes()) == wanted for path, wanted in bundle.checksums.items())
    except OSError:
        return None
    return root if same else None


def _unpack(bundle: Bundle, top: Path) -> Path:
    """The bundle's files, amid links to whatever else lies where they came from, such as their data."""
    origin = Path(bundle.origin or "/code")
    source = origin.parents[:_LEVELS_ABOVE][-1] if origin.parents else origin
    root, files = top / origin.relative_to(source), bundle.files
    is_package = "." in bundle.code.module and not bundle.code.module.startswith("keepbest.")
    installed = installed_root(bundle.code.module) if is_package or bundle.code.is_installed else None
    for path, expected in bundle.checksums.items():
        if (
            data := files[path] if path in files else read_matching(path, expected, bundle.origin or installed)
        ) is None:
            raise InputError(
                f"{path} was not sent to the cluster, since git ignores it, only its owner may read it, or it holds a "
                "secret or is named like one. Name it under include, or put the same file on the nodes, as "
                f"{origin / path}."
            )
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(data)
    folders = [top, *(path for path in top.rglob("*") if path.is_dir())]
    for made in folders if bundle.origin and not is_library_file(f"{origin}/") else ():
        _link_the_rest(made, source / made.relative_to(top))
    if installed and is_package:  # Such as its compiled modules and its data, which a cluster has only as installed.
        for made in (made for made in folders if root in made.parents):
            _link_the_rest(made, installed / made.relative_to(root))
    return root


def _link_the_rest(made: Path, original: Path) -> None:
    with contextlib.suppress(OSError):
        for other in original.iterdir():
            if other.name != "__pycache__" and not (made / other.name).exists():
                (made / other.name).symlink_to(other)


def _current_folder(bundle: Bundle, root: Path) -> Path | None:
    """The copy of the folder that the user was in, unless a cluster's `working_dir` has given the job its own."""
    if bundle.started_in is None or str(root) == bundle.origin:
        return None
    was_there = Path.cwd() == Path(os.path.normpath(Path(str(bundle.origin), bundle.started_in)))
    others = [os.path.relpath(path, bundle.started_in) for path in bundle.checksums if not path.endswith(".py")]
    needed = others and (was_there or not any(map(os.path.exists, others)))
    return root / bundle.started_in if needed and (root / bundle.started_in).is_dir() else None
