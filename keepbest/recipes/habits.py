"""What the user's source says about a name, where the values themselves cannot tell.

Names are compared without their owners, so two attributes of one name count as one.
"""

import ast
import functools
import linecache
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_SETTING_UP = {"__init__", "__post_init__", "__len__", "setup", "setup_training", "dataset"}


@dataclass(frozen=True)
class _Branch:
    tested: set[str]
    assigned: set[str]
    decides: set[str]  # What the code mentions that runs or not because of it.


class Habits:
    def __init__(self, trees: Iterable[ast.AST]) -> None:
        nodes = [node for tree in trees for node in ast.walk(tree)]
        functions: dict[str, list[ast.AST]] = defaultdict(list)
        for node in nodes:
            if isinstance(node, ast.FunctionDef):
                functions[node.name] += _within(node.body)
        mentions = {name: _mentioned(body) for name, body in functions.items()}
        later = set(functions) - _only_for(_SETTING_UP, mentions)
        running = [node for name in later for node in functions[name]]
        self._mentions = {name: mentions[name] for name in later}
        self._branches = [branch for name in later for branch in _branches(functions[name])]
        self.assigned = _assigned(running)  # Once the recipe is set up.
        self._seeded = _seeded(running)
        fetching = _only_for({"__getitem__"}, self._mentions)
        self.only_in_fetching = {found for name in fetching & later for found in mentions[name]}
        self.only_in_fetching -= {found for name in later - fetching for found in mentions[name]}

    def guards_of(self, paths: Iterable[str]) -> set[str]:
        """The names that could decide whether these are made, and whatever else is assigned along with them."""
        used = {name for found in self._mentions.values() for name in found}
        hooking = {name for name in used if "hook" in name or name == "remove"}
        ways = [hooking if path.startswith("hook ") else {name_of(path)} & used for path in paths]
        made = {name for way in ways for name in way}
        # What is made when it is found missing is its own guard, whoever calls that code.
        making = made - {name for branch in self._branches for name in branch.tested & branch.assigned}
        while more := {name for name, found in self._mentions.items() if found & making} - making:
            making |= more
        # Where the code does not show how something is made, any branch may have made it.
        branches = [
            branch for branch in self._branches if branch.decides & making or branch.assigned & made or not all(ways)
        ]
        tested = {name for branch in branches for name in branch.tested}
        tested |= {found for name in tested for found in self._mentions.get(name, ())}
        once = (branch for branch in branches if branch.assigned & (branch.tested | made))
        return tested | {name for branch in once for name in branch.assigned}

    def reseeds(self, path: str) -> bool:
        """Whether the generator at this path is seeded again, or replaced, once the recipe is set up."""
        return name_of(path) in self.assigned or not self._seeded.isdisjoint(_names_in(path))


@functools.lru_cache(maxsize=8)
def habits_of(files: frozenset[tuple[str, int]]) -> Habits:
    """Given each file with the id of its module, which is another once the file has been imported again."""
    trees = []
    for file, _ in sorted(files):
        linecache.checkcache(file)
        try:
            trees.append(ast.parse("".join(linecache.getlines(file))))
        except (SyntaxError, ValueError):  # It is being edited, or is no Python source.
            continue
    return Habits(trees)


def name_of(path: str) -> str:
    return ["", *_names_in(path)][-1]


def _names_in(path: str) -> list[str]:
    return re.findall(r"[^\W\d]\w*", re.sub(r" in \w+", "", path))


def _within(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (inner for node in nodes for inner in ast.walk(node))


def _name(node: ast.AST) -> str:
    match node:
        case ast.Attribute(attr=name) | ast.Name(id=name) | ast.Constant(value=str(name)):
            return name
        case ast.Subscript(value=inner):
            return _name(inner)
    return ""


def _mentioned(nodes: Iterable[ast.AST]) -> set[str]:
    return set(map(_name, nodes)) - {"", "self"}


def _assigned(nodes: Iterable[ast.AST]) -> set[str]:
    """Attributes, and variables that outlast their function."""
    names: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Global | ast.Nonlocal):
            names.update(node.names)
        elif isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            names.add(_name(node))
    return names


def _seeded(nodes: Iterable[ast.AST]) -> set[str]:
    names = set()
    for node in nodes:
        match node:
            case ast.Call(func=ast.Attribute(value=owner, attr=method)) if re.search("seed|^set_?state$", method):
                names.add(_name(owner))
            case ast.Attribute(value=ast.Attribute(value=owner, attr="bit_generator"), ctx=ast.Store()):
                names.add(_name(owner))
    return names - {"self"}


def _branches(function: list[ast.AST]) -> Iterator[_Branch]:
    for node in function:
        if isinstance(node, ast.If | ast.While):
            body = list(_within(node.body + node.orelse))
            leaves = any(isinstance(inner, ast.Return | ast.Continue) for inner in body)
            decided = function if leaves else body
            yield _Branch(_mentioned(ast.walk(node.test)), _assigned(body), _mentioned(decided))


def _only_for(roots: set[str], mentions: dict[str, set[str]]) -> set[str]:
    """These functions, and those that nothing else uses."""
    users = defaultdict(set)
    for name, found in mentions.items():
        for used in (found & mentions.keys()) - {name}:
            users[used].add(name)
    inside = set(roots)
    while more := {name for name in users.keys() - inside if users[name] <= inside}:
        inside |= more
    return inside
