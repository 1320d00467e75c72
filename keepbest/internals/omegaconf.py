"""OmegaConf's private names."""

from collections.abc import Mapping
from typing import Any


def content_of(attributes: Mapping[str, Any]) -> Any:
    """Of a pickled node: a container's nodes, or a leaf's value."""
    return attributes.get("_content", attributes.get("_val"))
