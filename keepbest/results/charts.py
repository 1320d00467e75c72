"""The learning curve, as SVG that needs no script, font file or network."""

import math
from collections import defaultdict
from html import escape

from keepbest.store.curves import Curves, Point

_WIDTH, _HEIGHT = 440, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 18, 34, 38
_COLOURS = ("#8a94a6", "#2563eb", "#d97706", "#059669")
_MOST_POINTS, _MOST_PANELS = 300, 6


def learning_curve(curves: Curves, marked_step: int | None, metric: str | None) -> str | None:
    """One panel per key, with its splits together. None where nothing finite was logged."""
    panels: dict[str, Curves] = defaultdict(dict)
    for name, points in sorted(curves.items()):
        if finite := [point for point in points if abs(point.value) < 1e100]:
            panels[name.partition("_")[2] or name][name] = _thinned(finite)
    keys = sorted(panels, key=lambda key: (metric not in panels[key], key != "loss", key))[:_MOST_PANELS]
    if not keys:
        return None
    width, height = _WIDTH * min(len(keys), 2), _HEIGHT * math.ceil(len(keys) / 2)
    body = "".join(
        f'<g transform="translate({_WIDTH * (at % 2)} {_HEIGHT * (at // 2)})">{_panel(panels[key], marked_step)}</g>'
        for at, key in enumerate(keys)
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        'role="img" aria-label="Learning curve" font-family="system-ui, sans-serif" font-size="12" fill="#374151">'
        f'<rect width="{width}" height="{height}" fill="#fff"/>{body}</svg>'
    )


def _panel(curves: Curves, marked_step: int | None) -> str:
    points = [point for curve in curves.values() for point in curve]
    steps = _ticks(0, max(max(point.step for point in points), marked_step or 0, 4))
    values = _ticks(min(point.value for point in points), max(point.value for point in points))

    def x(step: float) -> str:
        return f"{_LEFT + (_WIDTH - _LEFT - _RIGHT) * step / steps[-1]:.1f}"

    def y(value: float) -> str:
        return f"{_TOP + (_HEIGHT - _TOP - _BOTTOM) * (values[-1] - value) / (values[-1] - values[0]):.1f}"

    parts = [
        f'<path d="M{_LEFT} {y(value)}H{_WIDTH - _RIGHT}" stroke="#e5e7eb"/>'
        f'<text x="{_LEFT - 6}" y="{y(value)}" dy="4" text-anchor="end">{value:.4g}</text>'
        for value in values
    ]
    parts += [f'<text x="{x(step)}" y="{_HEIGHT - 22}" text-anchor="middle">{step:,.0f}</text>' for step in steps]
    parts.append(f'<text x="{x(steps[-1] / 2)}" y="{_HEIGHT - 6}" text-anchor="middle" fill="#6b7280">step</text>')
    legend = []
    for number, (name, curve) in enumerate(curves.items(), start=not next(iter(curves)).startswith("train_")):
        colour = _COLOURS[number % len(_COLOURS)]
        line = " ".join(f"{x(point.step)},{y(point.value)}" for point in curve)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.6"/>')
        parts += [
            f'<circle cx="{x(p.step)}" cy="{y(p.value)}" r="2.5" fill="{colour}"/>' for p in curve if len(curve) <= 30
        ]
        legend.append(f'<tspan fill="{colour}" font-weight="600" dx="10">{escape(name[:40])}</tspan>')
    if marked_step is not None:
        parts.append(
            f'<path d="M{x(marked_step)} {_TOP}V{_HEIGHT - _BOTTOM}" stroke="#dc2626" stroke-dasharray="4 3"/>'
        )
        legend.append(f'<tspan fill="#dc2626" dx="10">chosen: step {marked_step:,}</tspan>')
    return "".join(parts) + f'<text x="{_LEFT - 10}" y="20">{"".join(legend)}</text>'


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that enclose the range."""
    if high - low <= max(abs(high), 1e-100) * 1e-9:
        margin = abs(high) / 10 or 1
        low, high = low - margin, high + margin
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(factor * power for factor in (1, 2, 5, 10) if (high - low) / (factor * power) <= 5.001)
    return [number * gap for number in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _thinned(points: list[Point]) -> list[Point]:
    """Means over neighbouring steps, where there are more points than pixels to show them."""
    size = math.ceil(len(points) / _MOST_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [group[-1]._replace(value=sum(point.value for point in group) / len(group)) for group in groups]
