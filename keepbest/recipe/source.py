"""A recipe's source as a `Bundle`: found in the project or in a run's copy, and compared with another version.

None of the source is run. Its syntax tree serves only to find its imports, and to tell an edit from a comment.
"""

import ast
import base64
import contextlib
import glob
import importlib.machinery
import importlib.util
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from keepbest.config.loading import IN_A_NOTEBOOK
from keepbest.errors import InputError, KeepbestError, did_you_mean, listing
from keepbest.recipe.private_files import private_among
from keepbest.state.authors import is_library_file
from keepbest.store.documents import Record, checksum
from keepbest.store.location import Location
from keepbest.store.manifest import OpenedFile
from keepbest.store.records import Code, opened_path, stored_path
from keepbest.system.secrets import holds_secret

log = logging.getLogger(__name__)

MAX_CODE_BYTES = 32 * 2**20
MAX_FILES = 2000


class Bundle(Record):
    """Code with the contents of its files, so that it can travel to a machine that lacks them."""

    code: Code
    contents: dict[str, str] = {}  # Base 64, by relative path.
    opened: dict[str, str] = {}  # The checksums of further files in `contents`, which the recipe is known to read.
    private: tuple[str, ...] = ()  # The files that their owner does not share.
    included: tuple[str, ...] = ()  # The files that `include` names, which are shared whatever they hold.
    is_copy: bool = False  # It is the one that a run keeps.
    origin: str | None = None  # The folder that the code came from, where its data may still lie.
    started_in: str | None = None  # The user's current folder, relative to that, if it is inside.

    @classmethod
    def of(cls, code: Code, files: Mapping[str, bytes]) -> "Bundle":
        private = private_among(Path(code.root), files) if code.root else ()
        return cls(code=code, contents=_encoded(files), private=tuple(sorted(private))).coming_from(code.root)

    def coming_from(self, folder: str | None) -> "Bundle":
        inside = folder and Path.cwd().is_relative_to(folder)
        return self.but(origin=folder, started_in=os.path.relpath(Path.cwd(), folder) if inside else None)

    def with_opened(self, files: Mapping[str, bytes]) -> "Bundle":
        new = {path: data for path, data in files.items() if path not in self.code.files}
        private = private_among(Path(self.code.root), new) if self.code.root else ()
        return self.but(
            contents=self.contents | _encoded(new),
            opened={path: source_checksum(data) for path, data in new.items()},
            private=tuple(sorted({*self.private, *private})),
        )

    def to_share(self) -> "Bundle":
        withheld = self.withheld
        return self.but(contents={path: text for path, text in self.contents.items() if path not in withheld})

    @property
    def withheld(self) -> set[str]:
        """The files of which only a checksum goes to the store or to a cluster."""
        revealing = (path for path, data in self.files.items() if path not in self.included and holds_secret(data))
        return {*self.private, *revealing} - set(self.included)

    @property
    def checksums(self) -> dict[str, str]:
        return self.code.files | self.opened

    @property
    def files(self) -> dict[str, bytes]:
        return {path: base64.b64decode(data) for path, data in self.contents.items()}

    @property
    def stored_files(self) -> dict[str, bytes]:
        """The copy that a run keeps, by path within the run's folder."""
        return {
            stored_path(self.code, path) if path in self.code.files else opened_path(path, self.opened[path]): data
            for path, data in self.to_share().files.items()
        }


def _encoded(files: Mapping[str, bytes]) -> dict[str, str]:
    return {path: base64.b64encode(data).decode() for path, data in files.items()}


def tell_of_withheld(paths: Iterable[str]) -> None:
    if names := sorted(paths):
        log.info(
            "The run keeps only the checksum of %s, as it does of any file that git ignores, that only its owner may "
            "read, or that holds a secret or is named like one. To keep a copy, name it under include.",
            listing(names, 5),
        )


