"""Users' text stays text in Markdown."""

import re
from collections.abc import Iterable, Sequence


def text(value: object) -> str:
    """As character references, which no renderer reads as markup, a table's border or a link."""
    return re.sub(r"[^\w ,=+]|_", lambda found: f"&#{ord(found[0])};", " ".join(str(value).split()))


def code(value: object) -> str:
    flat = " ".join(str(value).splitlines())
    fence = "`" * (max(map(len, re.findall("`+", flat)), default=0) + 1)
    return f"{fence} {flat} {fence}" if "`" in flat else f"`{flat}`"


def link(label: str, url: str) -> str:
    safe = re.sub(r"[\s()<>\"'\\]", lambda found: f"%{ord(found[0]):02X}", url)
    return f"[{text(label)}]({safe})" if url.startswith(("http://", "https://")) else f"{text(label)}: {code(url)}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [[text(cell) for cell in header], ["---"] * len(header), *([text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
