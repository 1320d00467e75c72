"""Which installed packages a recipe's code imports."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

from keepbest.recipe.importing import UsersCode
from keepbest.recipe.source import Bundle
from keepbest.store.records import stored_path
from keepbest.store.runs import StoredCheckpoint
from keepbest.system.provenance import requirements


def imported_by(code: UsersCode) -> set[str]:
    """Their top-level names, wherever in the code each import stands. Ask within `code.entered`."""
    bundle, names = code.bundle, code.libraries | _named_in(code)
    local = {path.split("/")[0].removesuffix(".py") for path in bundle.code.files}
    is_installed = bundle.code.is_installed or not bundle.code.file
    own = {bundle.code.module.partition(".")[0]} if is_installed else set()
    return ({name.partition(".")[0] for name in names} - local | own) - sys.stdlib_module_names - {"keepbest", ""}


def reaches_keepbest(code: UsersCode) -> bool:
    """Whether the code imports it, or a module that is loaded by now holds its `open_run`. Ask after `code.value`."""
    if not code.bundle.code.file or "keepbest" in {name.partition(".")[0] for name in _named_in(code)}:
        return True
    tops = imported_by(code)
    others = (module for name, module in list(sys.modules.items()) if name.partition(".")[0] in tops)
    return any({"keepbest", "open_run"} & getattr(module, "__dict__", {}).keys() for module in others)


def imports_a_callback(bundle: Bundle) -> bool:
    names = (name for path, data in bundle.files.items() if path.endswith(".py") for name in _imports(data))
    return any(name.startswith("keepbest.integrations") for name in names)


def requirements_of(checkpoint: StoredCheckpoint) -> list[str]:
    """What a served model needs installed, at the versions that its run recorded."""
    start, code = checkpoint.start, checkpoint.start.code
    own = {path.split("/")[0].removesuffix(".py") for path in code.files} if code else set()
    imports = set(start.imports)
    if code and not imports:  # An earlier release did not record them.
        sources = (checkpoint.run.folder / stored_path(code, path) for path in code.files if path.endswith(".py"))
        imports = {name.partition(".")[0] for file in sources for name in _imports(file.read_if_present() or b"")}
    return requirements(start.packages, imports - own, own)


def _named_in(code: UsersCode) -> set[str]:
    bundle = code.bundle
    sources = [data for path, data in bundle.files.items() if path.endswith(".py")]
    if not bundle.code.file:
        file = getattr(sys.modules.get(bundle.code.module), "__file__", None) or ""
        sources += [Path(file).read_bytes()] if file.endswith(".py") else []
    return {name for data in sources for name in _imports(data)}


def _imports(data: bytes) -> Iterator[str]:
    try:
        nodes = ast.walk(ast.parse(data))
    except (SyntaxError, ValueError):  # A file that `include` names need not be a module.
        return
    for node in nodes:
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom(module=str(module), level=0):
                yield module
            case ast.Call(args=[ast.Constant(value=str(module)), *_]):
                if ast.unparse(node.func).endswith(("import_module", "__import__")):
                    yield module
