"""Users' text stays text in Markdown."""

import re
from collections.abc import Iterable, Sequence

# Anything but plain prose, an underscore at the edge of a word, and what a renderer would make a link of.
_MARKUP = re.compile(r"[^\w ,.:;=+%/@'()-]|(?<![^\W_])_|_(?![^\W_])|://|www\.|@[\w-]+\.|^([-+]|\d+[.)]) ")


def text(value: object) -> str:
    """As it is where that is harmless, else as code. Escapes will not do: Prefect's UI shows them literally."""
    flat = " ".join(str(value).split())
    return code(flat) if _MARKUP.search(flat) else flat


def code(value: object) -> str:
    flat = " ".join(str(value).splitlines())
    fence = "`" * (max(map(len, re.findall("`+", flat)), default=0) + 1)
    return f"{fence} {flat} {fence}" if "`" in flat else f"`{flat}`"


def link(label: str, url: str) -> str:
    safe = re.sub(r"[\s()<>\"'\\]", lambda found: f"%{ord(found[0]):02X}", url)
    return f"[{text(label)}]({safe})" if url.startswith(("http://", "https://")) else f"{text(label)}: {code(url)}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head, *body = ([text(cell).replace("|", "\\|") for cell in row] for row in [header, *rows])
    lines = [head, ["---"] * len(head), *body]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
