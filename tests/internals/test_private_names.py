"""Each private name of another library sits in that library's adapter, so that an upgrade breaks in one place."""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ADAPTERS = "keepbest/internals/"

DOCUMENTED = {"_asdict", "_fields", "_replace", "_exit", "_getframe"}  # Python's own, and public despite their look.
# These are ours, hidden from users and not from our other modules.
SHARED = {"_asked", "_caches", "_first_state", "_left_by_scoring", "_stored", "_trains", "_writer"}
SHARED |= {
    "_patches",
    "_refuse_unless",
    "_save",
    "_scoring",
    "_trainers_step",
    "_watch",
}  # An open run's, for the callbacks.
TEXT_METHODS = {"startswith", "endswith", "removeprefix", "removesuffix"}  # They take parts of names.


def is_private(name: str) -> bool:
    return bool(re.fullmatch(r"_+[A-Za-z]\w*", name)) and not name.endswith("__") and not name.startswith("_keepbest")


def is_on_self(node: ast.Attribute) -> bool:
    return ast.unparse(node.value) in ("self", "cls", "super()")


def members(kind: ast.ClassDef) -> set[str]:
    """What a class defines, in its body or by assigning to `self`."""
    found = {node.name for node in kind.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    fields = [node for line in kind.body if isinstance(line, ast.Assign | ast.AnnAssign) for node in ast.walk(line)]
    found |= {node.id for node in fields if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    stores = [node for node in ast.walk(kind) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return found | {node.attr for node in stores if is_on_self(node)}


def classes(tree: ast.AST) -> list[ast.ClassDef]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]


def bases(kind: ast.ClassDef) -> list[str]:
    return [ast.unparse(base).partition("[")[0] for base in kind.bases]


def is_library(module: str) -> bool:
    return module.partition(".")[0] not in {*sys.stdlib_module_names, "keepbest", ""}


def foreign_names(tree: ast.Module, ours: list[ast.ClassDef]) -> Iterator[tuple[int, str]]:
    """The private names that this module uses and keepbest does not define, each with its line."""

    def with_inherited(kind: ast.ClassDef) -> set[str]:
        parents = [other for other in ours if other.name in bases(kind) and other is not kind]
        return members(kind).union(*map(with_inherited, parents))

    nodes, imported = list(ast.walk(tree)), set()
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{node.module or ''}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            if is_library(path):
                imported.add(alias.asname or alias.name.partition(".")[0])
                if ast.unparse(node) != "import torch._dynamo":  # That only warms up. Any use of it is found below.
                    yield from ((node.lineno, part) for part in path.split(".") if is_private(part))

    own = DOCUMENTED.union(SHARED, *map(with_inherited, classes(tree)))
    functions = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    parts: set[ast.AST] = set()
    for node in nodes:  # A node comes before those within it.
        match node:
            case ast.Call(func=ast.Attribute(attr=method), args=[argument, *_]) if method in TEXT_METHODS:
                parts.update(ast.walk(argument))
            case ast.JoinedStr(values=[_, *rest]):
                parts.update(rest)
            case ast.Attribute(attr=name) if is_private(name):
                if name not in own or ast.unparse(node).partition(".")[0] in imported:
                    yield node.lineno, name
            case ast.keyword(arg=str(name)) if is_private(name):
                yield node.lineno, name
            case ast.Constant(value=str(text)) if node not in parts and re.fullmatch(r"[\w.:]+", text):
                names = set(re.split("[.:]", text)) - own - functions
                yield from ((node.lineno, name) for name in names if is_private(name))

    # A private method that we never call, in a subclass of a library's class, is there for the library to call.
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "super()"}
    for kind in classes(tree):
        for method in kind.body if any(base.partition(".")[0] in imported for base in bases(kind)) else ():
            if isinstance(method, ast.FunctionDef | ast.AsyncFunctionDef) and is_private(method.name):
                is_validator = any("validator" in ast.unparse(one) for one in method.decorator_list)
                if method.name not in used and not is_validator:
                    yield method.lineno, method.name


def test_private_names_of_other_libraries_are_only_in_the_adapters():
    files = {path.resolve() for top in ("keepbest", "flows", "tasks") for path in (ROOT / top).rglob("*.py")}
    trees = {path.relative_to(ROOT.resolve()).as_posix(): ast.parse(path.read_bytes()) for path in files}
    ours = [kind for tree in trees.values() for kind in classes(tree)]
    found = [
        f"{path}:{line}: {name}"
        for path, tree in sorted(trees.items())
        if not path.startswith(ADAPTERS)
        for line, name in foreign_names(tree, ours)
    ]
    assert "keepbest/internals/torch.py" in trees
    assert not found, "Use a public name, or move these into their library's adapter:\n" + "\n".join(found)


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("tensor._version", ["_version"]),
        ("import torch._dynamo\ntorch._dynamo.reset()", ["_dynamo"]),
        ("import torch._dynamo as dynamo", ["_dynamo"]),
        ("from ray._private.state import nodes", ["_private"]),
        ("from mlflow.models.utils import _save_example", ["_save_example"]),
        ("ray.init(_temp_dir=folder)", ["_temp_dir"]),
        ("getattr(config, '_auto_class')", ["_auto_class"]),
        ("getattr(module, f'_global{name}')", ["_global"]),
        ("sys.modules.get('torch._dynamo.eval_frame')", ["_dynamo"]),
        ("import torch\ntorch._writer", ["_writer"]),
        ("from torch import nn\nclass A(nn.Module):\n def f(self): return self._modules", ["_modules"]),
        ("from torch import nn\nclass A(nn.Module):\n def _apply(self): super()._apply()", ["_apply"]),
        ("from torch import nn\nclass A(nn.Module):\n def _f(self): ...\n def g(self): self._f()", []),
        ("class A:\n def f(self): self._x = 1\nclass B(A):\n def g(self, other): return self._x + other._x", []),
        ("import os, sys\nos._exit(point._replace(x=key.endswith('_lr')).__class__)", []),
    ],
)
def test_each_way_to_use_a_private_name_is_noticed(source, names):
    tree = ast.parse(source)
    assert [name for _, name in foreign_names(tree, classes(tree))] == names
