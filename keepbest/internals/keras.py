"""Keras's private names."""

from typing import Any


def epoch_iterator_class() -> Any:
    """`fit` shows its callbacks neither its data nor the object that goes through it."""
    from keras.src.backend.torch.trainer import TorchEpochIterator

    return TorchEpochIterator


def source_of(iterator: Any) -> Any:
    """The loader, the `PyDataset` or the tuple of arrays that `fit` was given. None for any other."""
    found = (getattr(iterator.data_adapter, name, None) for name in ("_dataloader", "py_dataset", "_inputs"))
    return next((source for source in found if source is not None), None)


def set_epoch(iterator: Any, epoch: int) -> None:
    """Keras shuffles by a count of passes that begins anew in each `fit`, and that is 1 in the first epoch."""
    iterator.data_adapter._epoch = epoch + 1
    if not spans_epochs(iterator):
        iterator._current_iterator = None


def spans_epochs(iterator: Any) -> bool:
    """With `steps_per_epoch`, an epoch goes on reading where the one before stopped."""
    return iterator.steps_per_epoch not in (None, iterator.data_adapter.num_batches)


def is_validation(arguments_of_evaluate: dict[str, Any]) -> bool:
    return bool(arguments_of_evaluate.get("_use_cached_eval_dataset"))