def find_code(spec: str, base: Path) -> Bundle:
    """`file.py:Name`, relative to `base`; or `package.module:Name`, below `base` or installed."""
    where, _, name = spec.strip().rpartition(":")
    if not where or not name.isidentifier():
        raise InputError(f'"{spec}" does not name a recipe. Write file.py:ClassName or package.module:ClassName.')
    if where == "__main__":
        raise InputError(f"A run keeps its recipe's file, so name one: recipe.py:{name}. {IN_A_NOTEBOOK}")
    if where.endswith(".py") or "/" in where:
        file = Path(os.path.abspath(base / Path(where).expanduser()))
        if not os.path.isfile(file):
            nearby = [path.name for path in file.parent.glob("*.py")]
            raise InputError(
                f"There is no recipe file {file}.{did_you_mean(file.name, nearby)} A relative path starts "
                "at the config's folder, or at the current folder in an override."
            )
        root = file.parent
        while (root / "__init__.py").is_file() and root.name.isidentifier():
            root = root.parent
        return _local(root, file, name)
    if not all(part.isidentifier() for part in where.split(".")):
        raise InputError(f'"{where}" is neither a .py file nor a module name.')
    for root in () if where.partition(".")[0] == "keepbest" else (base, Path.cwd()):
        if found := _module_file(root, where.split(".")):
            return _local(root, found, name)
    return _installed(where, name)


def find_again(code: Code) -> Bundle | None:
    """Today's version of recorded code, if it is still where it was."""
    try:
        if code.root and code.file:
            return _including(
                _local(Path(code.root), Path(code.root, code.file), code.name), code.include, strict=False
            )
        return _installed(code.module, code.name)
    except (InputError, OSError):
        return None


def as_they_are_now(bundle: Bundle, opened: Iterable[str]) -> Bundle:
    """With today's version of the files that an earlier run of this code read."""
    files = {path: Path(bundle.code.root, path) for path in opened} if bundle.code.root else {}
    present = {path: file for path, file in files.items() if file.is_file() and file.stat().st_size <= MAX_CODE_BYTES}
    return bundle.with_opened({path: file.read_bytes() for path, file in present.items()})


def _local(root: Path, file: Path, name: str, *, is_installed: bool = False) -> Bundle:
    """Of an installed recipe only its own package is followed, since the others beside it are libraries."""
    package = file.relative_to(root).parts[0]
    files: dict[str, bytes] = {}
    waiting = [file]
    while waiting:
        path = waiting.pop()
        relative = path.relative_to(root)
        if relative.as_posix() in files:
            continue
        if sum(map(len, files.values())) + path.stat().st_size > MAX_CODE_BYTES:
            raise InputError(f"{file} and the modules it imports are over {MAX_CODE_BYTES >> 20} MiB. Move data out.")
        files[relative.as_posix()] = data = path.read_bytes()
        modules = [relative.parts[:-1], *_imports(data, path, relative.parts[:-1])]
        for parts in (module[:depth] for module in modules for depth in range(1, len(module) + 1)):
            if (
                parts[0] != "keepbest"
                and (parts[0] == package or not is_installed)
                and (found := _module_file(root, parts))
            ):
                waiting.append(found)
    main = file.relative_to(root)
    code = Code(
        name=name,
        module=".".join(main.with_suffix("").parts).removesuffix(".__init__"),
        root=None if is_installed else str(root),
        is_installed=is_installed,
        file=main.as_posix(),
        **_identity(name, files),
    )
    return Bundle.of(code, files)


def _installed(module: str, name: str) -> Bundle:
    if (file := _installed_file(module)) is None:
        raise InputError(f'There is no module "{module}". Install its package, or name a file: recipe.py:{name}.')
    if (root := installed_root(module)) is None:  # It is compiled, so there is no source to keep.
        return Bundle(code=_by_its_module(module, name, file.name, file.read_bytes()))
    is_installed = is_library_file(str(file)) or module.startswith("keepbest.")
    return _local(Path(root), file, name, is_installed=is_installed)


def _by_its_module(module: str, name: str, file: str, data: bytes) -> Code:
    digest = checksum([name.encode(), source_checksum(data).encode()])
    return Code(name=name, module=module, digest=digest, meaning=_meaning(name, {file: data}))


