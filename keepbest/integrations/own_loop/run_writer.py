"""Saving into a run from a loop of your own. The framework callbacks and `keepbest import` use nothing else.

Rank 0 writes alone, and no rank waits for another, unless the state is sharded. So it does not matter
whether every rank calls `save` and `log`, or only rank 0. Every rank must call `restore`.
"""

import contextlib
import logging
import os
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, overload

import torch

from keepbest.api import Checkpoint, Storage
from keepbest.checkpoint.items import LoopState, anchor, is_item
from keepbest.checkpoint.loading import read_own_item, restore
from keepbest.checkpoint.matching import holds
from keepbest.checkpoint.writer import CheckpointWriter
from keepbest.config.origins import validate
from keepbest.config.recording import as_recorded
from keepbest.config.schema import Checkpointing, Config
from keepbest.data.fingerprint import example_hash
from keepbest.distributed.peers import Peers
from keepbest.errors import InputError, KeepbestError, StoppedError, did_you_mean, listing
from keepbest.integrations.own_loop import ranks as own_ranks
from keepbest.integrations.own_loop.watching import Watch
from keepbest.recipe.side_files import side_files
from keepbest.results.tensorboard.view import following
from keepbest.state.authors import OwnCode
from keepbest.state.loose import LOOSE_ITEM, LooseState, lost_in
from keepbest.state.snapshot import Scope
from keepbest.store.curves import Point
from keepbest.store.differences import differences, in_lines, refuse_differences
from keepbest.store.location import Location, open_storage
from keepbest.store.media import Unsaved
from keepbest.store.names import check_metric_name
from keepbest.store.ownership import Claim, check_writable, wait_until_free
from keepbest.store.records import Mode, Outcome, Start
from keepbest.store.runs import StoredCheckpoint, StoredRun, run_folder
from keepbest.system.logs import Warnings
from keepbest.system.provenance import git_state, package_versions, user_name
from keepbest.system.secrets import hide
from keepbest.training.media import is_media, on_host

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FlowJob:
    """The train flow's, while it runs a training function. The flow has claimed the run, and will end it."""

    folder: Location
    token: str
    config: Config
    seed: int
    progress: Callable[..., None]


@dataclass
class Scoring:
    """An evaluation's, while it runs a training function as far as its trainer's first fit. Nothing is written."""

    checkpoint: StoredCheckpoint
    as_of: datetime | None
    fingerprint: str | None = None  # The function tells these two.
    test_data: Any = None


_jobs: list[FlowJob | Scoring] = []


@contextlib.contextmanager
def under(job: FlowJob | Scoring) -> Iterator[None]:
    _jobs.append(job)
    try:
        yield
    finally:
        _jobs.pop()


