"""For PyTorch Lightning."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from keepbest.checkpoint.items import State
from keepbest.distributed.wrappers import wrapped_keys
from keepbest.errors import InputError
from keepbest.integrations.own_loop.run_writer import RunWriter
from keepbest.integrations.patches import mend, names_in, replaced
from keepbest.integrations.scores import Scorekeeper, Validation, Witness, single_numbers
from keepbest.integrations.stages import Stages, StageSettings
from keepbest.integrations.weights import Tensors, copy_of, differing, has_shards, standing_in, weights_of
from keepbest.internals.lightning import saves_in_shards

_OURS = "keepbest"  # An entry of our own in Lightning's checkpoint.
_MODULE_STATES = ("state_dict", "current_model_state")  # The second is WeightAveraging's.
_ONE_PROCESS_EACH = (
    "An open run cannot be copied into other processes, as ddp_spawn, ddp_fork and ddp_notebook would have it. "
    'Use strategy="ddp" in a script, where each rank calls open_run itself.'
)


class KeepbestCallback(Checkpoint):
    """Takes `ModelCheckpoint`'s place. The item "model" is the LightningModule, with the weights that were scored."""

    def __init__(self, run: RunWriter, *, every_steps: int | None = None, every_epochs: int | None = None) -> None:
        if every_steps and every_epochs:
            raise InputError("Give every_steps or every_epochs, not both.")
        self._run, self._every_steps, self._every_epochs = run, every_steps, every_epochs or int(not every_steps)
        self._stages = Stages.of(run)
        self._keeper, self._witness = Scorekeeper(self._stages), Witness()
        self._plan: StageSettings = {}
        self._seen = self._saved = 0  # Steps.
        self._logged: dict[str, Any] = {}  # Lightning keeps every log for good, so only a change shows a new one.
        self._scores: dict[str, float] = {}  # Since the last training batch.
        self._score_names: set[str] = set()
        self._validating = False  # From a validation's first batch to its end.
        self._trained: Tensors = {}  # The weights at the last epoch's end.
        self._optimizers: list[tuple[Any, Any]] = []  # Of a checkpoint that is being loaded: states and names.
        self._patches = contextlib.ExitStack()
        self._process = os.getpid()

    def __getstate__(self) -> NoReturn:
        raise InputError(_ONE_PROCESS_EACH)

    @contextlib.contextmanager
    def resuming(self) -> Iterator[str | None]:
        """A temporary file for `trainer.fit(ckpt_path=...)`; None for a new run."""
        with self._stages.offering() as checkpoint, tempfile.TemporaryDirectory() as folder:
            if checkpoint is None:
                yield None
                return
            state = checkpoint.state_dict("lightning")
            weights = checkpoint.state_dict("model") | state.setdefault(_OURS, {}).pop("weights", {})
            torch.save(state | {"state_dict": weights}, file := Path(folder, "resume.ckpt"))
            del state, weights
            yield str(file)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if os.getpid() != self._process and stage == "fit":
            raise InputError(_ONE_PROCESS_EACH)
        if stage == "fit" and saves_in_shards(trainer.strategy):
            raise _writes_by_itself(trainer)
        usual = trainer.strategy.load_checkpoint
        # Taken now, since StochasticWeightAveraging may add an epoch.
        self._plan = {"epochs": trainer.max_epochs, "steps": trainer.max_steps}

        def load(*args: Any, **kwargs: Any) -> dict[str, Any]:
            """By now the module has compiled its parts, and nothing has been loaded into it."""
            state = usual(*args, **kwargs)
            if (ours := state.pop(_OURS, None)) is None:
                return state
            if stage == "fit":
                self._stages.resume(ours.get("stages"), self._plan)
                states = state.get("optimizer_states", [])
                self._optimizers = list(zip(states, ours.get("parameters") or [None] * len(states), strict=True))
            return _respelt(state, wrapped_keys(pl_module))

        self._patches.close()
        self._patches.enter_context(replaced(trainer.strategy, "load_checkpoint", load))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._patches.close()
        self._forget()
        self._optimizers = []

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._patches.close()
        self._stages.begin(trainer.global_step, self._plan)
        self._run._writer.note_frozen(pl_module)
        for optimizer, (state, names) in zip(trainer.optimizers, self._optimizers, strict=False):
            mend(optimizer, pl_module, state, names)
        self._optimizers = []
        self._seen = self._saved = trainer.global_step

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        self._forget()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        before, self._seen = self._seen, trainer.global_step
        if _crossed(before, self._seen, getattr(trainer, "log_every_n_steps", 50)):
            logs = single_numbers(trainer.callback_metrics)
            curves = {k: v for k, v in logs.items() if k not in self._score_names and not _sounds_like_a_score(k)}
            self._run.log(self._seen + self._stages.offset, curves)
        if self._every_steps and _crossed(before, self._seen, self._every_steps):
            self._save(trainer)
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

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._validating:
            return
        usual = trainer.strategy.on_validation_end

        def after_every_hook() -> None:
            """The module's own hook, which may swap the training weights back, comes after all callbacks."""
            self._patches.close()
            usual()
            logs = dict(trainer.callback_metrics)
            self._scores = single_numbers({k: v for k, v in logs.items() if v is not self._logged.get(k)})
            self._score_names |= set(self._scores)
            self._logged, self._validating = logs, False
            if self._every_steps and self._saved == trainer.global_step:  # Saved a moment ago, before it had scores.
                self._save(trainer)

        self._patches.enter_context(replaced(trainer.strategy, "on_validation_end", after_every_hook))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._scores |= (late := self._epoch_scores(trainer))
        self._score_names |= {name for name in late if self._witness.seen is not None}
        if late:
            self._witness.look(pl_module)
        due = self._every_epochs and (trainer.current_epoch + 1) % self._every_epochs == 0
        if due or (self._saved == trainer.global_step and trainer.strategy.broadcast(bool(late))):
            self._save(trainer)
        elif self._saved != trainer.global_step and _is_ending(trainer) and not has_shards(pl_module):
            self._trained = copy_of(pl_module, self._witness.seen)  # In on_train_end, averages take their place.

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._saved != trainer.global_step:
            self._save(trainer)
        self._keeper.finish()

    def _forget(self) -> None:
        self._scores, self._trained = {}, {}
        self._witness.forget()

    def _epoch_scores(self, trainer: Trainer) -> dict[str, float]:
        """What was logged at the epoch's end. Unless the model was run since training, that is old news."""
        logs = single_numbers({k: v for k, v in trainer.callback_metrics.items() if _is_new(v, self._logged.get(k))})
        if self._witness.seen is not None:
            return {k: v for k, v in logs.items() if k == self._stages.metric or _sounds_like_a_score(k)}
        return {k: v for k, v in logs.items() if k == self._stages.metric and not trainer.enable_validation}

    def _save(self, trainer: Trainer) -> None:
        self._saved, module = trainer.global_step, trainer.lightning_module
        scores, scored = self._keeper.choose(module, [Validation(self._witness.seen or {}, self._scores)])
        with standing_in(module, self._trained):
            state = _respelt(_assemble(trainer), {wrapped: key for key, wrapped in wrapped_keys(module).items()})
        # What Lightning would resume from is stored only as far as "model" is something else.
        weights = {} if has_shards(module) else differing(state.get("state_dict", {}), weights_of(module) | scored)
        ours = {
            "weights": weights,
            "stages": self._stages.state(),
            "parameters": [names_in(optimizer, module) for optimizer in trainer.optimizers],
        }
        # Hyperparameters may be any object, and resuming does not read them.
        rest = {key: value for key, value in state.items() if key != "state_dict" and "hyper_param" not in key}
        step, epoch = self._saved + self._stages.offset, trainer.fit_loop.epoch_progress.current.ready
        with standing_in(module, scored):
            self._run.save(step, scores, epoch=epoch, model=module, lightning=State(**rest, **{_OURS: ours}))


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


def _is_fitting(trainer: Trainer) -> bool:
    return trainer.state.fn == "fit" and not trainer.sanity_checking


def _is_ending(trainer: Trainer) -> bool:
    """Whether this epoch or this step may be the last."""
    last_epoch = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
    return trainer.should_stop or last_epoch or 0 <= trainer.max_steps <= trainer.global_step


def _is_new(value: Any, earlier: Any) -> bool:
    """Each look at a training log gives a new view of the same memory."""
    if isinstance(value, torch.Tensor) and isinstance(earlier, torch.Tensor):
        return value.data_ptr() != earlier.data_ptr()
    return value is not earlier


def _sounds_like_a_score(name: str) -> bool:
    return name.startswith("val") and not name.startswith("value")


def _crossed(before: int, now: int, every: int) -> bool:
    """With several optimizers, a batch moves the step by more than one."""
    return every > 0 and now // every > before // every
