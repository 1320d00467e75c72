"""The commands that only read the store. They import no torch, Ray, Prefect or MLflow."""

import logging
import textwrap
from typing import Annotated, Any

from cyclopts import Parameter

from keepbest.cli import summaries, terminal
from keepbest.cli.options import Json, Ref, Storage
from keepbest.errors import DamagedCheckpointError, shortened
from keepbest.results.wording import size
from keepbest.store import resolution
from keepbest.store.data_files import DataFile, files_in
from keepbest.store.evaluations import Evaluation, evaluations_of
from keepbest.store.finding import find_runs, is_pattern
from keepbest.store.location import open_storage
from keepbest.store.records import as_json, shown
from keepbest.store.references import Reference, parse_reference
from keepbest.store.runs import StoredCheckpoint, repair_advice
from keepbest.store.upkeep.diff import diff as diff_runs
from keepbest.system.logs import format_metrics

log = logging.getLogger(__name__)


def resolve(ref: Ref, /, *, storage: Storage = None, json: Json = False) -> None:
    """Print the URI of the checkpoint that a reference names."""
    checkpoint, notes = chosen(ref, storage)
    terminal.show_json(checkpoint.to_json() | {"notes": notes}) if json else print(checkpoint.uri)


def show(ref: Ref, /, *, storage: Storage = None, json: Json = False) -> None:
    """Describe a checkpoint: its scores, parameters, items, origin and evaluations."""
    reference = parse_reference(ref)
    if isinstance(reference, Reference) and "@" not in ref and not is_pattern(reference.runs):
        (run,) = find_runs(open_storage(storage), reference.experiment, reference.runs)
        if run.best is None:  # Naming a run is also how one asks why it has nothing.
            terminal.show_json(run.to_json()) if json else summaries.show_training(run.to_json(), next_step=False)
            return
    checkpoint, _ = chosen(ref, storage)
    run, manifest, start = checkpoint.run, checkpoint.manifest, checkpoint.start
    items = {
        name: {"kind": item.kind, "bytes": sum(file.size for file in item.files.values())}
        for name, item in manifest.items.items()
        if name in checkpoint.item_names
    }
    scored = evaluations_of(run, checkpoint.saved.id)
    evaluations = [stored.to_json() | {"as_of": as_json(stored.record.as_of)} for stored in scored]
    origin = start.model_dump(mode="json", include={"git", "packages", "parent", "flow_run"})
    files = sorted(files_in(start.snapshot), key=lambda file: file["path"])
    origin |= {"as_of": as_json(start.as_of), "data": files}
    if json:
        facts = {"items": items, "seed": manifest.seed, "recipe": manifest.recipe, "status": run.status}
        facts |= {
            key: value
            for key, value in run.to_json().items()
            if key in ("fork", "changes", "ingredients", "tags", "note")
        }
        terminal.show_json(checkpoint.to_json() | facts | origin | {"evaluations": evaluations})
        return
    git = start.git and start.git["commit"][:12] + (" with uncommitted changes" if start.git["dirty"] else "")
    rows: list[tuple[str, Any]] = [
        ("uri", checkpoint.uri),
        ("id", checkpoint.saved.id),
        ("run", f"{run.status} at step {run.state.step}"),
        ("saved", summaries.when(manifest.time) + (f", in epoch {manifest.epoch}" if manifest.epoch else "")),
        ("as of", start.as_of and shown(start.as_of)),
        ("data", _span(files)),
        ("scores", format_metrics(manifest.metrics)),
        ("items", ", ".join(f"{name} ({size(item['bytes'])})" for name, item in items.items())),  # type: ignore[arg-type]
        ("params", summaries.params_line(manifest.params or {})),
        ("recipe", manifest.recipe),
        ("seed", manifest.seed),
        ("commit", git),
        ("parent", start.parent and start.parent.uri),
        *summaries.history_rows(run.to_json()),
        *summaries.label_rows(run.to_json()),
        *(("evaluated", _scores(stored.record)) for stored in scored),
    ]
    print(checkpoint)
    terminal.show_table([row for row in rows if row[1] not in (None, "")], indent="  ")


def _scores(record: Evaluation) -> str:
    date = f", as of {shown(record.as_of)}" if record.as_of else ""
    return f"{format_metrics(record.metrics)}  ({record.examples:,} examples{date})"


def _span(files: list[DataFile]) -> str:
    if len(files) < 2:
        return files[0]["path"] if files else ""
    total = size(sum(file["size"] for file in files))
    return f"{len(files):,} files of {total}: {files[0]['path']} to {files[-1]['path']}"


def diff(
    a: Annotated[str, Parameter(help="A run or a checkpoint.")],
    b: Annotated[str, Parameter(help="The one to set beside it.")],
    /,
    *,
    storage: Storage = None,
    json: Json = False,
) -> None:
    """Show what differs between two runs: config, code, packages, data and scores."""
    found = diff_runs(a, b, open_storage(storage))
    if json:
        terminal.show_json(found)
        return
    print(f"A  {found['a']}\nB  {found['b']}")
    for part in ("config", "code", "packages", "data", "metrics"):
        print(f"\n{part}" + ("" if found[part] else ": the same"))
        pairs = {key: pair for key, pair in found[part].items() if "diff" not in pair}
        rows = [(key, _brief(pair["a"]), _brief(pair["b"])) for key, pair in pairs.items()]
        terminal.show_table(rows, ("", "A", "B") if rows else (), "  ")
        for key in sorted(found[part].keys() - pairs.keys()):
            text = found[part][key]["diff"] or "Only the ends of its lines differ."
            print(textwrap.indent(terminal.printable(text if text.startswith("---") else f"{key}: {text}"), "  "))


def _brief(value: Any) -> str:
    return "none" if value is None else f"{value:.6g}" if isinstance(value, float) else shortened(str(value), 70)


def verify(ref: Ref, /, *, storage: Storage = None, json: Json = False) -> None:
    """Read every file of a checkpoint, and check it against its checksum."""
    checkpoint, _ = chosen(ref, storage, as_listed=True)
    if problems := checkpoint.verify():
        raise DamagedCheckpointError("\n".join([*problems, repair_advice(checkpoint.run.folder)]))
    files, total = len(checkpoint.manifest.files) + 1, checkpoint.saved.size
    if json:
        terminal.show_json({"ok": True, "files": files, "bytes": total, "checkpoint": checkpoint.to_json()})
    else:
        print(f"{checkpoint} is whole: {files} files, {size(total)}.")


def chosen(ref: str, storage: str | None, *, as_listed: bool = False) -> tuple[StoredCheckpoint, tuple[str, ...]]:
    choice = resolution.resolve(ref, storage, as_listed=as_listed)
    with terminal.messages():
        for note in choice.notes:
            log.warning("%s", note)
    return choice.checkpoint, choice.notes
