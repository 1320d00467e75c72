"""The commands that run flows."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from importlib import resources
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from cyclopts import Parameter

from keepbest.cli import summaries, terminal
from keepbest.cli.options import ConfigOption, Json, Ref, Storage
from keepbest.system.logs import log_file

if TYPE_CHECKING:
    from keepbest.jobs.spec import Job

log = logging.getLogger(__name__)

T = TypeVar("T")


@contextlib.contextmanager
def running_flows(job: "Job | None" = None) -> Iterator[Any]:
    """Callers check their input first, so that a typo is reported before any server starts."""
    terminal.stop_on_signals()
    with terminal.messages(with_bar=True):
        if "keepbest.flows" not in sys.modules:
            log.info("Log: %s", log_file())
        if job is not None:
            from keepbest.launch.local import warm_up

            warm_up(job)
        from keepbest import flows

        terminal.send_chatter_to_file()
        yield flows


def checked_quietly(plan: Callable[[], T]) -> T:
    """Plan a job for its errors' sake. The flow will give the warnings."""
    logging.disable(logging.WARNING)
    try:
        return plan()
    finally:
        logging.disable(logging.NOTSET)


def train(
    config: Annotated[str, Parameter(help="A YAML config.")],
    /,
    *overrides: Annotated[str, Parameter(help="KEY=VALUE, such as params.lr=3e-4 run=second.")],
    storage: Storage = None,
    json: Json = False,
) -> None:
    """Train a recipe on Ray workers. With the name of an existing run, resume or extend it."""
    result = _train(config, overrides, storage)
    terminal.show_json(result) if json else summaries.show_training(result)


def evaluate(
    ref: Ref,
    /,
    *overrides: Annotated[str, Parameter(help="KEY=VALUE, such as split=val workers=2 recipe=stored.")],
    config: ConfigOption = None,
    storage: Storage = None,
    force: Annotated[bool, Parameter(help="Score again, even if the result is known.")] = False,
    json: Json = False,
) -> None:
    """Score a checkpoint on Ray workers, every example exactly once."""
    result = _evaluate(ref, overrides, config, storage, force)
    terminal.show_json(result) if json else summaries.show_evaluation(result)


def predict(
    ref: Ref,
    /,
    *overrides: Annotated[str, Parameter(help="KEY=VALUE, such as split=val workers=2 batch_size=512.")],
    out: Annotated[str, Parameter(help="A new folder or s3://bucket/prefix for the Parquet files.")],
    input: Annotated[str | None, Parameter(help="A Parquet file or folder, in place of a split.")] = None,
    config: ConfigOption = None,
    storage: Storage = None,
    json: Json = False,
) -> None:
    """Run the recipe's predict_step on Ray workers, and write Parquet with every row once."""
    from keepbest.config.loading import parse_overrides
    from keepbest.jobs.planning import find_checkpoint, plan_prediction

    changes = parse_overrides(overrides)
    job = checked_quietly(lambda: plan_prediction(find_checkpoint(ref, storage, config), out, input, config, changes))
    with running_flows(job) as flows:
        result = flows.predict(ref, out, storage, changes, config, input)
    if json:
        terminal.show_json(result)
    else:
        print(f"\n{summaries.reference(result['checkpoint'])} predicted {result['rows']:,} rows into {result['out']}")


def demo(*, storage: Storage = None, json: Json = False) -> None:
    """Train on handwritten digits with two workers, then evaluate the best checkpoint in a second flow."""
    run = _train(str(resources.files("keepbest") / "configs/digits.yaml"), (), storage)
    if not json:
        summaries.show_training(run, next_step=False)
        print(flush=True)
    evaluation = _evaluate(f"{run['experiment']}/{run['run']}@best", (), None, storage, False)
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


def _train(config: str, words: tuple[str, ...], storage: str | None) -> dict[str, Any]:
    from keepbest.config.loading import parse_overrides
    from keepbest.jobs.planning import plan_training

    overrides = parse_overrides([*words, *([f"storage={storage}"] if storage else [])])
    with running_flows(checked_quietly(lambda: plan_training(config, overrides, "unnamed"))) as flows:
        return dict(flows.train(config, overrides))


def _evaluate(ref: str, words: tuple[str, ...], config: str | None, storage: str | None, force: bool) -> dict[str, Any]:
    from keepbest.config.loading import parse_overrides
    from keepbest.jobs.planning import find_checkpoint, plan_evaluation

    overrides = parse_overrides(words)
    job = checked_quietly(lambda: plan_evaluation(find_checkpoint(ref, storage, config), config, overrides))
    with running_flows(job) as flows:
        return dict(flows.evaluate(ref, storage, overrides, config, force))
