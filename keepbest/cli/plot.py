"""`keepbest plot`: the curves of several runs together. The plotting libraries are imported only to draw."""

import fnmatch
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from keepbest.cli import terminal
from keepbest.cli.options import Json, Storage
from keepbest.errors import InputError, did_you_mean, listing, shortened
from keepbest.results.charts import drawable, runs_together
from keepbest.store import resolution
from keepbest.store.curves import Curves
from keepbest.store.finding import find_runs
from keepbest.store.location import open_storage
from keepbest.store.names import is_unasked
from keepbest.store.references import Reference, parse_reference
from keepbest.store.runs import StoredRun, json_numbers

_MOST_RUNS, _MOST_METRICS, _UNASKED_FOR = 20, 24, 4
_KINDS = ("png", "svg", "pdf")
_LINES, _WIDEST = 16, 140
_COLOURS = (33, 208, 35, 196, 135, 130, 205, 244, 142, 44)  # Among a terminal's 256, and legible on black and on white.


def plot(
    *refs: Annotated[str, Parameter(help="An experiment, EXPERIMENT/RUN, a pattern of runs, or a checkpoint's run.")],
    metric: Annotated[
        list[str] | None, Parameter(help='A curve, or a pattern such as "system/*". Give it again for more.')
    ] = None,
    out: Annotated[Path | None, Parameter(help="A .png, .svg or .pdf file. Default: the terminal.")] = None,
    storage: Storage = None,
    json: Json = False,
) -> None:
    """Draw the curves of runs together, in the terminal or as a picture."""
    if out is not None and out.suffix.lower()[1:] not in _KINDS:
        raise InputError(f'A plot is a .png, .svg or .pdf file, not "{out.name}".')
    with terminal.messages():
        runs = _runs(refs, storage)
        curves, others = _curves(runs, metric or ())
    panels = {name: {run: shown for run in some if (shown := drawable(some[run]))} for name, some in curves.items()}
    if out is not None:
        _write(out, runs_together(panels, list(runs), out.suffix.lower()[1:]))
    if json:
        numbers = {
            name: {run: json_numbers({str(point.step): point.value for point in some[run]}) for run in some}
            for name, some in curves.items()
        }
        terminal.show_json({"curves": numbers, "out": out and str(out.absolute())})
        return
    print(f"Wrote {out}" if out else _as_text(panels, curves, list(runs)))
    if others and not metric:
        print(terminal.printable(f"With --metric: {listing(others, 12)}."))


def _runs(refs: Sequence[str], storage: str | None) -> dict[str, StoredRun]:
    """By the names that the plot gives them."""
    found: list[StoredRun] = []
    for ref in refs:
        if isinstance(reference := parse_reference(ref), Reference) and "@" not in ref:
            found += find_runs(open_storage(storage), reference.experiment, reference.runs)
        else:
            found.append(resolution.resolve(ref, storage).checkpoint.run)
    runs = {run.folder: run for run in found}.values()
    if not 0 < len(runs) <= _MOST_RUNS:
        raise InputError(
            f"A plot has 1 to {_MOST_RUNS} runs, and this would have {len(runs):,}. Name them, as in: "
            'keepbest plot digits/first "digits/lr-*" digits@best'
        )
    is_clear = len({*map(str, runs)}) == len(runs)
    return {str(run) if is_clear else run.folder.uri: run for run in runs}


def _curves(runs: Mapping[str, StoredRun], patterns: Sequence[str]) -> tuple[dict[str, Curves], list[str]]:
    """The chosen ones by metric and run, and the names of all others."""
    names: set[str] = set()

    def fits(name: str, pattern: str) -> bool:
        return name == pattern or fnmatch.fnmatchcase(name, pattern)

    def is_wanted(name: str) -> bool:
        names.add(name)
        return any(fits(name, pattern) for pattern in patterns) if patterns else not is_unasked(name)

    histories = {label: run.history(is_wanted) for label, run in runs.items()}
    found = sorted({name for history in histories.values() for name in history})
    for pattern in (pattern for pattern in patterns if not any(fits(name, pattern) for name in found)):
        known = f"Their curves: {listing(sorted(names), 30)}."
        raise InputError(f'No run of these has a curve "{pattern[:200]}".{did_you_mean(pattern, names)} {known}')
    watched = {run.state.metric for run in runs.values()}
    chosen = list(dict.fromkeys(name for pattern in patterns for name in found if fits(name, pattern)))
    chosen = chosen or sorted(found, key=lambda name: (name not in watched, not name.endswith("_loss")))[:_UNASKED_FOR]
    if not chosen:
        raise InputError(f"There are no curves of {listing(runs)} yet.")
    if len(chosen) > _MOST_METRICS:
        raise InputError(f"A plot has up to {_MOST_METRICS} metrics, and this would have {len(chosen):,}. Name fewer.")
    curves = {name: {run: some[name] for run, some in histories.items() if name in some} for name in chosen}
    return curves, sorted(names - set(chosen))


def _write(out: Path, picture: bytes) -> None:
    try:
        out.expanduser().write_bytes(picture)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from None


def _as_text(panels: Mapping[str, Curves], whole: Mapping[str, Curves], runs: Sequence[str]) -> str:
    """Runs are told apart by colour. Where there is none, or too few, each is drawn with a letter."""
    import plotext
    from rich.console import Console

    has_colour = Console(file=sys.stdout).color_system is not None and not Console().no_color
    by_letter = len(runs) > (len(_COLOURS) if has_colour else 1)
    plotext.terminal.limit(False, False)
    figure, lines = plotext.figure, []
    for name, panel in panels.items():
        figure.clear().theme("colorless").plot_size(min(shutil.get_terminal_size().columns, _WIDEST), _LINES)
        legend = []
        for run, points in panel.items():
            letter, colour = chr(ord("a") + (number := runs.index(run))), _COLOURS[number % len(_COLOURS)]
            marker = plotext.marker(letter if by_letter else "braille", plotext.pixel(colour))
            steps, values, _ = zip(*points, strict=True)
            figure.draw(figure.signal(steps, values, marker=marker).lines())
            sign, last = letter if by_letter else "━━", whole[name][run][-1]
            sign = f"\033[38;5;{colour}m{sign}\033[0m" if has_colour else sign
            legend.append(f"  {sign} {terminal.printable(run)}: {last.value:.4g} at step {last.step}")
        if panel:
            _mark_steps(figure, [points[end].step for points in panel.values() for end in (0, -1)])
        chart = figure.build().string(colorless=not has_colour).rstrip() if panel else "  No value is finite."
        lines += [terminal.printable(shortened(name, 200)), chart, *legend, ""]
    return "\n".join(lines)


def _mark_steps(figure: object, ends: Sequence[int]) -> None:
    steps = sorted({round(min(ends) + (max(ends) - min(ends)) * quarter / 4) for quarter in range(5)})
    figure.ruler("x").ticks(steps, [*map(str, steps)])  # type: ignore[attr-defined]
