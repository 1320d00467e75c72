"""An alias in MLflow's model registry: a version for each checkpoint that has held it, with links to its lineage."""

import logging
import time
from collections.abc import Callable
from typing import Any

from mlflow.exceptions import MlflowException

from keepbest.errors import DamagedCheckpointError, KeepbestError
from keepbest.store.aliases import Alias, Decision, Holder
from keepbest.store.location import Location
from keepbest.store.runs import read_run
from keepbest.tracking import markdown
from keepbest.tracking.mlflow import names as mlflow_names
from keepbest.tracking.mlflow.client import STORE_TAG, Mlflow, store_of
from keepbest.tracking.mlflow.decisions import headline, publish_decisions, publish_health
from keepbest.tracking.mlflow.models import CHECKPOINT_TAG, make_stand_alone
from keepbest.tracking.mlflow.runs import LINEAGE_TAG, RunMirror

log = logging.getLogger(__name__)

_LONGEST_DESCRIPTION = 4900
_RECENT = 10

Linked = list[tuple[Decision, str]]  # Each with the link to its run.


def publish_alias(mlflow: Mlflow, alias: Alias, mirror_of: Callable[[Location], RunMirror]) -> dict[str, str | None]:
    """Returns the registered model's name, and links to the alias's version, its last decision and its health."""
    name, history = mlflow.name_of(alias.home), alias.history()
    moves = [decision for decision in history if decision.verdict.promoted]
    if moves:
        _ensure_registered(mlflow, name, alias)
    versions = _versions(mlflow, name) if moves else {}
    missing = {
        move.candidate.checkpoint.id: move for move in reversed(moves) if move.candidate.checkpoint.id not in versions
    }
    mirrors = {run: mirror_of(alias.home / "runs" / run) for run in {move.candidate.run for move in missing.values()}}
    linked = list(zip(history, publish_decisions(mlflow, alias, history), strict=True))
    links = {"model": name, "decision": linked[-1][1] if linked else None, "health": publish_health(mlflow, alias)}
    if not moves:
        return links
    with mlflow.lock(f"registry/{name}"):
        versions = _versions(mlflow, name)
        for checkpoint_id, move in sorted(missing.items(), key=lambda entry: entry[1].time):
            if checkpoint_id not in versions and (model := mirrors[move.candidate.run].models.get(checkpoint_id)):
                _fill(mlflow, alias, move.candidate, model.model_id)
                versions[checkpoint_id] = mlflow.client.create_model_version(
                    name,
                    f"models:/{model.model_id}",
                    run_id=model.source_run_id,
                    tags={CHECKPOINT_TAG: checkpoint_id},
                    model_id=model.model_id,
                )
                mlflow.changes += 1
        state = alias.state()  # Read last: another promotion may have moved it since.
        current = versions.get(state.current.checkpoint.id) if state.current else None
        # Only the last decisions' versions can have news, which spares a night the work of all earlier ones.
        recent = {
            holder.checkpoint.id for one in history[-_RECENT:] for holder in (one.candidate, one.against) if holder
        }
        held = {move.candidate.checkpoint.id for move in moves}
        for checkpoint_id, version in ((one, versions[one]) for one in held & versions.keys()):
            if checkpoint_id in recent or version is current or not version.description:
                _describe(mlflow, alias, version, linked, links["health"] if version is current else None)
            if checkpoint_id in state.rolled_back and (tag := f"rolled back from {alias.name}") not in version.tags:
                mlflow.client.set_model_version_tag(name, version.version, tag, "true")
                mlflow.changes += 1
        if current is None:
            return links
        if state.current and current.tags[CHECKPOINT_TAG] not in missing:  # An earlier release may have made it.
            _fill(mlflow, alias, state.current, current.source.removeprefix("models:/"))
        if str(mlflow.client.get_registered_model(name).aliases.get(alias.name)) != str(current.version):
            mlflow.client.set_registered_model_alias(name, alias.name, current.version)
            mlflow.changes += 1
    return links | {"version": mlflow_names.version_url(name, current.version)}


