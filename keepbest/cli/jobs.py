"""The commands that run jobs."""

from importlib import resources
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from keepbest.cli import running, summaries, terminal
from keepbest.cli.options import ConfigOption, Inline, Json, Ref, Storage
from keepbest.results.wording import reference


def train(
    config: Annotated[str, Parameter(help="A YAML config.")],
    /,
    *overrides: Annotated[str, Parameter(help="KEY=VALUE, such as params.lr=3e-4 run=second.")],
    storage: Storage = None,
    inline: Inline = False,
    json: Json = False,
) -> None:
    """Train a recipe on Ray workers. With the name of an existing run, resume or extend it."""
    result = _train(config, overrides, storage, inline, json)
    terminal.show_json(result) if json else summaries.show_training(result)


def evaluate(
    ref: Ref,
    /,
    *overrides: Annotated[str, Parameter(help="KEY=VALUE, such as split=val workers=2 recipe=current.")],
    config: ConfigOption = None,
    storage: Storage = None,
    force: Annotated[bool, Parameter(help="Score again, even if the result is known.")] = False,
    inline: Inline = False,
    json: Json = False,
) -> None:
    """Score a checkpoint on Ray workers, every example exactly once. It takes @all, @top=N and split=[a,b] too."""
    result = _evaluate(ref, overrides, config, storage, force, inline, json)
    terminal.show_json(result) if json else summaries.show_evaluation(result)


def predict(
    ref: Ref,
    /,
    *overrides: Annotated[str, Parameter(help="KEY=VALUE, such as split=val workers=2 batch_size=512.")],
    out: Annotated[str, Parameter(help="A new folder or s3://bucket/prefix. {as_of} in it is the date.")],
    input: Annotated[
        str | None, Parameter(help="A Parquet, CSV or JSON Lines file or folder, in place of a split.")
    ] = None,
    format: Annotated[Literal["parquet", "csv", "jsonl"], Parameter(help="What to write.")] = "parquet",
    config: ConfigOption = None,
    storage: Storage = None,
    inline: Inline = False,
    json: Json = False,
) -> None:
    """Run the recipe's predict_step on Ray workers, and write every row once."""
    from keepbest.config.loading import parse_overrides
    from keepbest.planning.jobs import find_checkpoint, plan_prediction

    changes = parse_overrides(overrides)
    if inline:
        with running.here(json) as calls:
            result = calls.predict_here(ref, out, storage, changes, config, input, format)
    else:
        with running.as_flows(
            lambda: plan_prediction(find_checkpoint(ref, storage, config), out, input, config, changes, format)
        ) as flows:
            result = flows.predict(ref, out, storage, changes, config, input, format)
    if json:
        terminal.show_json(result)
    else:
        print(f"\n{reference(result['checkpoint'])} predicted {result['rows']:,} rows into {result['out']}")
        summaries.show_terms(result)


def check(
    config: Annotated[str, Parameter(help="A YAML config.")],
    /,
    *overrides: Annotated[str, Parameter(help="KEY=VALUE, as for train.")],
    storage: Storage = None,
    json: Json = False,
) -> int:
    """Rehearse a run in a temporary store, and report what would go wrong in the long one."""
    with running.here(json) as calls:
        result = calls.check_here(config, training_overrides(overrides, storage))
    terminal.show_json(result) if json else summaries.show_check(result)
    return 0 if result["ok"] else 1


def demo(*, storage: Storage = None, json: Json = False) -> None:
    """Train on handwritten digits with two workers, then evaluate the best checkpoint in a second flow."""
    from keepbest.executors.launch.running import keeping_workers

    with keeping_workers():
        run = _train(str(resources.files("keepbest") / "configs/digits.yaml"), (), storage, False, json)
        if not json:
            summaries.show_training(run, next_step=False)
            print(flush=True)
        best = f"{run['experiment']}/{run['run']}@best"
        evaluation = _evaluate(best, ("workers=2", "device=cpu"), None, storage, False, False, json)
    if json:
        terminal.show_json({"train": run, "evaluate": evaluation})
        return
    summaries.show_evaluation(evaluation)
    where = f" --storage {storage}" if storage else ""
    print("\nWhere to look next")
    steps = [
        (f"keepbest ls digits{where}", "the runs, best first"),
        (f"keepbest show digits@best{where}", "what the best checkpoint holds"),
        ("keepbest up", "these runs in the Prefect and MLflow UIs"),
        ("keepbest init my-project", "a recipe and a config of your own"),
    ]
    terminal.show_table(steps, indent="  ")


def training_overrides(words: tuple[str, ...], storage: str | None) -> dict[str, Any]:
    from keepbest.config.loading import parse_overrides

    return parse_overrides([*words, *([f"storage={storage}"] if storage else [])])


def _train(config: str, words: tuple[str, ...], storage: str | None, inline: bool, json: bool) -> dict[str, Any]:
    from keepbest.planning.jobs import plan_training

    overrides = training_overrides(words, storage)
    if inline:
        with running.here(json) as calls:
            return dict(calls.train_here(config, overrides))
    with running.as_training_flows(lambda: plan_training(config, overrides)) as flows:
        return dict(flows.train(config, overrides))


def _evaluate(
    ref: str, words: tuple[str, ...], config: str | None, storage: str | None, force: bool, inline: bool, json: bool
) -> dict[str, Any]:
    from keepbest.config.loading import parse_overrides
    from keepbest.planning.jobs import find_checkpoints
    from keepbest.planning.suites import plan_suite

    overrides = parse_overrides(words)
    if inline:
        with running.here(json) as calls:
            return dict(calls.evaluate_here(ref, storage, overrides, config, force))
    with running.as_flows(
        lambda: plan_suite(ref, find_checkpoints(ref, storage, config), config, overrides, force).job
    ) as flows:
        return dict(flows.evaluate(ref, storage, overrides, config, force))
