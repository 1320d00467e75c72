"""The commands that make more candidates for "best"."""

import re
import shlex
from collections.abc import Mapping
from typing import Annotated, Any

from cyclopts import Parameter

from keepbest.cli import running, summaries, terminal
from keepbest.cli.jobs import training_overrides
from keepbest.cli.options import Inline, Json, Storage
from keepbest.results.wording import number, reference
from keepbest.system.logs import format_metrics

_MOST_ROWS = 30


def sweep(
    config: Annotated[str, Parameter(help="A YAML config with a sweep block.")],
    /,
    *overrides: Annotated[str, Parameter(help="KEY=VALUE, such as sweep.trials=40 epochs=5.")],
    dry_run: Annotated[bool, Parameter(help="List the trials, and train none.")] = False,
    storage: Storage = None,
    inline: Inline = False,
    json: Json = False,
) -> None:
    """Train a run for each setting of a search. The same command again resumes or extends it."""
    from keepbest.planning.sweeps.trials import plan_sweep

    changes = training_overrides(overrides, storage)
    if dry_run or inline:
        with running.here(json) as calls:
            result = calls.list_trials(config, changes) if dry_run else calls.sweep_here(config, changes)
    else:
        with running.as_training_flows(lambda: plan_sweep(config, changes)) as flows:
            result = flows.sweep(config, changes)
    terminal.show_json(result) if json else _show_trials(result) if dry_run else _show_sweep(result)


def average(
    *refs: Annotated[str, Parameter(help="References such as digits@top=3 or digits/first@all, and any KEY=VALUE.")],
    out: Annotated[str, Parameter(help="The new run: EXPERIMENT/RUN.")],
    greedy: Annotated[bool, Parameter(help="Go from the best on, and keep each only if validation improves.")] = False,
    storage: Storage = None,
    inline: Inline = False,
    json: Json = False,
) -> None:
    """Average checkpoints' weights into a new run, and score it."""
    from keepbest.config.loading import parse_overrides
    from keepbest.planning.average import plan_average

    words = [word for word in refs if re.match(r"[\w.]+=", word)]
    named, changes = [word for word in refs if word not in words], parse_overrides(words)
    if inline:
        with running.here(json) as calls:
            result = calls.average_here(named, out, storage, changes, greedy)
    else:
        with running.as_flows(lambda: plan_average(named, out, storage, changes, greedy)[1]) as flows:
            result = flows.average(named, out, storage, changes, greedy)
    if json:
        terminal.show_json(result)
        return
    count = len(result["ingredients"])
    print(
        f"\n{result['experiment']}/{result['run']} is "
        + (f"the average of {count}" if count > 1 else "the best alone: no other helped")
    )
    rows = [
        (label, reference(one), format_metrics(one["metrics"]))
        for label, key in (("from", "ingredients"), ("left out", "left_out"))
        for one in result[key]
    ]
    terminal.show_table(
        [*rows, ("result", reference(result["latest"]), format_metrics(result["latest"]["metrics"]))],
        indent="  ",
    )


def _show_trials(result: Mapping[str, Any]) -> None:
    from keepbest.planning.sweeps.standings import values_line

    rows = [
        (
            one["run"],
            "pruned" if one["pruned"] else one["status"],
            one["seed"],
            values_line(one["values"] or {}) or "(TPE will choose)",
        )
        for one in result["trials"]
    ]
    terminal.show_table(rows, ("run", "status", "seed", "values"))


def _show_sweep(result: Mapping[str, Any]) -> None:
    from keepbest.planning.sweeps.standings import table_of

    (header, rows), steps = table_of(result), result["steps"]
    print(f"\nThe sweep {result['experiment']}/{result['name']}: {len(result['trials'])} runs")
    terminal.show_table(rows[:_MOST_ROWS], header, "  ")
    if len(rows) > _MOST_ROWS:
        print(f"  and {len(rows) - _MOST_ROWS} more")
    if steps["saved"]:
        print(f"Halving saved {steps['saved']:,} of {steps['saved'] + steps['taken']:,} steps.")
    for note in result["notes"]:
        print(terminal.printable(note))
    if best := result["best"]:
        print(f"\nbest  {reference(best)}  {result['metric']} {number(best['metrics'][result['metric']])}")
        command = ["keepbest", "evaluate", reference(best), *summaries.storage_option(result["trials"][0])]
        print(f"next  {shlex.join(command)}")