def _installed_file(module: str) -> Path | None:
    top, *rest = module.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    for part in rest:  # By path, since `find_spec` would import the parents.
        paths = spec.submodule_search_locations if spec else None
        spec = importlib.machinery.PathFinder.find_spec(part, list(paths)) if paths else None
    return Path(spec.origin).absolute() if spec and spec.has_location and spec.origin else None


def installed_root(module: str) -> str | None:
    """The folder from which this machine would import the module's source."""
    parts, file = module.split("."), _installed_file(module)
    roots = file.parents[len(parts) - 1 : len(parts) + 1] if file else ()
    return next((str(root) for root in roots if _module_file(root, parts) == file), None)


def _module_file(root: Path, parts: Sequence[str]) -> Path | None:
    candidates = (root.joinpath(*parts, "__init__.py"), root.joinpath(*parts[:-1], f"{parts[-1]}.py"))
    return next((path for path in candidates if path.is_file()), None)


def _imports(data: bytes, path: Path, package: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    try:
        tree = ast.parse(data, str(path))
    except (SyntaxError, ValueError) as error:
        line, problem = getattr(error, "lineno", None) or 1, getattr(error, "msg", error)
        encoding = " Save it as UTF-8." if b"\0" in data else ""
        raise InputError(f"{path}:{line}: not valid Python: {problem}.{encoding}") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) - node.level + 1] if node.level else ()
            module = (*start, *(node.module.split(".") if node.module else ()))
            yield from ((*module, alias.name) for alias in node.names)


def including(bundle: Bundle, patterns: Sequence[str], base: Path) -> Bundle:
    """With the files that a config's `include` matches. Its patterns start at `base`."""
    if (root := bundle.code.root) is None:
        raise InputError(
            f"include needs a recipe in a file, and {bundle.code} is installed. Add the files to its package."
        )
    return _including(bundle, [os.path.relpath(base / Path(p).expanduser(), root) for p in patterns], strict=True)


def _including(bundle: Bundle, patterns: Sequence[str], *, strict: bool) -> Bundle:
    root, files = Path(str(bundle.code.root)), bundle.files
    room, named = MAX_CODE_BYTES - sum(map(len, files.values())), set()
    for pattern in patterns:
        if Path(pattern).parts[:1] == ("..",):
            raise InputError(f'include: "{pattern}" is outside the recipe\'s folder, {root}. Move the files into it.')
        matched = False
        for file in _matches(root, pattern):
            matched, path = True, file.relative_to(root).as_posix()
            named.add(path)
            if path not in files:
                if (room := room - file.stat().st_size) < 0 or len(files) >= MAX_FILES:
                    raise InputError(
                        f'include: with "{pattern}", the recipe is over {MAX_CODE_BYTES >> 20} MiB or {MAX_FILES} '
                        "files. Name only small files there, and give data by a parameter."
                    )
                files[path] = file.read_bytes()
        if strict and not matched:
            raise InputError(f'include: "{pattern}" matches no file in {root}. Correct it, or remove it.')
    code = bundle.code.but(include=tuple(patterns), **_identity(bundle.code.name, files))
    return bundle.but(code=code, contents=_encoded(files), included=tuple(sorted(named)))


def _matches(root: Path, pattern: str) -> Iterator[Path]:
    """A folder stands for all that it holds. As in a shell, `*` passes over hidden files."""
    spellings = [pattern] if (root / pattern).exists() else glob.iglob(pattern, root_dir=root, recursive=True)
    for path in (root / spelling for spelling in spellings):
        inside = (path / name for name in glob.iglob("**", root_dir=path, recursive=True)) if path.is_dir() else [path]
        yield from (file for file in inside if file.is_file() and "__pycache__" not in file.parts)


