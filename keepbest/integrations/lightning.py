"""For PyTorch Lightning."""

import contextlib
import functools
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities import CombinedLoader

from keepbest.checkpoint.items import State
from keepbest.checkpoint.stateful import is_stateful
from keepbest.distributed.wrappers import wrapped_keys
from keepbest.errors import InputError
from keepbest.integrations.fit import Fit, Validated, settings_of
from keepbest.integrations.intervals import crossed, intervals
from keepbest.integrations.own_loop.run_writer import RunWriter
from keepbest.integrations.patches import followed, mend, names_in, replaced
from keepbest.integrations.scores import Validation, Witness, single_numbers
from keepbest.integrations.weights import differing, has_shards, standing_in, weights_of
from keepbest.internals import lightning as internals
from keepbest.state import rng
from keepbest.store.runs import StoredCheckpoint

_OURS = "keepbest"  # An entry of our own in Lightning's checkpoint.
_MODULE_STATES = ("state_dict", "current_model_state")  # The second is WeightAveraging's.
_ONE_PROCESS_EACH = (
    "An open run cannot be copied into other processes, as ddp_spawn, ddp_fork and ddp_notebook would have it. "
    'Use strategy="ddp" in a script, where each rank calls open_run itself.'
)


class KeepbestCallback(Checkpoint):
    """Takes `ModelCheckpoint`'s place. The item "model" is the LightningModule, with the weights that were scored.

    It saves only between two batches and between two epochs, after all that Lightning does there.
    """

    def __init__(
        self,
        run: RunWriter,
        *,
        every_steps: int | None = None,
        every_epochs: int | None = None,
        stage: int | None = None,
        test_data: Any = None,
    ) -> None:
        self._run = run
        self._every_steps, self._every_epochs = intervals(every_steps, every_epochs)
        self._fit, self._witness = Fit(run, "lightning", stage, test_data), Witness()
        run._patches.callback(self._witness.forget)  # Its hook is global, and a fit may fail while it is there.
        self._offered: StoredCheckpoint | None = None
        self._seen = self._saved = 0  # Steps.
        self._is_due = False  # By `every_steps`.
        self._logged: dict[str, Any] = {}  # Lightning keeps every log for good, so only a change shows a new one.
        self._scores: dict[str, float] = {}  # Since the last training batch.
        self._score_names: set[str] = set()
        self._has_news = False  # Whether any of those scores is not saved yet.
        self._validating = False  # From a validation's first batch to its end.
        self._optimizers: list[tuple[Any, Any]] = []  # Of a checkpoint that is being loaded: states and names.
        self._restarts = False  # From loading a checkpoint that has a place in the data, to the first epoch's start.
        self._has_opened = False
        self._patches = contextlib.ExitStack()
        self._process = os.getpid()

    def __getstate__(self) -> NoReturn:
        raise InputError(_ONE_PROCESS_EACH)

    @property
    def is_done(self) -> bool:
        """Whether the run has gone on to a later stage than this callback's."""
        return self._fit.is_done

    @contextlib.contextmanager
    def resuming(self) -> Iterator[str | None]:
        """A temporary file for `trainer.fit(ckpt_path=...)`; None for a new run or stage."""
        with self._fit.stages.offering(self._fit.stage) as checkpoint, tempfile.TemporaryDirectory() as folder:
            if checkpoint is None:
                yield None
                return
            state, self._offered = checkpoint.state_dict("lightning"), checkpoint._stored
            weights = checkpoint.state_dict("model") | state.setdefault(_OURS, {}).pop("weights", {})
            torch.save(state | {"state_dict": weights}, file := Path(folder, "resume.ckpt"))
            del state, weights
            yield str(file)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if os.getpid() != self._process and stage == "fit":
            raise InputError(_ONE_PROCESS_EACH)
        if stage == "fit" and internals.saves_in_shards(trainer.strategy):
            raise _writes_by_itself(trainer)
        usual = trainer.strategy.load_checkpoint

        def load(*args: Any, **kwargs: Any) -> dict[str, Any]:
            """By now the module has compiled its parts, and nothing has been loaded into it."""
            state = usual(*args, **kwargs)
            if (ours := state.pop(_OURS, None)) is None:
                return state
            if stage == "fit" and self._offered is not None:
                self._fit.resume(self._offered)
                self._restarts, states = "passes" in self._fit.saved, state.get("optimizer_states", [])
                self._optimizers = list(zip(states, ours.get("parameters") or [None] * len(states), strict=True))
            return _respelt(state, wrapped_keys(pl_module))

        self._patches.close()
        self._patches.enter_context(replaced(trainer.strategy, "load_checkpoint", load))
        if stage == "fit":
            self._fit.saved, self._restarts, self._has_opened = {}, False, False
            self._follow_the_loops(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._fit.restore_random_state()  # For a later stage, where this one had nothing left to do.
        self._patches.close()
        self._forget()
        self._optimizers = []

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = internals.training_loader(trainer).flattened
        reloads = bool(vars(trainer)["reload_dataloaders_every_n_epochs"])
        settings, saved = settings_of(trainer.optimizers), self._fit.saved
        self._fit.begin(trainer.global_step, settings, data, pl_module.device, data_may_change=reloads)
        self._fit.watch(lambda: trainer.global_step, trainer.optimizers, _last_step(trainer))
        self._run._writer.note_frozen(pl_module)
        for optimizer, (state, names) in zip(trainer.optimizers, self._optimizers, strict=False):
            mend(optimizer, pl_module, state, names)
        self._optimizers = []
        self._seen = self._saved = trainer.global_step
        # A scheduler or a callback may read a score at the epoch's end that was logged before the checkpoint.
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in saved.get("logs", {}).items()})
        parameters = list(pl_module.parameters())
        for position, gradient in saved.pop("gradients", {}).items():
            parameters[position].grad = gradient.to(parameters[position].device)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        self._forget()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        before, self._seen = self._seen, trainer.global_step
        if crossed(before, self._seen, getattr(trainer, "log_every_n_steps", 50)):
            logs = single_numbers(trainer.callback_metrics)
            curves = {k: v for k, v in logs.items() if k not in self._score_names and not _sounds_like_a_score(k)}
            self._run.log(self._seen + self._fit.stages.offset, curves)
        self._is_due = crossed(before, self._seen, self._every_steps)
        if trainer.is_last_batch or _is_ending(trainer):  # A hook at the epoch's end may validate by itself.
            self._logged = dict(trainer.callback_metrics)
            self._witness.watch(pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._logged, self._validating = dict(trainer.callback_metrics), False

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any
    ) -> None:
        if _is_fitting(trainer) and not self._validating:
            self._validating, self._scores = True, {}
            self._witness.watch(pl_module)

    def on_validation_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        if self._validating:
            self._witness.look(pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._scores |= (late := self._epoch_scores(trainer))
        self._score_names |= {name for name in late if self._witness.seen is not None}
        if late:
            self._witness.look(pl_module)
        self._has_news |= trainer.strategy.broadcast(bool(late))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._saved != trainer.global_step:
            self._save(trainer)
        self._fit.keeper.finish()

    def _follow_the_loops(self, trainer: Trainer) -> None:
        """No hook comes after a batch's or an epoch's schedulers and counters, and none is given the loader."""
        fit, epoch, usual = trainer.fit_loop, trainer.fit_loop.epoch_loop, CombinedLoader.__iter__

        def iterate(loader: CombinedLoader) -> Iterator[Any]:
            is_training = loader is internals.training_loader(trainer)
            return self._open(trainer, lambda: usual(loader)) if is_training else usual(loader)

        for patch in [
            replaced(CombinedLoader, "__iter__", iterate),
            replaced(fit, "on_advance_start", functools.partial(self._begin_epoch, fit.on_advance_start)),
            replaced(epoch, "reset", functools.partial(self._reset, trainer, epoch.reset)),
            followed(epoch.val_loop, "run", lambda: self._after_validation(trainer)),
            followed(epoch, "on_advance_end", lambda: self._after_batch(trainer)),
            followed(fit, "on_advance_end", lambda: self._after_epoch(trainer)),
        ]:
            self._patches.enter_context(patch)

    def _open(self, trainer: Trainer, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        if not self._has_opened:
            self._has_opened = True
            self._fit.open_data()
        if _keeps_its_place(trainer):
            return start()
        if self._restarts and trainer.current_epoch:  # Lightning asks again once the epoch's hooks have run.
            with rng.preserved():
                start()
            return iter(())
        loaders, skip = internals.training_loader(trainer).flattened, self._fit.saved.pop("taken", 0)
        return self._fit.passes.open(start, loaders, trainer.current_epoch, skip)

    def _begin_epoch(self, usual: Callable[[], None]) -> None:
        self._fit.restore_random_state()
        usual()

    def _reset(self, trainer: Trainer, usual: Callable[[], None]) -> None:
        """A resume within an epoch keeps the epoch's counters. Nothing else is left of the restart."""
        restarts, self._restarts, again = self._restarts, False, not _keeps_its_place(trainer)
        if not restarts:
            usual()
            return
        if not self._fit.saved["is_within_epoch"]:
            internals.forget_restart(trainer, opens_the_data_again=again)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch")
            usual()
        internals.forget_restart(trainer, opens_the_data_again=again)

    def _after_epoch(self, trainer: Trainer) -> None:
        due = self._is_due or (self._every_epochs and trainer.current_epoch % self._every_epochs == 0)
        if self._has_news or (self._saved != trainer.global_step and (due or _is_ending(trainer))):
            self._save(trainer)

    def _after_validation(self, trainer: Trainer) -> None:
        """The module's own hook, which may swap the training weights back or log, comes after all callbacks."""
        if self._validating:
            logs = dict(trainer.callback_metrics)
            self._scores = single_numbers({k: v for k, v in logs.items() if v is not self._logged.get(k)})
            self._score_names |= set(self._scores)
            self._logged, self._validating, self._has_news = logs, False, True

    def _after_batch(self, trainer: Trainer) -> None:
        """An epoch's last batch waits for the epoch's end, whose hooks may add scores."""
        taken = trainer.fit_loop.epoch_loop.batch_progress.current.ready
        is_last = trainer.is_last_batch or taken == trainer.num_training_batches
        if not is_last and (self._has_news or self._is_due or _is_ending(trainer)):
            self._save(trainer, taken)

    def _forget(self) -> None:
        self._scores, self._has_news, self._is_due = {}, False, False
        self._witness.forget()

    def _epoch_scores(self, trainer: Trainer) -> dict[str, float]:
        """What was logged at the epoch's end. Unless the model was run since training, that is old news."""
        logs = single_numbers({k: v for k, v in trainer.callback_metrics.items() if _is_new(v, self._logged.get(k))})
        metric = self._fit.stages.metric
        if self._witness.seen is not None:
            return {k: v for k, v in logs.items() if k == metric or _sounds_like_a_score(k)}
        return {k: v for k, v in logs.items() if k == metric and not trainer.enable_validation}

    def _save(self, trainer: Trainer, taken: int = 0) -> None:
        """`taken` counts the batches of an epoch that is not over."""
        self._saved, self._has_news, self._is_due, module = trainer.global_step, False, False, trainer.lightning_module
        chosen = self._fit.keeper.choose(module, [Validation(self._witness.seen or {}, self._scores)])
        state = _respelt(_assemble(trainer), {wrapped: key for key, wrapped in wrapped_keys(module).items()})
        # What Lightning would resume from is stored only as far as "model" is something else.
        stored = weights_of(module) | chosen.weights
        ours = {
            "weights": {} if has_shards(module) else differing(state.get("state_dict", {}), stored),
            "parameters": [names_in(optimizer, module) for optimizer in trainer.optimizers],
        }
        # Hyperparameters may be any object, and resuming does not read them.
        rest = {key: value for key, value in state.items() if key != "state_dict" and "hyper_param" not in key}
        items = {"model": module, "lightning": State(**rest, **{_OURS: ours})}
        is_accumulating = taken % trainer.accumulate_grad_batches and not has_shards(module)
        parameters = enumerate(module.parameters() if is_accumulating else ())
        with standing_in(module, chosen.weights):
            self._fit.save(
                self._saved,
                chosen.scores,
                _validated(trainer),
                items,
                trainer.fit_loop.epoch_progress.current.ready,
                taken=taken,
                is_within_epoch=taken > 0,
                logs=single_numbers(trainer.callback_metrics),
                gradients={position: one.grad.cpu() for position, one in parameters if one.grad is not None},
            )


def _validated(trainer: Trainer) -> Validated:
    """`limit_val_batches` makes it other data."""
    loaders, limits = internals.validation_loaders(trainer), list[int | None]()
    is_limited = not (type(trainer.limit_val_batches) is float and trainer.limit_val_batches == 1)
    for loader, batches in zip(loaders, trainer.num_val_batches, strict=False):
        size = getattr(getattr(loader, "batch_sampler", None), "batch_size", 1)
        limits.append(int(batches) * size * trainer.world_size if is_limited else None)
    return loaders[: len(limits)], limits


def _keeps_its_place(trainer: Trainer) -> bool:
    """Lightning itself saves and restores such a loader."""
    return any(map(is_stateful, internals.training_loader(trainer).flattened))


class _Catcher(TorchCheckpointIO):
    """Keeps the checkpoint that Lightning assembles, instead of writing it. Only rank 0 is given one."""

    def __init__(self) -> None:
        super().__init__()
        self.state: dict[str, Any] = {}

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        self.state = checkpoint


def _assemble(trainer: Trainer) -> dict[str, Any]:
    caught, usual = _Catcher(), trainer.strategy.checkpoint_io
    trainer.strategy.checkpoint_io = caught
    try:
        with tempfile.TemporaryDirectory() as folder:  # In case the strategy writes after all.
            trainer.save_checkpoint(Path(folder, "never-written.ckpt"), weights_only=False)
    finally:
        trainer.strategy.checkpoint_io = usual
    if trainer.is_global_zero and not caught.state:
        raise _writes_by_itself(trainer)
    return caught.state


def _writes_by_itself(trainer: Trainer) -> InputError:
    return InputError(
        f"{type(trainer.strategy).__name__} writes checkpoints by itself, so keepbest would get neither the optimizer "
        'nor the place in the loop, and could not resume. Use strategy="ddp", or a recipe with strategy: fsdp.'
    )


def _respelt(state: dict[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    """A checkpoint with other keys for the module's weights."""
    names = [name for name in _MODULE_STATES if name in state and keys]
    return state | {name: {keys.get(key, key): value for key, value in state[name].items()} for name in names}


def _last_step(trainer: Trainer) -> float | None:
    """Under manual optimization, only the module knows how many steps a batch takes."""
    is_known = trainer.lightning_module.automatic_optimization
    return trainer.estimated_stepping_batches if is_known else trainer.max_steps


def _is_fitting(trainer: Trainer) -> bool:
    return trainer.state.fn == "fit" and not trainer.sanity_checking


def _is_ending(trainer: Trainer) -> bool:
    """Whether the step or the epoch that has just ended may be the last."""
    is_over = trainer.max_epochs is not None and 0 <= trainer.max_epochs <= trainer.current_epoch
    return trainer.should_stop or is_over or 0 <= trainer.max_steps <= trainer.global_step


def _is_new(value: Any, earlier: Any) -> bool:
    """Each look at a training log gives a new view of the same memory."""
    if isinstance(value, torch.Tensor) and isinstance(earlier, torch.Tensor):
        return value.data_ptr() != earlier.data_ptr()
    return value is not earlier


def _sounds_like_a_score(name: str) -> bool:
    return name.startswith("val") and not name.startswith("value")
