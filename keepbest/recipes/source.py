"""Finding a recipe's code, and the local modules that it imports, without running any of it."""

import ast
import base64
import importlib.machinery
import importlib.util
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from keepbest.errors import InputError, did_you_mean
from keepbest.store.documents import Record, checksum
from keepbest.store.location import Location
from keepbest.store.records import Code

MAX_CODE_BYTES = 32 * 2**20


class Bundle(Record):
    """Code with the contents of its files, so that it can travel to a machine that lacks them."""

    code: Code
    contents: dict[str, str] = {}  # Base 64, by relative path.

    @classmethod
    def of(cls, code: Code, files: Mapping[str, bytes]) -> "Bundle":
        return cls(code=code, contents={path: base64.b64encode(data).decode() for path, data in files.items()})

    @property
    def files(self) -> dict[str, bytes]:
        return {path: base64.b64decode(data) for path, data in self.contents.items()}

    @property
    def stored_files(self) -> dict[str, bytes]:
        """The copy that a run keeps, by path within the run's folder."""
        return {stored_path(self.code, path): data for path, data in self.files.items()}


def stored_path(code: Code, path: str) -> str:
    return f"code/{code.digest[:16]}/{path}"


def source_checksum(data: bytes) -> str:
    """The same for a checkout with Windows line endings."""
    return checksum([data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")])


def find_code(spec: str, base: Path) -> Bundle:
    """`file.py:Name`, relative to `base`; or `package.module:Name`, below `base` or installed."""
    where, _, name = spec.strip().rpartition(":")
    if not where or not name.isidentifier():
        raise InputError(f'"{spec}" does not name a recipe. Write file.py:ClassName or package.module:ClassName.')
    if where.endswith(".py") or "/" in where:
        file = Path(os.path.abspath(base / Path(where).expanduser()))
        if not file.is_file():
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
            return _local(Path(code.root), Path(code.root, code.file), code.name)
        return _installed(code.module, code.name)
    except (InputError, OSError):
        return None


def stored_copy(run: Location, code: Code) -> Bundle:
    if not code.files:
        raise InputError(f"The run has no copy of {code}, which is an installed module. Install its package.")
    files = {path: (run / stored_path(code, path)).read() for path in code.files}
    for path, data in files.items():
        if source_checksum(data) != code.files[path]:
            raise InputError(f"The stored recipe was altered: {run / stored_path(code, path)} has the wrong checksum.")
    return Bundle.of(code.but(root=None), files)


def _local(root: Path, file: Path, name: str) -> Bundle:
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
            if parts[0] != "keepbest" and (found := _module_file(root, parts)):
                waiting.append(found)
    main = file.relative_to(root)
    checksums = {path: source_checksum(data) for path, data in sorted(files.items())}
    code = Code(
        name=name,
        module=".".join(main.with_suffix("").parts).removesuffix(".__init__"),
        root=str(root),
        file=main.as_posix(),
        files=checksums,
        digest=checksum([repr((name, checksums)).encode()]),
    )
    return Bundle.of(code, files)


def _installed(module: str, name: str) -> Bundle:
    top, *rest = module.split(".")
    spec = importlib.util.find_spec(top)
    for part in rest:  # By path, since `find_spec` would import the parents.
        paths = spec.submodule_search_locations if spec else None
        spec = importlib.machinery.PathFinder.find_spec(part, list(paths)) if paths else None
    if spec is None or not spec.has_location or spec.origin is None:
        raise InputError(f'There is no module "{module}". Install its package, or name a file: recipe.py:{name}.')
    digest = checksum([name.encode(), source_checksum(Path(spec.origin).read_bytes()).encode()])
    return Bundle(code=Code(name=name, module=module, digest=digest))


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
