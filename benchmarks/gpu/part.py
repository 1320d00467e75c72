"""`python -m benchmarks.gpu.part MODULE.FUNCTION`: one part, in the current folder."""

import importlib
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.gpu.running import FIGURES
from tests.support.isolation import isolate

Note = Callable[..., None]  # It takes figures by name. They are kept even if the part then fails or hangs.


def main(target: str) -> None:
    folder, figures = Path.cwd(), dict[str, Any]()

    def note(**more: Any) -> None:
        figures.update(more)
        (draft := folder / "draft.json").write_text(json.dumps(figures))
        draft.replace(folder / FIGURES)

    isolate()
    os.environ["KEEPBEST_HOME"] = str(folder / "home")
    module, function = target.split(".")
    getattr(importlib.import_module(f"benchmarks.gpu.{module}"), function)(folder, note)


if __name__ == "__main__":
    main(sys.argv[1])
