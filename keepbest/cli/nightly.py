"""The commands that a schedule runs night after night."""

from typing import Annotated, Any

from cyclopts import Parameter

from keepbest.cli import running, summaries, terminal
from keepbest.cli.jobs import training_overrides
from keepbest.cli.options import ConfigOption, Inline, Json, Storage
from keepbest.cli.promotion import NOT_GOOD_ENOUGH, show_decision
from keepbest.results.wording import health_table


def retrain(
    config: Annotated[str, Parameter(help="A YAML config. Its promote block is the rule.")],
    /,
    *overrides: Annotated[str, Parameter(help="KEY=VALUE, as for train, such as as_of=2026-03-06.")],
    alias: Annotated[str, Parameter(help="The alias to challenge. Default: champion.")] = "champion",
    storage: Storage = None,
    inline: Inline = False,
    json: Json = False,
) -> None:
    """Run one night: train a dated run, evaluate it, and let it challenge the champion."""
    from keepbest.planning.nights import plan_night, tonight

    changes = training_overrides(overrides, storage)
    if inline:
        with running.here(json) as calls:
            result = calls.retrain_here(config, changes, alias)
    else:
        with tonight(), running.as_training_flows(lambda: plan_night(config, changes, alias)) as flows:
            result = flows.retrain(config, changes, alias)
    if json:
        terminal.show_json(result)
        return
    if result["skipped"]:
        print("\nNothing has changed since {experiment}/{run}, so nothing was trained.".format(**result["train"]))
    else:
        summaries.show_training(result["train"], next_step=False)
    if result["promote"]:
        summaries.show_evaluation(result["evaluate"])
        show_decision(result["promote"] | {"serve": []})


def backfill(
    config: Annotated[str, Parameter(help="A YAML config.")],
    /,
    *overrides: Annotated[str, Parameter(help="KEY=VALUE, as for train.")],
    first: Annotated[str, Parameter(name="--from", help="The first day, such as 2026-03-01.")],
    last: Annotated[str, Parameter(name="--to", help="The last day.")],
    storage: Storage = None,
    inline: Inline = False,
    json: Json = False,
) -> None:
    """Train a run for each day that has none. It promotes nothing."""
    from keepbest.planning.jobs import plan_training
    from keepbest.planning.nights import missing_days

    changes = training_overrides(overrides, storage)

    def plan() -> Any:
        return plan_training(config, days[0]) if (days := missing_days(config, first, last, changes)) else None

    if inline:
        with running.here(json) as calls:
            result = calls.backfill_here(config, first, last, changes)
    else:
        with running.as_flows(plan) as flows:
            result = flows.backfill(config, first, last, changes)
    if json:
        terminal.show_json(result)
    elif runs := result["runs"]:
        print()
        rows = [(run["as_of"][:10], run["run"], summaries.describe_checkpoint(run["best"])) for run in runs]
        terminal.show_table(rows, ("as of", "run", "best"))
    else:
        print("Each of these days has a finished run.")


def monitor(
    ref: Annotated[str, Parameter(help="An alias, such as digits@champion.")],
    /,
    *overrides: Annotated[str, Parameter(help="KEY=VALUE, as for promote. They hold for this check alone.")],
    config: ConfigOption = None,
    storage: Storage = None,
    inline: Inline = False,
    json: Json = False,
) -> int:
    """Score an alias's holder on the newest data. The exit status is 3 if it misses a floor."""
    from keepbest.config.loading import parse_overrides
    from keepbest.planning.monitor import plan_watch

    changes = parse_overrides(overrides)
    if inline:
        with running.here(json) as calls:
            result = calls.monitor_here(ref, storage, changes, config)
    else:
        with running.as_flows(lambda: plan_watch(ref, storage, config, changes).job) as flows:
            result = flows.monitor(ref, storage, changes, config)
    if json:
        terminal.show_json(result)
    else:
        print(f"\n{terminal.printable(result['message'])}\n")
        header, rows = health_table(result["history"])
        terminal.show_table(rows, header, "  ")
    return 0 if result["healthy"] else NOT_GOOD_ENOUGH
