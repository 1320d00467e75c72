"""YAML 1.2 as people save it, into plain values and the line of each key."""

import re
import warnings
from collections.abc import Set
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, ReusedAnchorWarning, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from keepbest.config.limits import MAX_BYTES, MAX_DEPTH, TOO_DEEP, Allowance, UnfitError
from keepbest.config.no_break_spaces import PastedReader, PastedScanner
from keepbest.config.schema import TEXT_KEYS
from keepbest.errors import InputError

_CONVERTED = {"bool": "true or false", "int": "a whole number", "float": "a number"}
_SHAPES = {ScalarNode: "scalar", SequenceNode: "sequence", MappingNode: "mapping"}
_PLAIN = ("str", "timestamp", "value", "null", *_CONVERTED)


class Document(NamedTuple):
    value: Any
    lines: dict[str, int]  # By dotted key.
    blank: Set[str] = frozenset()  # The keys that are null because nothing follows them.


def read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 10} KiB, the limit for a config. Is it the right file?")
    return data


def parse(text: bytes | str, source: str, key: str = "") -> tuple[Any, dict[str, int]]:
    """The document's value, and the line of each dotted key. `key` says where the text belongs."""
    return document(text, source, key)[:2]


def document(text: bytes | str, source: str, key: str = "") -> Document:
    reader = _Reader(source)
    try:
        with warnings.catch_warnings(action="ignore", category=ReusedAnchorWarning):  # YAML allows it.
            node = reader.yaml.compose(text)
        return Document(None if node is None else reader.value(node, key, 0), reader.lines, reader.blank)
    except RecursionError:
        raise InputError(f"{source}: {TOO_DEEP}.") from None
    except ReaderError as error:
        if isinstance(text, str) or (error.encoding == "unicode" and error.character):
            raise InputError(f"{source}: not valid YAML: {str(error).splitlines()[0]}.") from None
        line = text[: error.position].count(b"\n") + 1
        raise InputError(
            f"{source}:{line}: this is neither UTF-8, nor UTF-16 with a byte order mark. Save the file as UTF-8."
        ) from None
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        raise InputError(f"{source}:{line}: not valid YAML: {error.problem}.{advice}") from None
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:  # The last is for a %YAML version.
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
        self.blank: set[str] = set()
        self._source = source
        self._allowance = Allowance("its aliases expand to")

    def value(self, node: Node, key: str, depth: int) -> Any:
        try:
            self._allowance.count(depth)
            return self._value(node, key, depth)
        except UnfitError as error:
            raise self._error(node, str(error)) from None

    def _value(self, node: Node, key: str, depth: int) -> Any:
        kind = str(node.tag).removeprefix("tag:yaml.org,2002:")
        if isinstance(node, MappingNode) and kind == "map":
            return self._mapping(node, key, depth)
        if isinstance(node, SequenceNode) and kind == "seq":
            return [self.value(inner, f"{key}.{index}", depth + 1) for index, inner in enumerate(node.value)]
        if kind not in (*_PLAIN, "map", "seq"):
            raise UnfitError(f"the tag {node.tag!s:.100} is not supported; a config holds plain values")
        if not isinstance(node, ScalarNode) or kind not in _PLAIN:
            raise UnfitError(f"the tag !!{kind} does not fit a {_SHAPES[type(node)]}. Remove it")
        text = self._allowance.checked(node.value)
        if kind == "null":
            if text.lower() not in ("", "~", "null"):
                raise UnfitError(f"{text!r:.60} has the tag !!null. Remove one of the two")
            if not text:
                self.blank.add(key)
            return None
        if kind not in _CONVERTED or key in TEXT_KEYS or (kind != "bool" and re.fullmatch(r"0\d+", text)):
            return text
        try:
            value = self.yaml.constructor.yaml_constructors[str(node.tag)](self.yaml.constructor, node)
        except (ValueError, LookupError):
            raise UnfitError(f"{text!r:.60} cannot be read as {_CONVERTED[kind]}") from None
        return self._allowance.checked(value)

    def _mapping(self, node: MappingNode, key: str, depth: int) -> dict[str, Any]:
        merged: list[dict[str, Any]] = []
        values: dict[str, Any] = {}
        # What wins is read last, so that its line is the one that is kept.
        for name_node, value_node in sorted(node.value, key=lambda pair: not str(pair[0].tag).endswith(":merge")):
            if not isinstance(name_node, ScalarNode):
                raise self._error(name_node, "a key must be a plain name")
            if str(name_node.tag).removeprefix("tag:yaml.org,2002:") not in (*_PLAIN, "merge"):
                raise self._error(name_node, f"the tag {name_node.tag!s:.100} is not supported; a key is a plain name")
            try:
                name = self._allowance.checked(name_node.value)
                self._allowance.spend(len(key))  # Each key's line is kept under its whole path.
            except UnfitError as error:
                raise self._error(name_node, str(error)) from None
            if str(name_node.tag).endswith(":merge"):
                for other in value_node.value[::-1] if isinstance(value_node, SequenceNode) else [value_node]:
                    if not isinstance(other, MappingNode):
                        raise self._error(name_node, "<< merges only mappings")
                    merged.append(self.value(other, key, depth + 1))
                continue
            dotted = f"{key}.{name}" if key else name
            if name in values:
                raise self._error(
                    name_node, f'"{dotted}" is repeated; it was set on line {self.lines[dotted]}. Keep one'
                )
            self.lines[dotted] = name_node.start_mark.line + 1
            self.blank.discard(dotted)
            values[name] = self.value(value_node, dotted, depth + 1)
        return {name: value for one in (*merged, values) for name, value in one.items()}

    def _error(self, node: Node, problem: str) -> InputError:
        return InputError(f"{self._source}:{node.start_mark.line + 1}: {problem}.")
