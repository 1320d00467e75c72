"""Reading YAML that was pasted from a web page, whose no-break spaces look like indentation but are not.

The scanner finds the structure with `peek`, and takes the values with `prefix`. Only `peek` is shown plain spaces,
so a value keeps every character that it was written with.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

from ruamel.yaml.reader import Reader
from ruamel.yaml.scanner import Scanner

_SPACING = {
    "structure": r"(?m)^[ \xa0]+|(?<=[:,-])\xa0+|\xa0+(?=\r?$)",
    "block": r"(?m)^\xa0[ \xa0]*",
    "quoted": r"(?!)",
}
_DOS_END = "\x1a"


class PastedReader(Reader):
    within = "structure"

    def peek(self, index: int = 0) -> str:
        return self._views[self.within][int(self.pointer) + index]

    def check_printable(self, data: Any) -> None:
        super().check_printable(data.removesuffix(_DOS_END))

    @functools.cached_property
    def _views(self) -> dict[str, str]:
        text = self.buffer.replace(_DOS_END, "\0")
        return {name: re.sub(spaces, lambda found: " " * len(found[0]), text) for name, spaces in _SPACING.items()}


class PastedScanner(Scanner):
    def scan_flow_scalar(self, style: Any) -> Any:
        return self._within("quoted", super().scan_flow_scalar, style)

    def scan_block_scalar_indentation(self) -> Any:
        return self._within("block", super().scan_block_scalar_indentation)

    def _within(self, kind: str, scan: Callable[..., Any], *arguments: Any) -> Any:
        self.reader.within = kind
        found = scan(*arguments)
        self.reader.within = "structure"
        return found
