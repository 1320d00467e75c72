"""An example as people would look at it: an image, text or a row. Its kind is guessed from its shape."""

import base64
import io
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from keepbest.data.batches import as_array
from keepbest.store.documents import storable
from keepbest.store.evaluations import Preview

_SIDE, _CHARACTERS, _NUMBERS, _PARTS = 112, 400, 12, 30


def previews(example: Any, tokenizer: Any) -> list[Preview]:
    parts = list(_parts(example, ""))
    return [
        _preview(name, value, tokenizer)
        for name, value in parts[:_PARTS]
        if name not in ("attention_mask", "token_type_ids")
    ]


def _parts(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _parts(inner, f"{name}.{key}".lstrip("."))
    elif isinstance(value, list | tuple) and not name and not all(isinstance(inner, int | float) for inner in value):
        for inner in value:
            yield from _parts(inner, "") if isinstance(inner, Mapping) else [("", inner)]
    else:
        yield name, value


def _preview(name: str, value: Any, tokenizer: Any) -> Preview:
    name = storable(name)
    if isinstance(value, Image.Image):
        return Preview(name=name, png=_png(value.convert("RGB")))
    is_numbers = isinstance(value, list | tuple) and all(isinstance(inner, int | float) for inner in value)
    array = as_array(value.to_dense()) if isinstance(value, torch.Tensor) else np.array(value) if is_numbers else value
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf" or array.size < 2:
        return Preview(name=name, text=_cut(f"{np.asarray(array).item():.6g}" if _is_one_number(array) else str(array)))
    if array.ndim == 1 and array.dtype.kind == "i" and hasattr(tokenizer, "decode") and array.min() >= 0:
        return Preview(name=name, text=_cut(tokenizer.decode(array[:_CHARACTERS].tolist(), skip_special_tokens=True)))
    if (pixels := _as_pixels(array)) is not None:
        return Preview(name=name, png=_png(Image.fromarray(pixels)))
    more = f" ... ({' x '.join(map(str, array.shape))})" if array.size > _NUMBERS else ""
    return Preview(name=name, text=" ".join(f"{number:.4g}" for number in array.flat[:_NUMBERS].tolist()) + more)


def _as_pixels(array: np.ndarray) -> np.ndarray | None:
    """Stretched to the full range, which undoes any normalisation well enough."""
    side = math.isqrt(array.size)
    if array.ndim == 1 and side**2 == array.size and array.min() >= 0 and array.dtype.kind != "i":
        array = array.reshape(side, side)
    if array.ndim == 3 and array.shape[0] in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] in (1, 3, 4):
        array = array[..., 0] if array.shape[2] == 1 else array[..., :3]
    elif array.ndim != 2:
        return None
    if min(array.shape[:2]) < 8:
        return None
    values = np.nan_to_num(array.astype(np.float64), nan=0, posinf=0, neginf=0)
    return np.asarray(255 * (values - values.min()) / (np.ptp(values) or 1), np.uint8)


def _png(image: Image.Image) -> str:
    image.thumbnail((_SIDE, _SIDE))
    image.save(file := io.BytesIO(), "png")
    return base64.b64encode(file.getvalue()).decode()


def _is_one_number(value: Any) -> bool:
    return isinstance(value, float | np.floating) or (
        isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind == "f"
    )


def _cut(text: str) -> str:
    return storable(text if len(text) <= _CHARACTERS else f"{text[:_CHARACTERS]}...")
