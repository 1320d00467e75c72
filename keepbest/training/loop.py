"""The `run` that a recipe's `fit` is given."""

import contextlib
import functools
import itertools
import logging
import math
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NoReturn, cast

from torch import nn

from keepbest.checkpoint.items import LoopState
from keepbest.checkpoint.writer import CheckpointWriter
from keepbest.config.schema import Schedule
from keepbest.data.batches import ExampleAxes, Layout, leaves, rows, to_device
from keepbest.data.blame import blame, examples_of
from keepbest.data.collate import is_default
from keepbest.data.feed import CountedFeed, Feed
from keepbest.data.feeds import open_feed
from keepbest.data.iterable.feed import IterableFeed
from keepbest.data.sampler import SHUFFLE_VERSION
from keepbest.data.splits import Split
from keepbest.distributed.parallel import Weighing, no_gradient_sync, refuse_drift
from keepbest.distributed.shards import local_part
from keepbest.errors import DivergedError, InputError, KeepbestError, did_you_mean, listing
from keepbest.evaluation import canary
from keepbest.evaluation.score import metric_names
from keepbest.recipe.base import Module, Run
from keepbest.recipe.context import WorkerContext
from keepbest.recipe.importing import UsersCode
from keepbest.recipe.inspection import build, find_items, modules_of, overrides
from keepbest.recipe.side_files import side_files
from keepbest.state import rng
from keepbest.state.initial import FirstState
from keepbest.state.traces import Traces
from keepbest.store.curves import Curves, Point
from keepbest.store.differences import accepting
from keepbest.store.manifest import Canary, Manifest
from keepbest.store.media import Unsaved
from keepbest.store.names import is_unasked
from keepbest.system import devices
from keepbest.system.logs import Pace, Warnings
from keepbest.training import timing
from keepbest.training.assignment import Assignment, Ending
from keepbest.training.hangs import StepClock
from keepbest.training.learning_rates import LearningRates
from keepbest.training.metrics import MetricBuffer, all_finite
from keepbest.training.modes import Modes
from keepbest.training.opened_files import OpenedCopies
from keepbest.training.pacing import Pacer
from keepbest.training.recipe_state import RecipeState
from keepbest.training.validation import OtherWeightsError, Patience, Validator, open_splits
from keepbest.training.vitals import Totals, Vitals

log = logging.getLogger(__name__)

LOOP_ITEM = "keepbest-loop"  # No attribute can have this name.
_HOPELESS_STEPS = 50
_SECONDS_TO_MEET = 10
_EVERY_EPOCH = Schedule(every_epochs=1)


class _Unscored(Mapping[str, float]):
    """What `validate` returns where the scores come later. Only a `fit` that never reads it can go on."""

    def _refuse(self, *_: object) -> NoReturn:
        raise InputError(
            "fit reads what run.validate() returns, and a detached validation has no scores until later. Leave the "
            "result unread, or set validation.detached=false."
        )

    __getitem__ = __iter__ = __len__ = __repr__ = _refuse


