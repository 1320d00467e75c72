"""NumPy's private names."""

from typing import Any


def pickled_names(function: Any) -> list[str]:
    """What pickles from NumPy 1 and 2 call a function that rebuilds arrays. A list of allowed names needs both."""
    return [f"numpy.{core}.multiarray.{function.__name__}" for core in ("core", "_core")]