class RunWriter:
    """An open run, from `open_run`."""

    def __init__(
        self,
        writer: CheckpointWriter,
        params: Mapping[str, Any] | None,
        job: FlowJob | Scoring | None,
        accepted: Collection[str],
        fingerprint: str | None,
    ) -> None:
        flow, self._scoring = job if isinstance(job, FlowJob) else None, job if isinstance(job, Scoring) else None
        self._accepted, self._warnings = accepted, Warnings(speaks=writer.is_first)
        self._fingerprint = None if fingerprint is None else f"{example_hash(str(fingerprint)):016x}"
        self._seed = flow.seed if flow else torch.initial_seed()
        self._patches = contextlib.ExitStack()  # A callback's changes to its framework, which end with the run.
        self.uri = writer.folder.uri
        self.as_of = flow.config.date if flow else self._scoring.as_of if self._scoring else None
        self._writer, self._params, self._flow = writer, params, flow
        self._peers: Peers | None = None  # Made once all ranks are needed.
        self._asked: int | None = None
        self._side_files: dict[str, tuple[Any, dict[str, Any]]] = {}
        self._restored: Mapping[str, Any] = {}
        self._loose: LooseState | None = None
        self._watch = Watch(writer, self._patches, flow.progress if flow else None)
        self._watch.total = flow.config.steps if flow else None
        self._trainers_step: Callable[[], int] | None = None  # A callback's, once its trainer has begun.
        self._resuming = False

    def restore(self, **items: Any) -> int:
        """Load the newest whole checkpoint into live objects. Returns its step, or 0 for a new run."""
        peers, wanted = self._peers_for(items, "restore"), {name: item for name, item in items.items() if is_item(item)}
        loose, device = dict[str, Any](), own_ranks.device_of(wanted)

        def load(checkpoint: StoredCheckpoint) -> None:
            self._refuse(peers.each(lambda: lost_in(checkpoint)), f"could not be saved with {checkpoint}")
            restore(checkpoint, wanted, peers, device=device)
            loose.update(peers.each(lambda: read_own_item(checkpoint, LOOSE_ITEM, peers.rank, device)))

        for item in wanted.values():
            anchor(item)
        found = self._resume(load, peers)
        self._writer.note_frozen(*wanted.values())
        self._watch.follow(wanted)
        self._restored = wanted
        self._loose = LooseState(wanted, lambda: wanted, Scope(OwnCode(), code=False), prefix="")
        nowhere = self._loose.restore(loose, device).nowhere
        self._refuse(
            [path for path in nowhere if re.split(r"[.\[]", path)[0] in wanted],
            "has no place in the objects that were given",
        )
        return found.saved.step if found else 0

    def latest(self) -> Checkpoint | None:
        """The newest whole checkpoint, to resume from in some other way than `restore`."""
        found = self._resume(StoredCheckpoint.check, Peers())
        return Checkpoint(found) if found else None

    @overload
    def log(self, step: int, values: Mapping[str, Any]) -> None: ...

    @overload
    def log(self, values: Mapping[str, Any], /) -> None: ...

    def log(self, step: Any, values: Any = None) -> None:
        """Record numbers as `train_<key>`, and any text, image or histogram. A callback's trainer knows the step."""
        if values is None and isinstance(step, Mapping):
            if self._trainers_step is None:
                raise InputError("Give the step, as in run.log(step, values). Only a trainer under way knows it.")
            step, values = self._trainers_step(), step
        if not isinstance(values, Mapping):
            raise InputError(f'run.log takes a dict, such as {{"loss": loss}}, not a {type(values).__name__}.')
        media = {check_metric_name(name): value for name, value in values.items() if is_media(name, value)}
        numbers = _numbers({name: value for name, value in values.items() if name not in media})
        if media and self._writer.is_first:
            step, now = _whole(step), time.time()
            self._writer.record({}, [Unsaved(k, step, now, on_host(k, v, self._warnings)) for k, v in media.items()])
        self._record(step, {f"train_{name.removeprefix('train_')}": value for name, value in numbers.items()})

    def save(
        self, step: int, metrics: Mapping[str, Any] | None = None, *, epoch: int | None = None, **items: Any
    ) -> None:
        """Save named items as this step, with its scores. Returns once they are copied aside."""
        self.save_items(step, items, metrics, epoch)

    def save_items(
        self, step: int, items: Mapping[str, Any], metrics: Mapping[str, Any] | None = None, epoch: int | None = None
    ) -> None:
        """`save`, for items whose names are not keywords."""
        self._save(step, items, metrics, epoch, None)

    def _save(
        self,
        step: int,
        items: Mapping[str, Any],
        metrics: Mapping[str, Any] | None,
        epoch: int | None,
        data: str | None,
    ) -> None:
        step, scores, metric = _whole(step), _numbers(metrics or {}), self._writer.settings.metric
        if scores and metric and metric not in scores:
            raise InputError(
                f'The run\'s metric is "{metric}", and the scores are {listing(scores)}.{did_you_mean(metric, scores)}'
            )
        peers, self._asked = self._peers_for(items, "save"), step
        if not self._writer.is_first and peers.size == 1:
            return
        self._writer.wait()
        scored = peers.on_first(lambda: self._continue_at(step))
        files = {name: self._side_files_of(name, item) for name, item in items.items()}
        # A tokenizer has files and no state.
        stateful = {name: item for name, item in items.items() if is_item(item) or not files[name]}
        if scored and not scores and holds(scored, stateful, peers):
            log.warning("Step %d is already saved with its scores, and nothing has changed since.", step)
            return
        self._watch.follow(items)
        self._record(step, scores, scored=bool(scores))
        others = {key: value for some in files.values() for key, value in some.items()} | self._loose_item(items, peers)
        facts = {"metrics": scores, "data": (self._fingerprint or data) if scores else None, "seed": self._seed}
        self._writer.save(step, stateful | others, peers, epoch=epoch, params=self._params, **facts)
        if peers.share(self._writer.stop_requested.is_set()):
            self._writer.wait()
            raise StoppedError(f"Stopped after saving step {step}.")

    def _side_files_of(self, name: str, item: Any) -> dict[str, Any]:
        if name not in self._side_files or self._side_files[name][0] is not item:
            self._side_files[name] = (item, side_files({name: item}))
        return self._side_files[name][1]

    def _loose_item(self, items: Mapping[str, Any], peers: Peers) -> dict[str, LoopState]:
        """What has changed inside the restored objects and is no part of their state, such as `requires_grad`."""
        same = self._loose is not None and all(items.get(name) is item for name, item in self._restored.items())
        loose = self._loose.collect() if self._loose and same else {}
        if loose.get("lost") and "state" not in self._accepted:
            self._warnings.once(
                f"{listing(loose['lost'], 6)} changed after restore and cannot be saved, so a resume is refused until "
                'open_run has accept="state". Make such a thing before restore.'
            )
        return {LOOSE_ITEM: LoopState(**loose)} if any(peers.gather(bool(loose))) else {}

    def _refuse(self, paths: list[str], why: str) -> None:
        if paths:
            cause = f"{listing(paths, 6)} changed during training and {why}, so going on would not be the same run"
            self._refuse_unless("state", cause, "to go on without it")

    def _refuse_unless(self, key: str, cause: str, effect: str) -> None:
        if key not in self._accepted:
            keys = ",".join([*self._accepted, key])
            how = f"accept={keys}" if self._flow else f'accept="{keys}" to open_run'
            raise InputError(f"{cause}. Add {how} {effect}.")

    def _peers_for(self, items: Mapping[str, Any], action: str) -> Peers:
        if own_ranks.need_each_other(items):
            own_ranks.meet(f"{self.uri}/{action}", action)
            self._peers = self._peers or Peers.of_world()
        return self._peers or Peers()

    def _resume(self, load: Callable[[StoredCheckpoint], None], peers: Peers) -> StoredCheckpoint | None:
        self._resuming = True
        return None if self._scoring else self._writer.resume(load, peers)

    def _continue_at(self, step: int) -> StoredCheckpoint | None:
        """Refuses a step that cannot come next. Returns the step's newest save, if that has scores."""
        run, last = self._writer.run, self._writer.step
        if last is None and run.state.checkpoints and step <= run.state.step:
            raise InputError(
                f"{run} already has step {run.state.step}, so step {step} cannot follow it. "
                "Call run.restore(...) first to resume, or choose another run name."
            )
        if last is not None and step < last:
            raise InputError(f"Step {step} cannot follow step {last}. Count on from what run.restore returns.")
        self._writer.go_on_from(run.state.step)
        latest = self._writer.run.latest
        return latest if latest and latest.saved.step == step and latest.saved.metrics else None

    def _record(self, step: int, values: Mapping[str, float], *, scored: bool = False) -> None:
        if self._writer.is_first:
            self._writer.record({name: [Point(_whole(step), value, time.time())] for name, value in values.items()})
            self._watch.reached(_whole(step), values, scored=scored)


