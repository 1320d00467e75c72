"""A user's own training function on a worker, in place of a recipe."""

from keepbest.errors import InputError
from keepbest.executors.ray import worker
from keepbest.own_loop import run_writer
from keepbest.recipes.randomness import seed_all
from keepbest.recipes.recipe import WorkerContext
from keepbest.recipes.source import Bundle
from keepbest.store.ownership import check_reachable
from keepbest.store.runs import read_run
from keepbest.system.events import Channel
from keepbest.training.assignment import Assignment, Ending


def call_function(bundle: Bundle, assignment: Assignment, context: WorkerContext, channel: Channel) -> Ending:
    config = assignment.config
    context.peers.each(lambda: check_reachable(assignment.folder, assignment.token, context.peers.rank))
    function = worker.import_for_worker(bundle, channel)
    run_writer.flow_job = run_writer.FlowJob(assignment, lambda **fields: channel.send("progress", **fields))
    seed_all(assignment.start.seed or 0, context.device)
    function(
        config.params | {key: value for key in ("epochs", "steps", "batch_size") if (value := getattr(config, key))}
    )
    if context.peers.rank == 0 and not ((run := read_run(assignment.folder)) and run.state.checkpoints):
        raise InputError(f"{bundle.code} saved nothing. Call run.save(...) inside `with keepbest.open_run() as run:`.")
    return Ending("finished")