def _fill(mlflow: Mlflow, alias: Alias, holder: Holder, model_id: str) -> None:
    """A version holds its own weights and code, if the store still has them whole."""
    run = read_run(alias.home / "runs" / holder.run)
    for checkpoint in (one for one in (run.checkpoints if run else ()) if one.saved.id == holder.checkpoint.id):
        try:
            make_stand_alone(mlflow, checkpoint, mlflow.client.get_logged_model(model_id))
        except DamagedCheckpointError as error:
            log.warning("MLflow has no copy of %s. %s", checkpoint, error)


def _describe(mlflow: Mlflow, alias: Alias, version: Any, linked: Linked, health: str | None) -> None:
    """A version that several aliases have held is described for the first, so that they do not take turns."""
    if version.tags.get("keepbest.alias", alias.name) != alias.name:
        return
    checkpoint_id, run = version.tags[CHECKPOINT_TAG], mlflow.client.get_run(version.run_id)
    experiment_id = run.info.experiment_id
    own = [pair for pair in linked if pair[0].candidate.checkpoint.id == checkpoint_id and pair[0].verdict.promoted]
    later = [pair for pair in linked if (holder := pair[0].against) and holder.checkpoint.id == checkpoint_id]
    decision, url = own[0]
    lines = [markdown.text(f"{decision.candidate}: {decision.verdict.reason}"[:1500])]
    lines.append(
        markdown.link(f"Training run {run.info.run_name}", mlflow_names.run_url(experiment_id, version.run_id))
    )
    lines += run.data.tags.get(LINEAGE_TAG, "").splitlines()
    lines.append(markdown.link("The decision that promoted it", url))
    lines += [markdown.link("Its scores by day", health)] if health else []
    scored = (
        mlflow.runs_of(experiment_id, f"params.checkpoint_id = '{checkpoint_id}'") if checkpoint_id.isalnum() else []
    )
    scored.sort(key=lambda one: one.info.start_time)
    for one in scored[:1] + scored[1:][-2:]:  # Its first evaluation and its latest.
        lines.append(markdown.link(one.info.run_name, mlflow_names.run_url(experiment_id, one.info.run_id)))
    for one, url in reversed(later[-_RECENT:]):
        lines.append(markdown.link(f"{time.strftime('%Y-%m-%d', time.gmtime(one.time))} {headline(alias, one)}", url))
    while len(text := "\n\n".join(lines)) > _LONGEST_DESCRIPTION:
        lines.pop()
    if version.description != text:
        mlflow.client.update_model_version(version.name, version.version, text)
        mlflow.client.set_model_version_tag(version.name, version.version, "keepbest.alias", alias.name)
        mlflow.changes += 1


def _ensure_registered(mlflow: Mlflow, name: str, alias: Alias) -> None:
    store = store_of(alias.home)
    try:
        mlflow.client.create_registered_model(name, {STORE_TAG: store})
        mlflow.changes += 1
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    # A model outlives its experiment, if somebody purges that.
    owner = mlflow.client.get_registered_model(name).tags.get(STORE_TAG)
    if owner not in (None, store) and not mlflow.takes_over:
        raise KeepbestError(
            f'The registered model "{name}" belongs to the store {owner}. If that has moved to {store}, run '
            f'"keepbest sync {alias.experiment} --take-over".'
        )
    if owner != store:
        mlflow.client.set_registered_model_tag(name, STORE_TAG, store)
        mlflow.changes += 1


def _versions(mlflow: Mlflow, name: str) -> dict[str, Any]:
    found = mlflow.client.search_model_versions(f"name = '{name}'")  # A name holds no quote.
    return {version.tags[CHECKPOINT_TAG]: version for version in found if CHECKPOINT_TAG in version.tags}
