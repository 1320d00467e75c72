"""The few lines that end a job."""

import itertools
import shlex
import textwrap
import time
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from keepbest.cli.terminal import printable, show_table
from keepbest.errors import listing
from keepbest.results.wording import (
    CODE_NAMES,
    duration,
    examples_scored,
    key_and_value,
    overlap_in_words,
    reference,
    score_rows,
    size,
    slice_notes,
    slice_table,
    suite_table,
)
from keepbest.store.differences import in_brief
from keepbest.store.location import Location, absolute_uri
from keepbest.store.records import Difference, Overlap, shown
from keepbest.system.home import default_storage
from keepbest.system.logs import format_metrics

_ACTIVITIES = {"data": "waiting for data", "compute": "computing", "validation": "validating", "saving": "saving"}


def describe_checkpoint(checkpoint: Mapping[str, Any] | None) -> str:
    return f"step {checkpoint['step']}  {format_metrics(checkpoint['metrics'])}".rstrip() if checkpoint else "none"


def time_rows(run: Mapping[str, Any]) -> list[tuple[str, str]]:
    if not (total := sum(run["seconds"].values())):
        return []
    spent = ", ".join(f"{label} {run['seconds'].get(key, 0) / total:.0%}" for key, label in _ACTIVITIES.items())
    advice = [("", line) for cause in run["advice"] for line in textwrap.wrap(cause, 100, break_on_hyphens=False)]
    return [("time", f"{total:.1f} s: {spent}"), *advice]


def history_rows(run: Mapping[str, Any]) -> list[tuple[str, str]]:
    rows = [("forked", f"from {fork['run']}@step={fork['step']}")] if (fork := run["fork"]) else []
    if ingredients := run["ingredients"]:
        rows.append(("averaged", listing((f"{one['run']}@step={one['step']}" for one in ingredients), 6)))
    began = [attempt for attempt in run["attempts"] if attempt["from_step"] is not None]
    sizes = [next(same) for _, same in itertools.groupby(began, lambda attempt: attempt["workers"])]
    if len(sizes) > 1:
        rows.append(("workers", ", ".join(f"{one['workers']} from step {one['from_step']}" for one in sizes)))
    for change in run["changes"]:
        what = {key: Difference(**found) for key, found in change["what"].items()}
        rows.append(("changed", f"after step {change['step']}: {in_brief(what)}"))
    return rows


def label_rows(run: Mapping[str, Any]) -> list[tuple[str, str]]:
    tags = " ".join(f"{key}={value}" for key, value in run["tags"].items())
    return [("tags", tags)] * bool(tags) + [("note", line) for line in run["note"].splitlines()]


def run_rows(run: Mapping[str, Any]) -> list[tuple[str, str]]:
    rows = [("", run["message"])] if run["message"] else []
    rows += [("as of", shown(datetime.fromisoformat(run["as_of"])))] if run["as_of"] else []
    for which in ("best", "latest"):
        if checkpoint := run[which]:
            rows += [(which, describe_checkpoint(checkpoint)), ("", checkpoint["uri"])]
    if run["metric"] and run["latest"] and not run["best"]:
        rows.append(("best", f"none: no checkpoint has a finite {run['metric']}"))
    if (overlap := run["overlap"]) and overlap["examples"]:
        rows.append(("overlap", overlap_in_words(Overlap(**overlap))))
    return rows + history_rows(run) + label_rows(run) + time_rows(run)


def storage_option(run: Mapping[str, Any]) -> list[str]:
    storage = Location(run["uri"]).parent.parent.parent.uri
    return ["--storage", storage] if storage != absolute_uri(default_storage()) else []


def show_training(run: Mapping[str, Any], *, next_step: bool = True) -> None:
    name = f"{run['experiment']}/{run['run']}"
    print(f"\n{name} {run['status']} at step {run['step']}")
    command = ["keepbest", "evaluate", f"{name}@{'best' if run['best'] else 'latest'}"]
    command += storage_option(run)
    show_table(run_rows(run) + ([("next", shlex.join(command))] if next_step else []), indent="  ")


def show_terms(result: Mapping[str, Any]) -> None:
    """The date and the code of a job that used a checkpoint, where there is anything to say of them."""
    terms = [f"as of {shown(datetime.fromisoformat(result['as_of']))}"] if result["as_of"] else []
    terms += [f"with {CODE_NAMES['stored']}"] * (result["code"] == "stored")
    if terms:
        print(f"  {', '.join(terms)}")


def show_evaluation(result: Mapping[str, Any]) -> None:
    if "metrics" not in result:
        print()
        header, rows = suite_table(result["evaluations"])
        show_table(rows, header)
        return
    workers = result["workers"]
    devices = ", ".join(dict.fromkeys(worker["device"] for worker in workers))
    print(
        f"\n{reference(result['checkpoint'])} on {result['split']}: {examples_scored(result)}, "
        f"{len(workers)} worker{'s' * (len(workers) > 1)} ({devices})"
    )
    show_terms(result)
    show_table(score_rows(result), ("metric", "score", "95% interval"), "  ")
    for key, slices in result["slices"].items():
        print()
        header, rows = slice_table(key, slices)
        show_table(rows, header, "  ")
        show_table([[note] for note in slice_notes(slices)], indent="  ")
    print(f"  report: {result['report']}")


def show_check(result: Mapping[str, Any]) -> None:
    found, estimate = result["findings"], result["estimate"]
    print(
        f"\n{len(found)} finding{'s' * (len(found) > 1)}"
        if found
        else "\nNothing found. A resume reached the same bits."
    )
    for number, finding in enumerate(found, 1):
        for lead, text in ((f"\n{number:3}. ", finding["what"]), ("     ", finding["advice"])):
            print(lead + textwrap.fill(printable(text), 100, subsequent_indent="     ", break_on_hyphens=False))
    if estimate is None:
        print("\nThe stream is too long to count, so the whole run's time and size are unknown.")
        return
    length, kept = duration(estimate["seconds"]), estimate["checkpoints"]
    print(
        f"\nThe whole run: {estimate['steps']:,} steps in about {length} on this machine, "
        f"and up to {size(estimate['bytes'])} in {kept} checkpoint{'s' * (kept > 1)}."
    )


def params_line(params: dict[str, Any]) -> str:
    return " ".join(key_and_value(name, value, 60) for name, value in params.items())


def when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
