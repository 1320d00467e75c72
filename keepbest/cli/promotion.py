"""The commands that compare checkpoints and move aliases."""

from collections.abc import Mapping
from typing import Annotated, Any

from cyclopts import Parameter

from keepbest.cli import running, terminal
from keepbest.cli.options import ConfigOption, Inline, Json, Ref, Storage
from keepbest.errors import shortened
from keepbest.results.wording import CODE_NAMES, interval, number, reference
from keepbest.store.aliases import Alias

NOT_GOOD_ENOUGH = 3  # The exit status, which sets a verdict apart from a failure.


def compare(
    a: Ref,
    b: Annotated[str, Parameter(help="The checkpoint to compare it with, such as digits@champion.")],
    /,
    *overrides: Annotated[str, Parameter(help="KEY=VALUE, as for evaluate.")],
    config: ConfigOption = None,
    storage: Storage = None,
    inline: Inline = False,
    json: Json = False,
) -> None:
    """Give the paired difference A - B on the same examples, scoring them first if need be."""
    from keepbest.config.loading import parse_overrides
    from keepbest.planning.compare import plan_comparison
    from keepbest.planning.jobs import find_checkpoint

    changes = parse_overrides(overrides)

    def plan() -> Any:
        return plan_comparison([find_checkpoint(ref, storage, config) for ref in (a, b)], config, changes)

    if inline:
        with running.here(json) as calls:
            result = calls.compare_here(a, b, storage, changes, config)
    else:
        with running.as_flows(plan) as flows:
            result = flows.compare(a, b, storage, changes, config)
    terminal.show_json(result) if json else show_comparison(result)


def promote(
    ref: Ref,
    /,
    *overrides: Annotated[
        str, Parameter(help="KEY=VALUE, such as margin=0.01 floors.test_accuracy=0.9. The alias keeps them.")
    ],
    alias: Annotated[str, Parameter(help="The alias to move. Default: champion.")] = "champion",
    force: Annotated[bool, Parameter(help="Move it without any comparison.")] = False,
    rollback: Annotated[bool, Parameter(help="Move it back to its previous holder. REF is the experiment.")] = False,
    dry_run: Annotated[bool, Parameter(help="Decide, and record nothing.")] = False,
    fail_if_rejected: Annotated[bool, Parameter(help="Exit with status 3 if it is not promoted.")] = False,
    config: Annotated[str | None, Parameter(help="A config whose promote block becomes the alias's rule.")] = None,
    storage: Storage = None,
    inline: Inline = False,
    json: Json = False,
) -> int:
    """Move an alias to a checkpoint, if that is shown to be better than the present holder."""
    from keepbest.config.loading import parse_overrides
    from keepbest.planning.jobs import find_checkpoint
    from keepbest.planning.promote import alias_to_roll_back, plan_challenge
    from keepbest.tracking.servers.addresses import serving_lines

    changes = parse_overrides(overrides)

    def plan() -> Any:
        if rollback:
            alias_to_roll_back(ref, storage, config, alias, force)
            return None
        target = Alias.beside(challenger := find_checkpoint(ref, storage, config), alias)
        return None if force else plan_challenge(challenger, target, target.state(), config, changes).job

    if inline:
        with running.here(json) as calls:
            result = calls.promote_here(ref, storage, changes, config, alias, force, rollback, dry_run)
        result["serve"] += serving_lines(result["checkpoint"]["experiment"], result["alias"]) if result["serve"] else []
    else:
        with running.as_flows(plan) as flows:
            result = flows.promote(ref, storage, changes, config, alias, force, rollback, dry_run)
    terminal.show_json(result) if json else show_decision(result)
    return NOT_GOOD_ENOUGH if fail_if_rejected and not result["promoted"] else 0


def show_decision(result: Mapping[str, Any]) -> None:
    print(f"\n{result['headline'].removesuffix('.')}")
    reading = f"{result['reading'].capitalize()}. " if result["reading"] and not result["worse_slices"] else ""
    print(f"  {reading}{terminal.printable(result['message'].removeprefix(result['headline']).lstrip())}")
    if result["promoted"] and (lines := result["serve"]):
        print("\nTo serve it\n" + "\n".join(f"  {terminal.printable(line)}" for line in lines))


def show_comparison(result: Mapping[str, Any]) -> None:
    print()
    names = CODE_NAMES | {"challenger": "A's recipe"}
    for side in "ab":
        own = "" if (code := result["code"][side]) == "current" else f", scored with {names[code]}"
        print(f"{side.upper()}  {reference(result[side])}{own}")
    if result["paired"]:
        print(f"Paired on {result['examples']:,} examples of {result['split']}\n")
    else:
        print(f"The two codes make different examples of {result['split']}, so the intervals are not paired\n")

    def cells(found: Mapping[str, Any]) -> tuple[str, ...]:
        return number(found["a"]), number(found["b"]), number(found["difference"], signed=True)

    rows = [
        (name, *cells(found), interval(found["interval"], signed=True), found["reading"])
        for name, found in result["metrics"].items()
    ]
    terminal.show_table(rows, ("metric", "A", "B", "A - B", "95% interval", ""), "  ")
    if changed := result["changed"]:
        print(f"\nExamples whose {terminal.printable(result['changed_metric'])} changed most")
        notes = [[shortened(" ".join(note.split()), 50) for note in found["notes"].values()] for found in changed]
        examples = [(found["id"], *cells(found), *own) for found, own in zip(changed, notes, strict=True)]
        terminal.show_table(examples, ("example", "A", "B", "A - B", *changed[0]["notes"]), "  ")
