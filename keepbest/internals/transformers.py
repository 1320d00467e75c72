"""Transformers' private names. Recipes that never use it pass through here, so nothing here imports it."""

from typing import Any

# The Trainer's method that puts a checkpoint's weights into the model. No callback is called before or after it.
LOADS_WEIGHTS = "_load_from_checkpoint"


def has_code(config: Any) -> bool:
    """Whether `save_pretrained` may copy source files. `register_for_auto_class` sets this, and nothing shows it."""
    return bool(getattr(config, "_auto_class", True))
