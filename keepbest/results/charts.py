"""Charts. Those for pages are SVG images that need no script, font file or network."""

import base64
import io
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keepbest.errors import shortened
from keepbest.store.curves import Curves, Point
from keepbest.store.names import is_unasked
from keepbest.store.runs import StoredRun

_MOST_POINTS, _MOST_PANELS = 300, 6
_GREY, _BLUE, _RED = "#8a94a6", "#2563eb", "#dc2626"
_COLOURS = (_BLUE, "#d97706", "#059669", "#7c3aed", "#db2777")
_STYLE: Any = {
    "font.size": 9,
    "svg.fonttype": "none",
    "text.parse_math": False,  # Names may have dollar signs.
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e5e7eb",
    "legend.frameon": False,
}


def learning_curve(run: StoredRun, marked_step: int | None) -> str | None:
    return draw_curves(run.history(room_for_curves(run.state.metric)), marked_step, run.state.metric)


def room_for_curves(metric: str | None) -> Callable[[str], bool]:
    """Chooses the curves to read, for as many panels as a chart has."""
    shown = {"loss", _key(metric or "loss")}

    def has_room(name: str) -> bool:
        if len(shown) < _MOST_PANELS and not is_unasked(name):
            shown.add(_key(name))
        return _key(name) in shown and not is_unasked(name)

    return has_room


def draw_curves(curves: Curves, marked_step: int | None, metric: str | None) -> str | None:
    """One panel per key, with its splits together. None where nothing finite was logged."""
    panels: dict[str, Curves] = defaultdict(dict)
    for name, points in sorted(curves.items()):
        if shown := drawable(points):
            panels[_key(name)][name] = shown
    keys = sorted(panels, key=lambda key: (metric not in panels[key], key != "loss", key))[:_MOST_PANELS]

    def draw(axes: Any, key: str) -> None:
        lines, labels = [], [shortened(name, 40) for name in panels[key]]
        for number, (name, points) in enumerate(panels[key].items()):
            colour = _GREY if name.startswith("train_") else _COLOURS[max(number - 1, 0) % len(_COLOURS)]
            steps, values, _ = zip(*points, strict=True)
            lines += axes.plot(steps, values, color=colour, marker="o" if len(points) <= 30 else None, markersize=3)
        if marked_step is not None:
            lines.append(axes.axvline(marked_step, color=_RED, linestyle="--", linewidth=1))
            labels.append(f"chosen: step {marked_step:,}")
        _label_steps(axes, lines, labels)

    return _image(keys, draw)


def scores_by_setting(settings: Sequence[Mapping[str, Any]], space: Mapping[str, Any], metric: str) -> str | None:
    """A panel for each key of a sweep's space. `settings` are those of its summary, best first."""
    scored = [one for one in settings if one["score"] is not None and abs(one["score"]) < 1e100]

    def draw(axes: Any, key: str) -> None:
        given, is_listed = space[key], isinstance(space[key], list)
        names = [repr(value) for value in given] if is_listed else []
        places = [names.index(repr(one["values"][key])) if is_listed else one["values"][key] for one in scored]
        colours = [_RED if one is scored[0] else _BLUE if one["status"] == "finished" else _GREY for one in scored]
        axes.scatter(places[::-1], [one["score"] for one in scored][::-1], c=colours[::-1], s=24, zorder=3)
        for place, one, colour in zip(places, scored, colours, strict=True):
            axes.vlines(place, *one["interval"] or [one["score"]] * 2, color=colour, linewidth=1)
        if is_listed:
            ticks = [shortened(str(value), 16) for value in given]
            axes.set_xticks(range(len(given)), ticks, rotation=45 * (len(given) > 6))
        elif given["log"]:
            axes.set(xscale="log", xlim=(given["low"] / 1.1, given["high"] * 1.1))
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter("{x:g}" if given["high"] < 10 * given["low"] else "")
        axes.set(xlabel=shortened(key, 60), ylabel=shortened(metric, 40))
        axes.set_title("red: the best; grey: not trained to the end", loc="left", fontsize=8, color=_GREY)

    return _image(list(space)[: 2 * _MOST_PANELS] if scored else [], draw)


