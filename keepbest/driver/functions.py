"""A user's own training function on a worker, in place of a recipe."""

from keepbest import writing
from keepbest.driver import worker
from keepbest.errors import InputError
from keepbest.jobs.events import Channel
from keepbest.recipes.randomness import seed_all
from keepbest.recipes.recipe import Place
from keepbest.recipes.source import Bundle
from keepbest.store.ownership import check_reachable
from keepbest.store.runs import read_run
from keepbest.training.assignment import Assignment, Ending


def call_function(bundle: Bundle, assignment: Assignment, place: Place, channel: Channel) -> Ending:
    config = assignment.config
    place.peers.each(lambda: check_reachable(assignment.folder, assignment.token, place.peers.rank))
    function = worker.import_for_worker(bundle, channel)
    writing.flow_job = writing.FlowJob(assignment, lambda **fields: channel.send("progress", **fields))
    seed_all(assignment.start.seed or 0, place.device)
    function(
        config.params | {key: value for key in ("epochs", "steps", "batch_size") if (value := getattr(config, key))}
    )
    if place.peers.rank == 0 and not ((run := read_run(assignment.folder)) and run.state.checkpoints):
        raise InputError(f"{bundle.code} saved nothing. Call run.save(...) inside `with keepbest.open_run() as run:`.")
    return Ending("finished")
