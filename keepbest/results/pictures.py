"""Logged images and histograms, as pictures for a page."""

import io

from PIL import Image, ImageDraw, ImageFont

from keepbest.store.media import Bins, Media

_WIDTH, _HEIGHT, _MARGIN, _LINE = 480, 320, 16, 28
# Previews are made beside training. WebP's default takes five times as long, and blurs them.
_QUICKEST = {"webp": {"lossless": True, "method": 0, "quality": 0}}


def picture_of(media: Media, data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data)) if media.kind == "image" else _bars(Bins.parse(data, media.file))


def fitted(picture: Image.Image, side: int, kind: str) -> bytes:
    """As a file of this kind. A small picture grows by whole pixels, since a browser would blur it."""
    if (times := side // max(picture.size)) > 1:
        picture = picture.resize((picture.width * times, picture.height * times), Image.Resampling.NEAREST)
    (picture := picture.copy()).thumbnail((side, side))
    picture.save(file := io.BytesIO(), kind, **_QUICKEST.get(kind, {}))
    return file.getvalue()


def _bars(bins: Bins) -> Image.Image:
    """Matplotlib would take fifty times as long, and a run may have thousands."""
    picture = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(20)
    top, floor, width = _MARGIN + _LINE, _HEIGHT - _MARGIN - _LINE, (_WIDTH - 2 * _MARGIN) / max(len(bins.counts), 9)
    left, most = (_WIDTH - width * len(bins.counts)) / 2, max(bins.counts)
    for number, count in enumerate(bins.counts):
        if count:
            height = max((floor - top) * count / most, 2)
            pen.rectangle((left + number * width, floor - height, left + (number + 1) * width - 1, floor), "#2563eb")
    pen.line((_MARGIN, floor, _WIDTH - _MARGIN, floor), "#8a94a6")
    title = f"{sum(bins.counts):,} values" + (f", and {bins.not_finite:,} not finite" if bins.not_finite else "")
    pen.text((_MARGIN, _MARGIN), title, "#1f2937", font)
    ends = [(_MARGIN, bins.low, "la"), (_WIDTH - _MARGIN, bins.high, "ra")] if bins.low < bins.high else []
    for x, value, anchor in [*ends, (_WIDTH / 2, bins.low / 2 + bins.high / 2, "ma")] if most else []:
        pen.text((x, floor + 6), f"{value:.4g}", "#1f2937", font, anchor)
    return picture
