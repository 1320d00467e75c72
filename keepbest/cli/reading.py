"""The commands that only read the store. They import no torch, Ray, Prefect or MLflow."""

import json as json_module
import logging
import time
from collections.abc import Sequence
from typing import Annotated, Any

from cyclopts import Parameter

from keepbest.cli import summaries, terminal
from keepbest.cli.options import Json, Ref, Storage
from keepbest.results.wording import number, size
from keepbest.store import resolution
from keepbest.store.aliases import Alias, aliases_of
from keepbest.store.evaluations import evaluations_of
from keepbest.store.location import Location, open_storage
from keepbest.store.references import Reference, parse_reference
from keepbest.store.runs import StoredCheckpoint, StoredRun, experiments, find_runs, is_pattern
from keepbest.store.selection import rank_runs
from keepbest.system.logs import format_metrics

log = logging.getLogger(__name__)


def resolve(ref: Ref, /, *, storage: Storage = None, json: Json = False) -> None:
    """Print the URI of the checkpoint that a reference names."""
    checkpoint, notes = chosen(ref, storage)
    terminal.show_json(checkpoint.to_json() | {"notes": notes}) if json else print(checkpoint.uri)


def ls(
    scope: Annotated[str | None, Parameter(help="EXPERIMENT, EXPERIMENT/RUN, or EXPERIMENT@ALIAS.")] = None,
    /,
    *,
    storage: Storage = None,
    json: Json = False,
) -> None:
    """List the experiments, an experiment's runs (best first), a run's checkpoints, or an alias's history."""
    root = open_storage(storage)
    if scope is None:
        _list_experiments(root, json)
        return
    if "@" in scope:
        _list_decisions(Alias(root, *scope.split("@", 1)), json)
        return
    experiment, _, pattern = scope.rstrip("/").partition("/")
    runs = find_runs(root, experiment, pattern or "*")
    _list_checkpoints(runs[0], json) if pattern and not is_pattern(pattern) else _list_runs(runs, json)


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
    evaluations = [stored.to_json() for stored in evaluations_of(run, checkpoint.saved.id)]
    origin = start.model_dump(mode="json", include={"git", "packages", "parent", "flow_run"})
    if json:
        facts = {"items": items, "seed": manifest.seed, "recipe": manifest.recipe, "status": run.status}
        facts |= {key: value for key, value in run.to_json().items() if key in ("fork", "changes")}
        terminal.show_json(checkpoint.to_json() | facts | origin | {"evaluations": evaluations})
        return
    git = start.git and start.git["commit"][:12] + (" with uncommitted changes" if start.git["dirty"] else "")
    rows: list[tuple[str, Any]] = [
        ("uri", checkpoint.uri),
        ("id", checkpoint.saved.id),
        ("run", f"{run.status} at step {run.state.step}"),
        ("saved", _when(manifest.time) + (f", in epoch {manifest.epoch}" if manifest.epoch else "")),
        ("scores", format_metrics(manifest.metrics)),
        ("items", ", ".join(f"{name} ({size(item['bytes'])})" for name, item in items.items())),  # type: ignore[arg-type]
        ("params", _params(manifest.params or {})),
        ("recipe", manifest.recipe),
        ("seed", manifest.seed),
        ("commit", git),
        ("parent", start.parent and start.parent.uri),
        *summaries.history_rows(run.to_json()),
        *(
            ("evaluated", f"{format_metrics(found['metrics'])}  ({found['examples']:,} examples)")
            for found in evaluations
        ),
    ]
    print(checkpoint)
    terminal.show_table([row for row in rows if row[1] not in (None, "")], indent="  ")


def verify(ref: Ref, /, *, storage: Storage = None, json: Json = False) -> None:
    """Read every file of a checkpoint, and check it against its checksum."""
    checkpoint, _ = chosen(ref, storage)
    checkpoint.check()
    files, total = len(checkpoint.manifest.files) + 1, checkpoint.saved.size
    if json:
        terminal.show_json({"ok": True, "files": files, "bytes": total, "checkpoint": checkpoint.to_json()})
    else:
        print(f"{checkpoint} is whole: {files} files, {size(total)}.")