class TrainingRun(Run):
    state: RecipeState  # Once the recipe is set up.
    _validation_limit: int | None = None

    def __init__(self, job: Assignment, code: UsersCode, context: WorkerContext, first: FirstState) -> None:
        super().__init__(context, job.start.snapshot, as_of=job.start.as_of)
        self._first_state = first
        self.recipe = build(code.value, job.config.params, self)
        self.traces = Traces(self.recipe)
        self.modes, self.opened = Modes(), OpenedCopies(job, code)
        self.data_files: Mapping[str, str] = {}
        self._cut_short: str | None = None  # An error ended this step after its validation: "cleanly" or "midway".
        self._validated: dict[str, Any] = {}  # The random state as the last validation ended.
        self._owed: Mapping[str, float] = {}  # Scores that `after_validation` failed on before this resume.
        self._batch: Any = None
        self._examples: Sequence[int] = ()  # Those of the batch, until its step is over.
        self.seed = job.start.seed or 0
        self.loop_state = LoopState(random=None, best=None, stale=0)
        self._job, self._config = job, job.config
        self._trains, self._batch_size = True, job.config.batch_size // self.world_size
        self._pending = MetricBuffer()
        self._step_clock = StepClock(context, job.config.timeouts.step_seconds)
        self._writer: CheckpointWriter | None = None
        self._sources = contextlib.ExitStack()
        self._scores: dict[str, Any] = {}  # This step's, as fields of its manifest.
        self._latest: dict[str, Point] = {}
        self._stopped = self._paused = self._is_preempted = self._unsaved = self._check_waits = False
        self._validator, self._has_canary = Validator(job.config, self.rank), False
        self._bad_losses, self._warnings = 0, Warnings(speaks=self.rank == 0)
        self._counted: dict[int, int] = {}  # The steps in so many epochs. Another count might come out otherwise.
        self._timings, self._examples_taken = timing.Timings(), 0.0
        self.rates, self._pace, self._on_gpu = LearningRates(), Pace(), devices.is_gpu(self.device)

    @functools.cached_property
    def feed(self) -> Feed:
        config = self._config
        feed = open_feed(self.recipe, self._context, config.batch_size, self.seed)
        feed.may_be_inexact, feed.is_elastic = config.accepts("state"), not isinstance(config.workers, int)
        feed.counts_epochs = not config.steps
        return feed

    @functools.cached_property
    def validation_splits(self) -> list[Split]:
        """That of the run's metric is the first."""
        return self.open_validation()

    def prepare(self, module: Module, **ddp_options: Any) -> Module:
        if isinstance(module, nn.Module):
            self.modes.wake(module)
        return super().prepare(module, **ddp_options)

    def open_validation(self) -> list[Split]:
        return open_splits(self.recipe, self._context, self._config, self._batch_size, self._validation_limit)

    def check_metric(self, *, may_wait: bool) -> None:
        """An `eval_step` may need what only a training step makes, so a failure is held over until one is taken."""
        splits, metric = self.validation_splits, self._config.checkpoint.metric
        with self.traces.none_left():
            try:
                names = [name for split in splits for name in metric_names(split)]
            except Exception as error:
                if isinstance(error, KeepbestError) or not may_wait:
                    raise
                self._check_waits = True
                return
        if twice := sorted({name for name in names if names.count(name) > 1}):
            raise InputError(f"Two of validation.splits have a score named {listing(twice)}. Rename a split or a key.")
        if metric and metric not in names:
            raise InputError(
                f'checkpoint.metric is "{metric}", which validation never reports.{did_you_mean(metric, names)} '
                f"The recipe's metrics: {listing(names)}."
            )

    @property
    def total_steps(self) -> int:
        epochs = self._config.epochs or 0
        if self._config.steps or (isinstance(self.feed, CountedFeed) and not self.feed.is_uneven):
            return self._config.steps or self.feed.steps_in(epochs)
        if epochs not in self._counted:
            with self.traces.none_left(in_data=True):
                self._counted = {epochs: self.feed.steps_in(epochs)}
        return self._counted[epochs]

    @property
    def known_total(self) -> int | None:
        """The last step, where that is known without counting."""
        if self._config.steps or self._is_at_end:
            return self._config.steps or self.step
        left = self.feed.steps_left(self._config.epochs or 0, self.step)
        return None if left is None else self.step + left

    @property
    def _validation_schedule(self) -> Schedule:
        schedules = (self._config.validation, self._config.checkpoint)
        return next((schedule for schedule in schedules if schedule and schedule.is_given), _EVERY_EPOCH)

    @property
    def _checkpoint_schedule(self) -> Schedule:
        schedule = self._config.checkpoint
        return schedule if schedule.is_given or schedule.every_minutes else _EVERY_EPOCH

    @property
    def validation_due(self) -> bool:
        return self._config.validates and self._is_due(self._validation_schedule)

    @property
    def checkpoint_due(self) -> bool:
        return bool(self._scores) or self._is_due(self._checkpoint_schedule)

    def go_on_from(self, manifest: Manifest, *, unchanged: bool) -> None:
        """Once its items are restored."""
        counted = vars(self.loop_state).pop("counted", {})
        self._counted = self._counted or (counted if unchanged else {})
        self.feed.go_on_from(manifest.step, manifest.epoch or 0, vars(self.loop_state).pop("place", {}))
        self._move_to(manifest.step)
        if unchanged:  # A stream that goes on from its state has not opened its first files again.
            self.data_files = {**manifest.data_files, **self.data_files}
        cuts = set(self._context.peers.gather(vars(self.loop_state).pop("cut_short", None)))
        if cuts == {"cleanly"}:
            self._owed = manifest.metrics
        elif any(cuts) and not self._config.accepts("state"):
            raise InputError(
                f"Step {manifest.step} was saved as an error left it, after its validation, and the rest of that step "
                "cannot be repeated. So going on would not be the same run.\n"
                f"Add {accepting([*self._config.accept, 'state'])} to go on without the rest."
            )

    def fit(self, writer: CheckpointWriter) -> Ending:
        """Run the recipe's `fit` from the restored step, and return once all is committed."""
        minutes, step = self._config.checkpoint.every_minutes, self.step
        stops = (writer.stop_requested, self._context.pause)
        self._writer, peers = writer, self._context.peers
        self._pacer = Pacer(peers, stops, minutes and minutes * 60, on_gpu=self._on_gpu)
        self._vitals = Vitals(peers, self._totals)
        self._first_step = step + 1
        self._weighing = Weighing(self._prepared if self.feed.is_uneven and self.world_size > 1 else ())
        if (
            isinstance(self.feed, IterableFeed)
            and self._checkpoint_schedule is _EVERY_EPOCH
            and not (self.rank or step)
        ):
            log.info("Saving at the end of each pass. For a long or endless stream, set checkpoint.every_steps.")
        started = time.perf_counter()
        rng.seed_all(rng.derive_seed(self.seed, self.rank, "fit"), self.device)
        with self._sources, self._step_clock.running(), self._vitals.running():
            self._vitals.collect()  # Its speed counts from here.
            try:
                self.recipe.fit(self)
            except Exception as error:
                if self._examples:
                    blame(error, f"in step {self.step}, on {examples_of('train', self._examples)}")
                if self._scores and self._unsaved and not isinstance(error, KeepbestError):
                    self._save_in_spite_of_an_error()
                raise
        if self.step == step == 0 and not self._stopped:
            raise InputError("fit took no step. Loop over run.batches() in it.")
        if self.step == step > 0 and writer.resumed is None:  # A fork that had no step left.
            self.save()
        if self._unsaved:
            self._save()
        self._flush()
        writer.record(self._vitals.collect())
        with self._timings.of("store"):
            writer.wait()
        self._timings.total, self._timings.cpu = time.perf_counter() - started, self._vitals.mean_cpu
        self._timings.remedy = self.feed.remedy()
        workers = peers.gather(self._timings)
        spent = timing.division(workers), timing.advice(workers, self._config)
        if self._out_of_patience and not self._is_at_end:
            return Ending("finished", self._patience.in_words(self._config), *spent)
        if self._paused and not self._is_at_end:
            return Ending("stopped", f"Its sweep paused it at step {self.step}.", *spent, is_paused=True)
        return Ending("stopped" if self._stopped and not self._is_at_end else "finished", "", *spent)

    def batches(self) -> Iterator[Any]:
        if self._writer is None:
            self._only_in_training("batches()")
        if self._job.is_detached and self._scores and self._unsaved:
            raise InputError(
                "fit validates before its loop, and a detached validation scores only what is saved. Call run.save() "
                "after it, or set validation.detached=false."
            )
        self._enter_loop(sys._getframe(1))
        if self.loop_state.random is not None:  # Restored here, after whatever `fit` draws before its loop.
            rng.set_states(self.loop_state.random, self.device)
            self.loop_state.random = None
        if owed := self._owed:
            self._owed = {}
            self.recipe.after_validation(owed)
        source = self._sources.enter_context(contextlib.closing(self.feed.batches()))
        clock, cold_epoch = self._step_clock, self.feed.epoch + self.feed.ends_epoch
        try:
            while not (self._is_at_end or self._stopped or self._out_of_patience):
                self.traces.before_step()
                clock.begin(self.step + 1, is_cold=self.feed.ends_epoch or self.feed.epoch <= cold_epoch)
                self._batch = batch = self._fetch(source)
                clock.fetched()
                self._move_to(self.step + 1)
                self._unsaved, self._weighing.weight = True, self.feed.weight
                self._examples = self.feed.examples
                self.rates.read()
                yield batch
                self._examples = ()
                self._end_step(self._writer)
        finally:
            clock.rest()

    def _fetch(self, source: Iterator[Any]) -> Any:
        """A wait for data costs nothing while the device still has work."""
        began, begins_epoch = time.perf_counter(), self.feed.ends_epoch
        batch, is_idle = next(source), not self._on_gpu or devices.is_idle(self.device)
        batch = to_device(batch, self.device)
        kind: timing.Activity = "start" if self.step < self._first_step else "epoch" if begins_epoch else "batch"
        self._timings.waited(kind, time.perf_counter() - began if is_idle else 0)
        self._examples_taken += self.feed.size if self.feed.weight else 0
        return batch

    def accumulate(self, batch: Any, parts: int) -> Iterator[tuple[Any, float]]:
        size, fewest = self.feed.size, self.feed.fewest
        # As many parts on every worker, since FSDP has them meet in each.
        starts = range(0, fewest, math.ceil(fewest / max(parts, 1)))
        axes = self._example_axes() if len(starts) > 1 else None
        for start, stop in itertools.pairwise([*starts, size]):
            with no_gradient_sync(self._prepared) if stop < size else contextlib.nullcontext():
                yield rows(batch, start, stop, size, axes), (stop - start) / size

    def log(self, values: Mapping[str, Any] | None) -> None:
        self._pending.add(self.step, values, self.feed.weight if self._writer else 1)

    def validate(self) -> dict[str, float]:
        self._examples = ()
        self._end_timed_part()
        if self._job.is_detached:
            self._scores, self._unsaved = {"awaits_scores": True}, True
            return cast(dict[str, float], _Unscored())
        return self._validate(counts_for_patience=not self._scores)

    def _validate(self, *, counts_for_patience: bool) -> dict[str, float]:
        try:
            self._timings.counts["validation"] += counts_for_patience  # Scoring again is part of the same validation.
            with self._timings.of("validation"):
                self.feed.validated = True
                self._scores = self._validator.scores(self.validation_splits, self.traces)
        except OtherWeightsError:
            if self._unsaved and self._writer is not None:  # The steps so far are kept, without a score.
                self._save()
            raise
        self._unsaved, metrics = True, self._scores["metrics"]
        self._record({name: [Point(self.step, value, time.time())] for name, value in metrics.items()})
        if counts_for_patience:
            self.loop_state.best, self.loop_state.stale = self._patience.after(metrics, self._config)
        self._report(scored=True)
        self._validated = rng.get_states(self.device)
        return dict(metrics)

    def save(self) -> None:
        if not self._unsaved and self._writer is not None and self._config.validates:
            self.validate()  # This replaces the step's checkpoint, and the weights may have changed since its scores.
        self._save()

    def _save(self) -> None:
        if self._writer is None:
            self._only_in_training("save()")
        if self._scores and self._unsaved and not self._cut_short:
            self._context.peers.arrive(self._meeting)
        self._end_timed_part()
        self._score_again_if_changed()
        items = self.state.items()
        self._timings.counts["saving"] += 1
        with self._timings.of("store"):
            self._writer.wait()
        with self._timings.of("saving"):
            peers = self._context.peers
            refuse_drift(items, peers)
            self.traces.settle()
            results = self._canary() if self._scores else None
            extra = self.state.own_items(items)
            self._writer.save(
                self.step,
                items | self._side_files | extra | {LOOP_ITEM: self._loop_item(items)},
                peers,
                opened=peers.on_first(self.opened.store),
                data_files=self.data_files,
                epoch=self.epoch,
                seed=self.seed,
                shuffle=SHUFFLE_VERSION,
                recipe=str(self._job.start.code),
                params=self._config.params,
                fields=self.feed.types.fields(),
                canary=results,
                **self._scores,
            )
        self._unsaved = False
        self._pacer.saved()
        if "metrics" not in self._scores:
            self._report()

    def _score_again_if_changed(self) -> None:
        """A checkpoint's scores must be those of its weights. The default loop changes none after a validation."""
        can_change = any(overrides(type(self.recipe), name) for name in ("fit", "after_validation"))
        if not (can_change and "metrics" in self._scores):
            return
        with self._timings.of("saving"):
            is_changed = any(self._context.peers.gather(self.traces.has_other_weights_than_were_scored()))
        if is_changed:
            self._warnings.once(
                "The model's weights or buffers changed between a validation and its save, so such steps are scored "
                "again as they are saved. To rank by other weights, such as an average, keep them in a copy of the "
                "model that is an attribute of its own, and score that in eval_step."
            )
            self._scores = {}
            self._validate(counts_for_patience=False)

    def _save_in_spite_of_an_error(self) -> None:
        """A worker that waits for this one in a collective of the recipe's own would never come to the save."""
        peers = self._context.peers
        is_untouched = bool(self._validated) and self.traces.is_as_validated()
        is_untouched = is_untouched and not rng.moved_since(self._validated, self.device)
        self._cut_short = "cleanly" if is_untouched and not overrides(type(self.recipe), "fit") else "midway"
        peers.arrive(self._meeting)
        if peers.have_arrived(self._meeting, _SECONDS_TO_MEET):
            try:
                self._save()
            except Exception as error:  # The recipe's own error matters more.
                log.warning("Step %d could not be saved after the error. %s", self.step, error)

    @property
    def _meeting(self) -> str:
        return f"{self._job.token}/{self._first_step}/{self.step}"

    def _canary(self) -> Canary | None:
        """A detached validation records its own, once the first has shown that it loads the model that is trained."""
        if self._job.is_detached and not self._has_canary:
            self._has_canary = self.feed.validated = True
            with self.traces.none_left():
                return canary.record(self.validation_splits[0])
        if not self._job.is_detached and self.traces.was_undone:  # Otherwise scoring again could disturb the recipe.
            with self.traces.as_validated():
                return canary.record(self.validation_splits[0])
        return None

    def _loop_item(self, items: Mapping[str, Any]) -> LoopState:
        state = vars(self.loop_state) | self.state.for_loop_item(items)
        state["random"] = self.loop_state.random or rng.get_states(self.device)
        if state.get("order") is None:
            state["order"] = self.feed.details()
        return LoopState(**state, place=self.feed.place(), counted=self._counted, cut_short=self._cut_short)

    def _enter_loop(self, caller: FrameType) -> None:
        self._follow_rates()
        with rng.preserved(self.device):
            self.traces.settle()
            self.state.enter(self.feed.dataset, caller)
            rest = vars(self.loop_state).pop("order", None)
            if rest is not None:
                with self.traces.none_left(in_data=True):
                    self.feed.go_on_with(rest)

    def _example_axes(self) -> ExampleAxes:
        if is_default(self.recipe.collate):
            layout: Layout = {path: (0,) for path, leaf in leaves(self._batch).items() if hasattr(leaf, "shape")}
            return ExampleAxes(self._batch, layout, self.feed.size)
        return ExampleAxes(self._batch, self._layout, self.feed.size)

    @functools.cached_property
    def _layout(self) -> Layout:
        with rng.preserved(self.device), self.traces.none_left(in_data=True):
            return self.feed.layout()

    @functools.cached_property
    def _side_files(self) -> dict[str, Any]:
        return side_files(vars(self.recipe))

    @property
    def _patience(self) -> Patience:
        return Patience(self.loop_state.best, self.loop_state.stale)

    @property
    def _out_of_patience(self) -> bool:
        return not self._job.is_detached and self._patience.has_run_out(self._config)

    @property
    def _is_at_end(self) -> bool:
        if self._config.steps:
            return self.step >= self._config.steps
        return self.step > 0 and self.feed.epoch + self.feed.ends_epoch > (self._config.epochs or 0)

    def _is_due(self, schedule: Schedule) -> bool:
        by_steps = schedule.every_steps and self.step % schedule.every_steps == 0
        by_epochs = schedule.every_epochs and self.feed.ends_epoch and self.feed.epoch % schedule.every_epochs == 0
        return bool(by_steps or by_epochs) or self._is_at_end

    def _move_to(self, step: int) -> None:
        self.step, self.epoch, self._scores = step, self.feed.epoch, {}

    def _end_step(self, writer: CheckpointWriter) -> None:
        writer.raise_if_failed()
        self._log_rates()
        must_save = bool(self._scores)  # A validated step is always saved, whatever `fit` does.
        if decision := self._pacer.decide(self.step):
            self._stopped = decision.stop
            must_save |= decision.stop or decision.save
            if decision.flush:
                self._flush()
                self._report()
                must_save |= self._newly_preempted()
            if decision.measure:
                writer.record(self._vitals.collect())
        if self._scores and self.step >= (self._job.pause_at or math.inf) and not self._stopped:
            self._stopped = self._paused = True
        if self.step == self._first_step + 2:  # Early, rather than only at the first save.
            self._step_clock.rest()
            refuse_drift(find_items(self.recipe), self._context.peers)
            self.state.collect()
        if self._check_waits and self.step == self._first_step:
            self.check_metric(may_wait=False)
        if must_save and self._unsaved:
            self._save()

    def _totals(self) -> Totals:
        return Totals(self.step, time.perf_counter(), self._examples_taken, self._timings.data)

    def _newly_preempted(self) -> bool:
        was, self._is_preempted = self._is_preempted, self._context.preempted()
        is_news = self._is_preempted and not was
        if is_news and self.rank == 0:
            log.warning("A node is about to be taken away. Saving step %d and carrying on.", self.step)
        return is_news

    def _end_timed_part(self) -> None:
        """The flush waits for the device and for every worker, so a step that hangs on any of them is still noticed."""
        self._flush()
        self._step_clock.rest()
        self._step_clock.raise_if_given_up()

    def _flush(self) -> None:
        self._log_rates()
        self._record(*self._pending.collect(self._context.peers))
        self._follow_rates()

    def _follow_rates(self) -> None:
        """Again and again, since a recipe may replace an optimizer."""
        if self.rank == 0:
            self.rates.follow(vars(self.recipe))

    def _log_rates(self) -> None:
        """Also before a save, which comes within its step."""
        if self.rates.has_news:
            self._pending.add_rates(self.step, self.rates.take())

    def _record(self, curves: Curves, media: Sequence[Unsaved] = ()) -> None:
        if self._writer is not None:
            self._writer.record(curves, media)
        curves = {name: points for name, points in curves.items() if not is_unasked(name)}
        self._latest |= {name: points[-1] for name, points in curves.items()}
        for point in curves.get("train_loss", ()):
            self._bad_losses = 0 if math.isfinite(point.value) else self._bad_losses + 1
        # One bad number proves nothing: a gradient scaler skips such steps, and a ratio may be 0/0.
        if not all_finite(curves) and any(self._context.peers.gather(self._weights_are_nan())):
            raise DivergedError(f"The weights are NaN at step {self.step}.")
        if self._bad_losses >= _HOPELESS_STEPS:
            raise DivergedError(
                f"The loss has been NaN or infinite for {self._bad_losses} steps, up to step {self.step}."
            )

    def _weights_are_nan(self) -> bool:
        parameters = (parameter for module in modules_of(find_items(self.recipe)) for parameter in module.parameters())
        return any(bool(local_part(parameter)[0].isnan().any()) for parameter in parameters)

    def _report(self, *, scored: bool = False) -> None:
        """Only after a flush, so that the step's own values are at hand."""
        if self.rank == 0:
            metrics = {name: point.value for name, point in self._latest.items() if point.step == self.step}
            rate = self._pace.rate(self.step)
            self._context.progress(
                done=self.step, total=self.known_total, unit="step", metrics=metrics, scored=scored, rate=rate
            )
