"""What `eval_step` returns, checked and turned into per-example columns."""

from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import torch

from keepbest.data.batches import as_array, as_arrays
from keepbest.errors import InputError
from keepbest.results.columns import Columns, label_of
from keepbest.store.names import check_metric_name

NOTES = ("label", "prediction")  # Kept for the report, like text, and never averaged.

_PER_EXAMPLE = (
    'Return one value per example, as in F.cross_entropy(logits, y, reduction="none") or logits.argmax(1) == y. '
    "For a mean over tokens, return a pair (sums, counts) with one of each per example."
)


def to_columns(output: Any, size: int, whole_split: Container[str], slices: Container[str] = ()) -> Columns:
    """Without the inputs of `whole_split` metrics."""
    if not isinstance(output, Mapping):
        raise InputError(
            f'eval_step returned a {type(output).__name__}, not a dict like {{"loss": ...}}. {_PER_EXAMPLE}'
        )
    columns: Columns = {}
    for key, value in output.items():
        check_metric_name(key)
        if key in slices:
            columns[key, "note"] = _groups(key, value, size)
        elif key in whole_split:
            continue
        elif isinstance(value, tuple) and len(value) == 2 and not any(isinstance(half, str) for half in value):
            columns[key, "value"], columns[key, "count"] = (_numbers(key, half, size) for half in value)
        elif key in NOTES or (isinstance(value, list | tuple) and value and isinstance(value[0], str | None)):
            columns[key, "note"] = per_example("eval_step", key, value, size)
        else:
            columns[key, "value"] = _numbers(key, value, size)
    return columns


def per_example(method: str, key: str, value: Any, size: int) -> np.ndarray:
    """A copy on the CPU, whose first dimension is the examples."""
    value = as_array(value) if isinstance(value, torch.Tensor) else as_arrays(value)
    try:
        is_text = isinstance(value, list | tuple) and bool(value) and isinstance(value[0], str)
        array = np.array(value, dtype=object if is_text else None)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f'{method}\'s "{key}" is not an array ({error}). {_PER_EXAMPLE}') from None
    if array.ndim == 0:
        raise InputError(
            f'{method}\'s "{key}" is one number for a batch of {size}, such as a batch mean. {_PER_EXAMPLE}'
        )
    if len(array) != size:
        raise InputError(f'{method}\'s "{key}" has {len(array)} values for a batch of {size}. {_PER_EXAMPLE}')
    return array


def _groups(key: str, value: Any, size: int) -> np.ndarray:
    """As text, or None where it is missing. Labels and predictions stay numbers, for the confusion matrix."""
    is_listed = isinstance(value, list | tuple)
    entries = [one.tolist() if hasattr(one, "tolist") else one for one in value] if is_listed else value
    array = per_example("eval_step", key, np.array(entries, object) if is_listed else entries, size)
    if array.size != size or any(isinstance(one, list | tuple | dict) for one in array.flat):
        raise InputError(f'eval_step\'s "{key}" must be one number or text for each example, to group them by.')
    if key in NOTES and array.dtype.kind in "biu":
        return array.reshape(size)
    return np.array([label_of(one) for one in array.flat], object)


def _numbers(key: str, value: Any, size: int) -> np.ndarray:
    array = per_example("eval_step", key, value, size)
    if array.size != size or array.dtype.kind not in "biuf":
        raise InputError(f'eval_step\'s "{key}" is {array.dtype} of shape {list(array.shape)}. {_PER_EXAMPLE}')
    return array.reshape(size).astype(np.float64)
