"""YAML 1.2 as people save it, into plain values and the line of each key."""

import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from keepbest.config.pasted import PastedReader, PastedScanner
from keepbest.config.schema import TEXT_KEYS
from keepbest.errors import InputError

MAX_BYTES = 256 * 2**10
MAX_DEPTH = 32
MAX_VALUES = 100_000  # Counted after aliases are expanded.


def read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 10} KiB, the limit for a config. Is it the right file?")
    return data


def parse(document: bytes | str, source: str, key: str = "") -> tuple[Any, dict[str, int]]:
    """The document's value, and the line of each dotted key. `key` says where the text belongs."""
    reader = _Reader(source)
    try:
        node = reader.yaml.compose(document)
        return (None if node is None else reader.value(node, key, 0)), reader.lines
    except RecursionError:
        raise reader.too_deep() from None
    except ReaderError as error:
        if isinstance(document, str) or (error.encoding == "unicode" and error.character):
            raise InputError(f"{source}: not valid YAML: {str(error).splitlines()[0]}.") from None
        line = document[: error.position].count(b"\n") + 1
        raise InputError(
            f"{source}:{line}: this is neither UTF-8, nor UTF-16 with a byte order mark. Save the file as UTF-8."
        ) from None
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        raise InputError(f"{source}:{line}: not valid YAML: {error.problem}.{advice}") from None
    except (YAMLError, ValueError) as error:
        raise InputError(f"{source}: not valid YAML: {str(error).splitlines()[0]}.") from None


class _Scanner(PastedScanner):
    def fetch_flow_collection_start(self, *arguments: Any, **options: Any) -> None:
        if self.flow_level > MAX_DEPTH:  # At once, since scanning is quadratic in the number of open brackets.
            raise RecursionError
        super().fetch_flow_collection_start(*arguments, **options)


class _Reader:
    def __init__(self, source: str) -> None:
        self.yaml = YAML(typ="safe", pure=True)
        self.yaml.Reader, self.yaml.Scanner = PastedReader, _Scanner
        self.lines: dict[str, int] = {}
        self._source = source
        self._count = 0

    def value(self, node: Node, key: str, depth: int) -> Any:
        self._count += 1
        if depth > MAX_DEPTH:
            raise self.too_deep()
        if self._count > MAX_VALUES:
            raise InputError(f"{self._source}: its aliases expand to over {MAX_VALUES} values, the limit for a config.")
        kind = str(node.tag).removeprefix("tag:yaml.org,2002:")
        if isinstance(node, MappingNode) and kind == "map":
            return self._mapping(node, key, depth)
        if isinstance(node, SequenceNode) and kind == "seq":
            return [self.value(inner, f"{key}.{index}", depth + 1) for index, inner in enumerate(node.value)]
        if kind == "null":
            return None
        if kind not in ("str", "timestamp", "value", "bool", "int", "float"):
            raise self._error(node, f"the tag {node.tag} is not supported; a config holds plain values")
        if kind not in ("bool", "int", "float") or key in TEXT_KEYS or re.fullmatch(r"0\d+", node.value):
            return node.value
        return self.yaml.constructor.construct_object(node)

    def _mapping(self, node: MappingNode, key: str, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        values: dict[str, Any] = {}
        for name_node, value_node in node.value:
            if not isinstance(name_node, ScalarNode):
                raise self._error(name_node, "a key must be a plain name")
            name = name_node.value
            if str(name_node.tag).endswith(":merge"):
                for other in value_node.value if isinstance(value_node, SequenceNode) else [value_node]:
                    if not isinstance(other, MappingNode):
                        raise self._error(name_node, "<< merges only mappings")
                    merged = self.value(other, key, depth + 1) | merged
                continue
            dotted = f"{key}.{name}" if key else name
            if name in values:
                raise self._error(
                    name_node, f'"{dotted}" is repeated; it was set on line {self.lines[dotted]}. Keep one'
                )
            self.lines[dotted] = name_node.start_mark.line + 1
            values[name] = self.value(value_node, dotted, depth + 1)
        return merged | values

    def _error(self, node: Node, problem: str) -> InputError:
        return InputError(f"{self._source}:{node.start_mark.line + 1}: {problem}.")

    def too_deep(self) -> InputError:
        return InputError(f"{self._source}: nested over {MAX_DEPTH} levels deep, the limit for a config.")
