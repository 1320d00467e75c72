"""Which installed packages a recipe's code imports."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

from keepbest.recipe.importing import UsersCode


def imported_by(code: UsersCode) -> set[str]:
    """Their top-level names, wherever in the code each import stands. Ask within `code.entered`."""
    bundle = code.bundle
    sources = [data for path, data in bundle.files.items() if path.endswith(".py")]
    names = set(code.libraries)
    if not bundle.code.file:
        file = getattr(sys.modules.get(bundle.code.module), "__file__", None) or ""
        sources += [Path(file).read_bytes()] if file.endswith(".py") else []
    names.update(name for data in sources for name in _imports(data))
    local = {path.split("/")[0].removesuffix(".py") for path in bundle.code.files}
    is_installed = bundle.code.is_installed or not bundle.code.file
    own = {bundle.code.module.partition(".")[0]} if is_installed else set()
    return ({name.partition(".")[0] for name in names} - local | own) - sys.stdlib_module_names - {"keepbest", ""}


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
