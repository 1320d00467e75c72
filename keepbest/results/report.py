"""An evaluation as one self-contained HTML page."""

import base64
import time
from importlib import resources
from typing import Any, NamedTuple

import jinja2
import numpy as np

from keepbest.errors import InputError, KeepbestError, shortened
from keepbest.results import wording
from keepbest.results.charts import draw_curves, room_for_curves
from keepbest.results.columns import ID, Columns
from keepbest.results.comparison import Comparison, compare, notes_at, per_example, worst_rows
from keepbest.results.pictures import fitted, picture_of
from keepbest.results.tables import read_columns
from keepbest.store.aliases import Alias, Verdict
from keepbest.store.data_files import files_in
from keepbest.store.evaluations import StoredEvaluation, find_evaluations
from keepbest.store.location import Location
from keepbest.store.media import Media
from keepbest.store.records import shown

_MOST_CLASSES = 25
_MOST_LOGGED, _STEPS_SHOWN, _SIDE, _CHARACTERS = 12, 3, 560, 2000


class Decided(NamedTuple):
    alias: str
    verdict: Verdict
    comparison: Comparison | None


def render_report(evaluation: StoredEvaluation, decided: Decided | None = None) -> str:
    record, run, columns = evaluation.record, evaluation.run, read_columns(evaluation)
    if not record.shows_examples:  # Of the notes, only the numbers of classes are sure to be no example's content.
        columns = {
            (key, role): values
            for (key, role), values in columns.items()
            if role != "note" or (key in ("label", "prediction") and values.dtype.kind in "biu")
        }
    logged = run.logged(room_for_curves(run.state.metric))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters.update(number=wording.number, interval=wording.interval)
    template = environment.from_string((resources.files(__package__) / "report.html").read_text("utf-8"))
    return template.render(
        record=record,
        checkpoint=evaluation.checkpoint,
        when=time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(record.time)),
        curve=draw_curves(logged.curves, record.checkpoint.step, run.state.metric),
        logged=_logged(run.folder, [one for one in logged.media if one.step <= record.checkpoint.step]),
        examples=wording.examples_scored(scores := evaluation.to_json()),
        scores=wording.score_rows(scores),
        slices=[(*wording.slice_table(key, some), wording.slice_notes(some)) for key, some in scores["slices"].items()],
        decided=decided,
        champion=decided.comparison if decided else _against_champion(evaluation),
        code_names=wording.CODE_NAMES,
        as_of=record.as_of and shown(record.as_of),
        files=files_in(record.snapshot),
        worst=_worst(evaluation, columns),
        confusion=_confusion(columns),
    )


def _logged(run: Location, media: list[Media]) -> dict[str, Any]:
    """Of each name the first step, the last and one between. Histograms give way to text and images."""
    by_name: dict[str, list[Media]] = {}
    for one in sorted(media, key=lambda one: one.kind == "histogram"):
        by_name.setdefault(one.name, []).append(one)
    rows = {}
    for name, some in list(by_name.items())[:_MOST_LOGGED]:
        chosen = (some[place] for place in np.unique(np.linspace(0, len(some) - 1, _STEPS_SHOWN).round().astype(int)))
        rows[name] = [(one, _shown(one, data)) for one in chosen if (data := one.read(run)) is not None]
    return {"rows": rows, "more": len(by_name) - len(rows)}


def _shown(media: Media, data: bytes) -> str:
    if media.kind == "text":
        return shortened(data.decode(), _CHARACTERS)
    return base64.b64encode(fitted(picture_of(media, data), _SIDE, "png")).decode()


def _against_champion(evaluation: StoredEvaluation) -> Comparison | str:
    """A comparison, or why there is none."""
    run, record = evaluation.run, evaluation.record
    try:
        champion = Alias(run.storage, run.experiment, "champion").resolve()
    except InputError:
        return f"{run.experiment} has no champion yet."
    except KeepbestError as error:
        return str(error)
    if champion.saved.id == record.checkpoint.id:
        return "This checkpoint is the champion."
    own = champion.recipe
    paired = max(  # With its own code if possible, and on the very same examples, not only on the same ids.
        (found for found in find_evaluations(champion, record.split) if found.record.data == record.data),
        key=lambda found: (
            own is not None and found.record.code.digest == own.digest,
            found.record.content == record.content,
        ),
        default=None,
    )
    if not paired:
        return f'The champion, {champion}, has not been scored on this data. "keepbest compare" does that.'
    try:
        return compare(evaluation, paired)
    except KeepbestError as error:
        return str(error)


def _worst(evaluation: StoredEvaluation, columns: Columns) -> dict[str, Any] | None:
    if (worst := worst_rows(columns, evaluation.run)) is None:
        return None
    (key, rows), previews = worst, evaluation.read_inputs().previews if evaluation.record.shows_examples else {}
    values, ids = per_example(columns, key), columns[ID][rows].tolist()
    listed = [
        (name, previews.get(str(name), []), float(values[row]), notes_at(columns, row))
        for name, row in zip(ids, rows, strict=True)
    ]
    for _, parts, _, notes in listed:  # A label has a column of its own.
        parts[:] = [part for part in parts if part.png or part.text != notes.get(part.name or "label")]
    return {"key": key, "rows": listed, "has_inputs": bool(previews)}


def _confusion(columns: Columns) -> dict[str, Any] | None:
    pair = [columns.get((name, "note")) for name in ("label", "prediction")]
    if any(side is None or side.dtype.kind == "f" or isinstance(side[0], np.ndarray) for side in pair):
        return None
    sides = [side.astype(np.int64) if side.dtype.kind == "b" else side for side in pair if side is not None]
    if any(side.dtype.kind == "O" for side in sides):
        sides = [side.astype(str) for side in sides]
    classes, codes, counts = np.unique(np.concatenate(sides), return_inverse=True, return_counts=True)
    kept = np.sort(np.argsort(-counts, kind="stable")[:_MOST_CLASSES])
    position = np.full(len(classes), len(kept))
    position[kept] = np.arange(len(kept))
    names = [shortened(str(name), 40) for name in classes[kept]] + ["all others"] * (len(classes) > len(kept))
    labels, predictions = position[codes].reshape(2, -1)
    matrix = np.bincount(labels * len(names) + predictions, minlength=len(names) ** 2).reshape(len(names), -1)
    return {"names": names, "rows": matrix.tolist()}