@contextlib.contextmanager
def open_run(
    name: str | None = None,
    *,
    storage: Storage = None,
    metric: str | None = None,
    mode: Mode | None = None,
    params: object = None,
    keep_best: int | None = 3,
    keep_last: int | None = 2,
    background: bool = True,
    accept: str | None = None,
    fingerprint: str | None = None,
) -> Iterator[RunWriter]:
    """Open "EXPERIMENT/RUN" for writing, in a `with` block. Under the train flow, the config decides instead.

    `params` is a mapping or a config object: a dataclass, a namespace, OmegaConf's or pydantic's.
    With `accept="state"`, a run resumes although something in its objects could not be saved, and with
    "data" although a callback finds other training data. `fingerprint` is text that stands for the validation data.
    """
    accepted = [key.strip() for key in accept.split(",")] if accept else []
    if unknown := set(accepted) - {"state", "data"}:
        raise InputError(f'accept names {listing(sorted(unknown))}. It takes "state", "data" or "state,data".')
    if isinstance(job := _jobs[-1] if _jobs else None, Scoring):
        job.fingerprint = fingerprint
        unwritten = CheckpointWriter(job.checkpoint.run.folder, "", Checkpointing(), is_first=False, workers=1)
        with (idle := RunWriter(unwritten, None, job, accepted, fingerprint))._patches:
            yield idle
        return
    opened, is_first, claim = time.time(), own_ranks.rank() == 0, None
    recorded: dict[str, Any] | None
    if job is not None:
        accepted = list(job.config.accept)
        folder, token, settings, recorded = job.folder, job.token, job.config.checkpoint, job.config.params
    else:
        given = {
            "metric": metric,
            "mode": mode,
            "keep_best": keep_best,
            "keep_last": keep_last,
            "background": background,
        }
        folder, settings = folder_of(name, storage), validate(Checkpointing, given, {})
        is_first = own_ranks.writes(folder)
        claim = _claim(folder, settings, params) if is_first else None
        token, recorded = (claim.token, claim.state.params) if claim else ("", None)
    writer, view = None, contextlib.ExitStack()
    try:
        if claim is not None:  # Otherwise the job does this.
            view.enter_context(following(folder))
        checkpoints = CheckpointWriter(folder, token, settings, is_first=is_first, workers=own_ranks.count())
        writer = RunWriter(checkpoints, recorded, job, accepted, fingerprint)
        with writer._patches:
            yield writer
        writer._writer.close(failed=False)
        if claim is not None:
            claim.finish("finished")
    except BaseException as error:
        try:
            if writer is not None:
                writer._writer.close(failed=True)
        finally:  # Also after a second Ctrl-C, or the run would stay claimed for as long as this process lives.
            if claim is not None:
                outcome: Outcome = "stopped" if isinstance(error, KeyboardInterrupt) else "failed"
                with contextlib.suppress(KeepbestError):  # The user's own error matters more.
                    claim.give_up(outcome, repr(error), extending=writer is None or writer._resuming)
        raise
    finally:
        view.close()
    if not is_first and writer._asked is not None:
        own_ranks.confirm_saved(folder, writer._asked, opened)


