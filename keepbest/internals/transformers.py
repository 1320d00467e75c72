"""Transformers' private names. Recipes that never use it pass through here, so nothing here imports it."""

from typing import Any

# The Trainer's method that puts a checkpoint's weights into the model. No callback is called before or after it.
LOADS_WEIGHTS = "_load_from_checkpoint"
LOADS_THE_BEST = "_load_best_model"  # From a local folder, for `load_best_model_at_end`.
ENDS_A_STEP = "_maybe_log_save_evaluate"  # Its last callback is `on_save`, and only where it saves by itself.


def collator_of(trainer: Any) -> Any:
    """It leaves out the columns that the model does not take."""
    return trainer._get_collator_with_removed_columns(trainer.data_collator)


def has_code(config: Any) -> bool:
    """Whether `save_pretrained` may copy source files. `register_for_auto_class` sets this, and nothing shows it."""
    return bool(getattr(config, "_auto_class", True))
