"""A user's own training function on a worker, in place of a recipe."""

from keepbest.errors import InputError
from keepbest.own_loop.run_writer import FlowJob, under_flow
from keepbest.recipes.context import WorkerContext
from keepbest.recipes.importing import UsersCode
from keepbest.recipes.randomness import seed_all
from keepbest.store.ownership import check_reachable
from keepbest.store.runs import read_run
from keepbest.system.secrets import reveal
from keepbest.training.assignment import Assignment, Ending


def call_function(assignment: Assignment, code: UsersCode, context: WorkerContext) -> Ending:
    config, peers = assignment.config, context.peers
    peers.each(lambda: check_reachable(assignment.folder, assignment.token, peers.rank))
    seed_all(assignment.start.seed or 0, context.device)
    sizes = {key: value for key in ("epochs", "steps", "batch_size") if (value := getattr(config, key))}
    with under_flow(FlowJob(assignment.folder, assignment.token, config, context.progress)):
        code.value(reveal(config.params, "params") | sizes)
    if peers.rank == 0 and not ((run := read_run(assignment.folder)) and run.state.checkpoints):
        raise InputError(
            f"{code.bundle.code} saved nothing. Call run.save(...) inside `with keepbest.open_run() as run:`."
        )
    return Ending("finished")