def stored_copy(
    run: Location, code: Code, opened: Mapping[str, OpenedFile] | None = None, *, needs_data: bool = True
) -> Bundle:
    """`opened` is a checkpoint's list of the further files that the recipe had read.

    A file that the run withheld is taken from the project. Unless it `needs_data` as it was, a file that only
    `dataset` read may have changed or gone.
    """
    if not code.files:
        raise InputError(f"The run has no copy of {code}, which is an installed module. Install its package.")
    home = installed_root(code.module) if code.is_installed else code.root

    opened, files, private = opened or {}, {}, []
    places = {path: (opened_path(path, file.checksum), file.checksum) for path, file in opened.items()}
    places |= {path: (stored_path(code, path), expected) for path, expected in code.files.items()}
    for path, (place, expected) in places.items():
        if (data := (run / place).read_if_present()) is None:
            if (data := read_matching(path, expected, home)) is None:
                if needs_data or path in code.files or not opened[path].is_data:
                    raise InputError(
                        f"The run at {run} keeps only the checksum of {path}, which its code needs, and that file is "
                        f"gone from {home} or has changed. Put it back as it was, there or in the current folder, "
                        "or run today's code with recipe=current. Runs keep a copy of a private file only if include "
                        "names it."
                    )
                continue
            private.append(path)
        elif source_checksum(data) != expected:
            raise InputError(f"The stored recipe was altered: {run / place} has the wrong checksum.")
        files[path] = data
    own = Bundle.of(code.but(root=None), {path: files[path] for path in code.files})
    return own.but(private=tuple(private), is_copy=True).coming_from(code.root).with_opened(files)


def read_matching(path: str, expected: str, project: str | None) -> bytes | None:
    """From the project's folder or the current one, if the file there has this checksum."""
    for file in (Path(project or "", path), Path(path)):
        with contextlib.suppress(OSError):
            if file.stat().st_size <= MAX_CODE_BYTES and source_checksum(data := file.read_bytes()) == expected:
                return data
    return None


def means_the_same(run: Location, recorded: Code, bundle: Bundle) -> bool:
    """The run's copy decides where no meaning was recorded, or another Python's."""
    if recorded.digest == bundle.code.digest or (recorded.meaning and recorded.meaning == bundle.code.meaning):
        return True
    if not recorded.files:  # An earlier release knew an installed recipe by its one module.
        file = str(bundle.code.file)
        alone = _by_its_module(bundle.code.module, bundle.code.name, Path(file).name, bundle.files.get(file, b""))
        return alone.digest == recorded.digest or alone.meaning == recorded.meaning
    try:
        return _meaning(recorded.name, stored_copy(run, recorded).files) == bundle.code.meaning
    except KeepbestError:
        return False


def _identity(name: str, files: Mapping[str, bytes]) -> dict[str, Any]:
    checksums = {path: source_checksum(data) for path, data in sorted(files.items())}
    return {
        "files": checksums,
        "digest": checksum([repr((name, checksums)).encode()]),
        "meaning": _meaning(name, files),
    }


def _meaning(name: str, files: Mapping[str, bytes]) -> str:
    essences = {path: source_checksum(essence(path, data)) for path, data in sorted(files.items())}
    return checksum([repr((name, essences)).encode()])


def source_checksum(data: bytes) -> str:
    """The same for a checkout with Windows line endings."""
    return checksum([data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")])


def essence(path: str, data: bytes) -> bytes:
    """A module without its comments, docstrings and layout. Any other file is returned whole."""
    try:
        tree = ast.parse(data) if path.endswith(".py") else None
    except (SyntaxError, ValueError):
        tree = None
    if tree is None:
        return data
    # Code that reads docstrings may make prompts of them.
    names = {getattr(node, field, None) for node in ast.walk(tree) for field in ("id", "attr")}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant):
            node.kind = None
        for field in () if names & {"__doc__", "getdoc"} else ("body", "orelse", "finalbody"):
            if isinstance(statements := getattr(node, field, None), list):
                statements[:] = [statement for statement in statements if not _does_nothing(statement)]
    return ast.unparse(tree).encode(errors="backslashreplace")


def _does_nothing(statement: ast.stmt) -> bool:
    is_constant = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_constant or isinstance(statement, ast.Pass)