def chosen(ref: str, storage: str | None) -> tuple[StoredCheckpoint, tuple[str, ...]]:
    choice = resolution.resolve(ref, storage)
    with terminal.messages():
        for note in choice.notes:
            log.warning("%s", note)
    return choice.checkpoint, choice.notes


def _list_experiments(root: Location, json: bool) -> None:
    found = [{"experiment": name, "runs": len((root / name / "runs").folders())} for name in experiments(root)]
    if json:
        terminal.show_json(found)
    elif found:
        terminal.show_table([entry.values() for entry in found], ("experiment", "runs"))  # type: ignore[misc]
    else:
        print(f'There are no experiments in {root}. Try "keepbest demo", or name another store with --storage.')


def _list_runs(runs: Sequence[StoredRun], json: bool) -> None:
    ranking = rank_runs(runs)
    best = {entry.run.name: entry for entry in ranking.entries} if ranking else {}
    ordered = [entry.run for entry in best.values()] + [run for run in reversed(runs) if run.name not in best]
    if json:
        terminal.show_json([run.to_json() for run in ordered])
        return
    params = [run.state.params or {} for run in ordered]
    varying = {name for some in params for name in some if any(other.get(name) != some[name] for other in params)}
    rows = [
        (
            run.name,
            run.status,
            f"{run.state.step}/{run.state.total_steps}" if run.state.total_steps else run.state.step,
            number(best[run.name].saved.metrics[ranking.metric]) if ranking and run.name in best else "",
            best[run.name].saved.step if run.name in best else "",
            _when(run.state.created),
            _params({name: value for name, value in own.items() if name in varying}),
            "; ".join(f"{label} {text}" for label, text in summaries.history_rows(run.to_json())),
        )
        for run, own in zip(ordered, params, strict=True)
    ]
    score = f"best {ranking.metric}" if ranking else "best"
    terminal.show_table(rows, ("run", "status", "step", score, "at step", "started", "params" if varying else "", ""))
    with terminal.messages():
        for note in ranking.notes if ranking else ():
            log.info("%s", note)


def _list_checkpoints(run: StoredRun, json: bool) -> None:
    if json:
        terminal.show_json([checkpoint.to_json() for checkpoint in run.checkpoints])
        return
    names = list(dict.fromkeys(name for saved in run.state.checkpoints for name in saved.metrics))
    marks = [(found.saved.id, label) for label, found in (("best", run.best), ("latest", run.latest)) if found]
    aliases = {alias.name: alias.state().current for alias in aliases_of(run.storage, run.experiment)}
    marks += [(holder.checkpoint.id, name) for name, holder in aliases.items() if holder]
    rows = [
        (
            saved.step,
            saved.epoch or "",
            *(number(saved.metrics[name]) if name in saved.metrics else "" for name in names),
            size(saved.size),
            ", ".join(dict.fromkeys(label for marked, label in marks if marked == saved.id)),
        )
        for saved in run.state.checkpoints
    ]
    print(f"{run} ({run.status}) in {run.folder}")
    terminal.show_table(rows, ("step", "epoch", *names, "size", ""))
    for label, text in summaries.history_rows(run.to_json()):
        print(terminal.printable(f"{label} {text}"))
    for damaged in run.state.damaged:
        print(terminal.printable(damaged.reason))


def _list_decisions(alias: Alias, json: bool) -> None:
    history = alias.history()
    if not history:
        alias.resolve()  # Says what there is instead.
    if json:
        terminal.show_json([decision.to_json() for decision in history])
        return
    rows = [
        (_when(found.time), found.action, found.candidate, found.user or "", found.verdict.reason) for found in history
    ]
    terminal.show_table(rows, ("when", "decision", "checkpoint", "by", "reason"))


def _params(params: dict[str, Any]) -> str:
    return " ".join(f"{name}={json_module.dumps(value, ensure_ascii=False)[:60]}" for name, value in params.items())


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