def scores_by_step(evaluations: Sequence[Mapping[str, Any]]) -> str | None:
    """A panel for each score, with a line and its intervals for each run and split."""
    panels: dict[str, dict[str, list[tuple[int, float, Sequence[float]]]]] = defaultdict(lambda: defaultdict(list))
    for one in sorted(evaluations, key=lambda one: one["checkpoint"]["step"]):
        for name, value in one["metrics"].items():
            if value is not None and abs(value) < 1e100:
                point = one["checkpoint"]["step"], value, one["intervals"].get(name) or (value, value)
                panels[name.removeprefix(f"{one['split']}_")][f"{one['checkpoint']['run']} on {one['split']}"].append(
                    point
                )

    def draw(axes: Any, key: str) -> None:
        lines = []
        for number, points in enumerate(panels[key].values()):
            (steps, values, bounds), colour = zip(*points, strict=True), _COLOURS[number % len(_COLOURS)]
            lines += axes.plot(steps, values, color=colour, marker="o", markersize=3)
            axes.fill_between(steps, *zip(*bounds, strict=True), color=colour, alpha=0.15, linewidth=0)
        axes.set_ylabel(shortened(key, 40))
        _label_steps(axes, lines[: len(_COLOURS)], [shortened(name, 40) for name in panels[key]][: len(_COLOURS)])

    return _image(list(panels)[:_MOST_PANELS], draw)


def runs_together(panels: Mapping[str, Curves], runs: Sequence[str], kind: str) -> bytes:
    """A file of this kind, with a panel for each metric. Its `Curves` are by run."""
    from matplotlib import colormaps

    shades = [colormaps["tab20"](number) for start in (0, 1) for number in range(start, 20, 2)]
    colours, lines = dict(zip(runs, shades, strict=False)), {}

    def draw(axes: Any, metric: str) -> None:
        for run, points in panels[metric].items():
            steps, values, _ = zip(*points, strict=True)
            marker = "o" if len(points) <= 30 else None
            [lines[run]] = axes.plot(steps, values, color=colours[run], marker=marker, markersize=3, linewidth=1.2)
        axes.set_title(shortened(metric, 60), loc="left")
        _count_steps(axes)
        if metric == list(panels)[-1]:
            labels, columns = [shortened(run, 45) for run in lines], 1 + (len(panels) > 1)
            axes.figure.legend(lines.values(), labels, loc="outside lower center", ncols=columns)

    return _figure(list(panels), draw, kind, below=0.2 * math.ceil(len(runs) / min(len(panels), 2)))


def _image(keys: Sequence[str], draw: Any) -> str | None:
    """As a data URI. A browser runs no script in such an image."""
    return f"data:image/svg+xml;base64,{base64.b64encode(_figure(keys, draw, 'svg')).decode()}" if keys else None


def _figure(keys: Sequence[str], draw: Any, kind: str, below: float = 0) -> bytes:
    """With a panel for each key, and so many inches `below` them."""
    import matplotlib
    from matplotlib.figure import Figure

    columns, rows, file = min(len(keys), 2), math.ceil(len(keys) / 2), io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # The browser has the glyphs.
        figure = Figure((4.6 * columns, 2.6 * rows + below), layout="constrained")
        for position, key in enumerate(keys, 1):
            draw(figure.add_subplot(rows, columns, position), key)
        figure.savefig(file, format=kind, dpi=150, metadata={"Date": None, "Creator": None} if kind == "svg" else None)
    if kind != "svg":
        return file.getvalue()
    return re.sub(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]", b"?", file.getvalue())  # XML has no place for these.


def _count_steps(axes: Any) -> None:
    axes.set_xlabel("step")
    axes.xaxis.get_major_locator().set_params(integer=True, nbins=6)


def _label_steps(axes: Any, lines: list[Any], labels: list[str]) -> None:
    _count_steps(axes)
    axes.legend(lines, labels, loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderaxespad=0, fontsize=8)


def _key(name: str) -> str:
    return name.partition("_")[2] or name


def drawable(points: list[Point]) -> list[Point]:
    """The finite ones. Where there are more than pixels to show them, means over neighbouring steps."""
    points = [point for point in points if abs(point.value) < 1e100]
    size = math.ceil(len(points) / _MOST_POINTS) or 1
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [group[-1]._replace(value=sum(point.value for point in group) / len(group)) for group in groups]