def folder_of(name: str | None, storage: Storage) -> Location:
    experiment, slash, run = (name or "").partition("/")
    if not slash:
        raise InputError(f'A run is named "EXPERIMENT/RUN", such as "digits/first", not {name!r}.')
    return run_folder(open_storage(storage), experiment, run)


def _claim(folder: Location, settings: Checkpointing, given: object) -> Claim:
    params = None if given is None else hide(as_recorded(given), "params")
    check_writable(folder)
    previous: StoredRun | None = wait_until_free(folder)
    if previous and previous.state.checkpoints:
        _refuse_other_settings(previous, params, settings)
    start = Start(time=time.time(), git=git_state(os.getcwd(), ()), packages=package_versions(), user=user_name())
    return Claim(folder, previous, start, params=params, metric=settings.metric, mode=settings.mode)


def _refuse_other_settings(run: StoredRun, params: Mapping[str, Any] | None, settings: Checkpointing) -> None:
    if run.start.code is not None:
        raise InputError(f"{run} belongs to the train flow. Resume it with keepbest train, or choose another run name.")
    then = {"params": hide(run.state.params, "params"), "metric": run.state.metric, "mode": run.state.mode}
    now = {"params": params, "metric": settings.metric, "mode": settings.mode}
    if run.state.metric is None and not run.start.records_metric:  # Its journal may have been rebuilt without one.
        then |= {"metric": settings.metric, "mode": settings.mode}
    refuse_differences(run, in_lines(differences(then, now)))


def _numbers(values: Mapping[str, Any]) -> dict[str, float]:
    try:
        return {check_metric_name(k): float(v.item() if hasattr(v, "item") else v) for k, v in values.items()}
    except (TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise InputError(f'Metrics must be single numbers by name, such as {{"val_loss": 0.3}}: {error}.') from None


def _whole(step: Any) -> int:
    if isinstance(step, bool) or not hasattr(step, "__index__") or not 0 <= step < 10**18:
        raise InputError(f"A step is a whole number from 0 up, not {step!r:.40}.")
    return int(step)
