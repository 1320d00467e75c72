"""Iterators. There is no telling where one stands, so none can be saved."""

import gc
import io
import types
from typing import Any

from keepbest.recipes.authors import is_keepbest_file


def is_iterator(value: object) -> bool:
    return hasattr(type(value), "__next__") and not isinstance(value, io.IOBase)


def is_the_loop(value: Any, depth: int = 0) -> bool:
    """Whether this is `run.batches()`, or wraps it as `enumerate` does. Ask while a batch is being taken."""
    if isinstance(value, types.GeneratorType):
        return value.gi_running or is_keepbest_file(value.gi_code.co_filename)
    inner = (found for found in gc.get_referents(value) if is_iterator(found) or type(found) is tuple)
    return depth < 4 and any(is_the_loop(found, depth + 1) for found in inner)
