"""What can be logged besides numbers. Images and histograms are made on their device, which is never waited for."""

import io
import math
from typing import Any

import numpy as np
import torch

from keepbest.distributed.shards import is_sharded
from keepbest.errors import InputError
from keepbest.store.media import Bins
from keepbest.system.logs import Warnings

MOST_CHARACTERS = 100_000
MOST_PIXELS, LONGEST_SIDE = 4096 * 4096, 16_000
_CHANNELS = (1, 3, 4)
_BINS, _VALUES_AT_ONCE = 64, 2**22


class Image:
    """A picture for `run.log`: a tensor or an array, a Pillow image or a Matplotlib figure. A batch becomes a grid.

    `value_range` gives the values for black and for white. By default those are 0 and 1, or 0 and 255 for integers.
    """

    def __init__(self, picture: Any, /, *, value_range: tuple[float, float] | None = None) -> None:
        batch = _as_batch(picture)
        count, _, height, width = batch.shape
        columns, gap = math.ceil(math.sqrt(count)), int(count > 1)
        rows = math.ceil(count / columns)
        _refuse_large(rows * (height + gap), columns * (width + gap))
        white = 1 if batch.is_floating_point() or batch.dtype == torch.bool else 255
        low, high = (0, white) if value_range is None else _checked_range(value_range)
        levels = (batch.float() - low) * (255 / (high - low))
        self._range, self._is_within = (low, high), ((levels > -1) & (levels < 256)).all()
        cells = levels.nan_to_num_().clamp_(0, 255).round_().to(torch.uint8)
        cells = torch.nn.functional.pad(cells, (0, gap, 0, gap, 0, 0, 0, rows * columns - count), value=128)
        grid = cells.unflatten(0, (rows, columns)).permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
        self._pixels = grid[: len(grid) - gap, : grid.shape[1] - gap]


class Histogram:
    """The distribution of a tensor's, an array's or a list's values, for `run.log`."""

    def __init__(self, values: Any, /) -> None:
        flat = _as_tensor(values, "A histogram takes a tensor, an array or a list of numbers").flatten()
        if not len(flat):
            raise InputError("A histogram needs at least one value, and was given none.")
        kind = torch.float64 if flat.dtype == torch.float64 else torch.float32
        parts = flat.split(_VALUES_AT_ONCE)  # So that a large layer is never copied whole.
        low = torch.stack([part.to(kind).nan_to_num(math.inf, math.inf, math.inf).amin() for part in parts]).amin()
        high = torch.stack([part.to(kind).nan_to_num(-math.inf, -math.inf, -math.inf).amax() for part in parts]).amax()
        self._ends, self._counts = torch.stack([low, high]), flat.new_zeros(_BINS + 1, dtype=torch.int64)
        for part in (part.to(kind) for part in parts):
            # In halves, since the difference of two finite numbers may not be finite.
            places = (part / 2).sub_(low / 2).div_(high / 2 - low / 2).nan_to_num_(0.5).mul_(_BINS).clamp_(0, _BINS - 1)
            bins = places.masked_fill_(~part.isfinite(), _BINS).long()
            self._counts.scatter_add_(0, bins, bins.new_ones(1).expand_as(bins))


def is_media(name: str, value: object) -> bool:
    if isinstance(value, str) and len(value) > MOST_CHARACTERS:
        raise InputError(
            f'"{name}" has {len(value):,} characters, and logged text may have {MOST_CHARACTERS:,}. Log a part of it.'
        )
    return isinstance(value, str | Image | Histogram)


def on_host(name: str, value: str | Image | Histogram, warnings: Warnings) -> Any:
    """As the store takes it. This does wait for the device."""
    if isinstance(value, Image):
        if not value._is_within:
            warnings.once(
                f'The image "{name}" has values outside {value._range[0]:g} to {value._range[1]:g}, which are cut off. '
                "Give its range, as in keepbest.Image(x, value_range=(-1, 1))."
            )
        return value._pixels.cpu().contiguous().numpy()
    if isinstance(value, Histogram):
        *counts, not_finite = value._counts.tolist()
        low, high = value._ends.tolist() if any(counts) else (0, 0)
        return Bins(low=low, high=high, counts=counts if low < high else [sum(counts)], not_finite=not_finite)
    return str(value)


def _as_batch(picture: Any) -> torch.Tensor:
    """By image, channel, row and column."""
    if hasattr(picture, "savefig"):
        from PIL.Image import open as open_image

        _refuse_large(*(round(side * picture.dpi) for side in picture.get_size_inches()[::-1]))
        picture.savefig(file := io.BytesIO(), format="png", dpi=picture.dpi)
        picture = open_image(file)
    if hasattr(picture, "getbands"):
        _refuse_large(picture.height, picture.width)
        is_deep = picture.mode.startswith(("I", "F"))  # Converting these would cut their values off.
        picture = np.array(picture if is_deep else picture.convert("RGBA" if picture.has_transparency_data else "RGB"))
    given = _as_tensor(picture, "An image takes a tensor, an array, a Pillow image or a Matplotlib figure")
    batch = given[None, None] if given.ndim == 2 else given[None] if given.ndim == 3 else given
    first, last = (given.ndim in (2, 3, 4) and batch.shape[axis] in _CHANNELS for axis in (1, 3))
    if not (given.numel() and (first or last)):
        raise InputError(
            f"An image cannot have the shape {list(given.shape)}. Give [height, width], with 1, 3 or 4 channels before "
            "or after those, and for a batch its size first, as in [16, 1, 28, 28]."
        )
    is_first = first and (not last or given.ndim == 2 or isinstance(picture, torch.Tensor))
    return batch if is_first else batch.permute(0, 3, 1, 2)


def _as_tensor(value: Any, takes: str) -> torch.Tensor:
    try:
        if not isinstance(value, torch.Tensor):
            value = torch.from_numpy(np.require(value, requirements=["C", "W", "E"]))
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{takes}, not this {type(value).__name__}.") from None
    if value.is_complex() or value.layout != torch.strided:
        raise InputError(f"{takes}, and this tensor is complex or sparse. Use its .abs() or its .to_dense().")
    whole: torch.Tensor = value.full_tensor() if is_sharded(value) else value
    return whole.detach()


def _checked_range(given: Any) -> tuple[float, float]:
    try:
        low, high = map(float, given)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise InputError(f"value_range is a low number and a higher one, as in (-1, 1), not {given!r:.60}.")
    return low, high


def _refuse_large(height: int, width: int) -> None:
    if height * width > MOST_PIXELS or max(height, width) > LONGEST_SIDE:
        raise InputError(
            f"This image is {width:,} by {height:,} pixels. One may have {MOST_PIXELS:,} pixels, and {LONGEST_SIDE:,} "
            "on a side. Scale it down, or log fewer of the batch."
        )
