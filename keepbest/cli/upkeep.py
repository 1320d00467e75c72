"""The commands that look after the store."""

import contextlib
import sys
from collections.abc import Callable, Iterable
from typing import Annotated

from cyclopts import Parameter

from keepbest.cli import terminal
from keepbest.cli.options import DryRun, Json, Storage, Yes
from keepbest.errors import InputError, StoppedError
from keepbest.results.wording import size
from keepbest.store.finding import find_runs, is_pattern
from keepbest.store.location import Location, open_storage
from keepbest.store.runs import StoredRun
from keepbest.store.upkeep.du import KINDS, usage
from keepbest.store.upkeep.gc import Policy, plan_collection
from keepbest.store.upkeep.labels import label, parse_tags
from keepbest.store.upkeep.plan import RemovalPlan
from keepbest.store.upkeep.repair import Repair
from keepbest.store.upkeep.rm import plan_removal

_MOST_ROWS = 30


def du(
    scope: Annotated[str | None, Parameter(help="EXPERIMENT or EXPERIMENT/RUN. Default: the whole store.")] = None,
    /,
    *,
    storage: Storage = None,
    json: Json = False,
) -> None:
    """Show what takes the room, largest first."""
    with terminal.messages():
        found = usage(open_storage(storage), scope)
    if json:
        terminal.show_json(found)
        return
    kinds, parts = [kind for kind in KINDS if found["kinds"][kind]], found["parts"]
    rows = [
        (
            part.get("name", "total"),
            size(part["bytes"]),
            *(size(n) if (n := part["kinds"][kind]) else "" for kind in kinds),
        )
        for part in (*parts[:_MOST_ROWS], found)
    ]
    if rest := parts[_MOST_ROWS:]:
        rows.insert(-1, (f"({len(rest):,} more)", size(sum(part["bytes"] for part in rest)), *[""] * len(kinds)))
    print(terminal.printable(found["uri"]))
    terminal.show_table(rows, ("", "size", *kinds), "  ")
    if shared := found.get("shared_with_experiment"):
        print(f"It also uses {size(shared)} of the weights that the experiment's runs share.")


def rm(
    ref: Annotated[
        str, Parameter(help="EXPERIMENT/RUN, a pattern of runs, or a checkpoint such as digits/a@step=120.")
    ],
    /,
    *,
    dry_run: DryRun = False,
    yes: Yes = False,
    storage: Storage = None,
    json: Json = False,
) -> None:
    """Remove a run or a checkpoint, unless an alias, a job or another run needs it."""
    _remove(lambda: plan_removal(ref, open_storage(storage)), dry_run, yes, json, must=True)


def gc(
    experiment: Annotated[str | None, Parameter(help="Default: every experiment in the store.")] = None,
    /,
    *,
    older_than: Annotated[str | None, Parameter(help="Also remove runs that ended longer ago, such as 30d.")] = None,
    keep_runs: Annotated[int | None, Parameter(help="Also remove all but each experiment's newest N runs.")] = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    storage: Storage = None,
    json: Json = False,
) -> None:
    """Remove leftovers and old logs; with a policy, old runs too."""
    policy = Policy.parse(older_than, keep_runs)
    _remove(lambda: plan_collection(open_storage(storage), experiment, policy), dry_run, yes, json, must=False)


def repair(
    scope: Annotated[str, Parameter(help="EXPERIMENT or EXPERIMENT/RUN.")],
    /,
    *,
    dry_run: DryRun = False,
    storage: Storage = None,
    json: Json = False,
) -> None:
    """Read every checkpoint, and bring the journal level with the files. Nothing is deleted."""
    with terminal.messages():
        result = (work := Repair(open_storage(storage), scope, dry_run=dry_run)).run()
        _tell_the_views(work.touched)
    if json:
        terminal.show_json(result)
        return
    for title, key, text in (
        ("Would change" if dry_run else "Changed", "changes", "change"),
        ("Left", "problems", "problem"),
    ):
        if result[key]:
            print(title)
            terminal.show_table([(found["what"], found[text]) for found in result[key]], indent="  ")
    if not (result["changes"] or result["problems"]):
        print(f"{scope} is level with its files.")


def tag(
    run: Annotated[str, Parameter(help="EXPERIMENT/RUN.")],
    /,
    *tags: Annotated[str, Parameter(help="KEY=VALUE. KEY= takes a tag off. keep=true protects a run from rm and gc.")],
    note: Annotated[str | None, Parameter(help="Text that replaces the run's note.")] = None,
    storage: Storage = None,
    json: Json = False,
) -> None:
    """Label a run. ls --tag finds it again."""
    changes, found = parse_tags(tags), one_run(run, storage)
    if changes or note is not None:
        found = label(found, changes, note)
        with terminal.messages():
            _tell_the_views([found.folder])
    if json:
        terminal.show_json(found.to_json())
        return
    rows = [*found.state.tags.items(), *(("note", line) for line in found.state.note.splitlines())]
    print(found if rows else f"{found} has no tags.")
    terminal.show_table(rows, indent="  ")


def one_run(name: str, storage: str | None) -> StoredRun:
    experiment, _, run = name.rstrip("/").partition("/")
    if not run or "@" in run or is_pattern(run):
        raise InputError(f'Name one run as EXPERIMENT/RUN, such as digits/first, not "{name[:120]}".')
    return find_runs(open_storage(storage), experiment, run)[0]


def _remove(make_plan: Callable[[], RemovalPlan], dry_run: bool, yes: bool, json: bool, *, must: bool) -> None:
    with terminal.messages():
        plan = make_plan()
        if plan.removals and not (dry_run or yes):
            _ask(plan)
            plan = make_plan().also_in(plan)  # The question may have stood for hours.
        if not dry_run:
            plan = plan.carry_out()
            _tell_the_views(removal.run for removal in plan.removals if removal.run)
    if must and not plan.removals:
        raise InputError(
            " ".join(["Nothing was removed.", *(f"{what} stays: {why}." for what, why in plan.kept.items())])
        )
    terminal.show_json(plan.to_json(dry_run=dry_run)) if json else _show(plan, "Would remove" if dry_run else "Removed")


def _ask(plan: RemovalPlan) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        _show(plan, "Would remove")
        if not sys.stdin.isatty():
            raise InputError("Nothing was removed, since there is no terminal to ask on. Add --yes.")
        print("Remove them for good? [y/N] ", end="", flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise StoppedError("Nothing was removed.")


def _show(plan: RemovalPlan, verb: str) -> None:
    print(
        f"{verb} {size(sum(found.size for found in plan.removals))}" if plan.removals else "There is nothing to remove."
    )
    terminal.show_table([(found.what, size(found.size)) for found in plan.removals], indent="  ")
    if plan.kept:
        print("Kept")
        terminal.show_table(plan.kept.items(), indent="  ")


def _tell_the_views(runs: Iterable[Location]) -> None:
    from keepbest.results.tensorboard.view import update_views
    from keepbest.tracking.mlflow.publisher import publish_changes

    update_views(runs := list(runs))
    publish_changes(runs)
