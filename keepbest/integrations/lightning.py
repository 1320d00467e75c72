"""For PyTorch Lightning."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from keepbest.errors import InputError
from keepbest.tensors.items import State
from keepbest.writing import RunWriter


class KeepbestCallback(Checkpoint):
    """Takes `ModelCheckpoint`'s place. The item "model" is the LightningModule, and scores are its `val*` logs."""

    def __init__(self, run: RunWriter, *, every_steps: int | None = None, every_epochs: int | None = None) -> None:
        if every_steps and every_epochs:
            raise InputError("Give every_steps or every_epochs, not both.")
        self._run, self._every_steps, self._every_epochs = run, every_steps, every_epochs or int(not every_steps)
        self._seen = self._saved = self._scored = 0  # Steps.

    @contextlib.contextmanager
    def resuming(self) -> Iterator[str | None]:
        """A temporary file for `trainer.fit(ckpt_path=...)`; None for a new run."""
        checkpoint = self._run.latest()
        if checkpoint is None:
            yield None
            return
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "resume.ckpt")
            torch.save(checkpoint.state_dict("lightning") | {"state_dict": checkpoint.state_dict("model")}, file)
            yield str(file)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seen = self._saved = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        before, self._seen = self._seen, trainer.global_step
        if _crossed(before, self._seen, getattr(trainer, "log_every_n_steps", 50)):
            self._run.log(self._seen, {k: v for k, v in trainer.callback_metrics.items() if not k.startswith("val")})
        if self._every_steps and _crossed(before, self._seen, self._every_steps):
            self._save(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._scored = trainer.global_step
            if self._every_steps and self._saved == self._scored:  # Saved a moment ago, before it had scores.
                self._save(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._every_epochs and (trainer.current_epoch + 1) % self._every_epochs == 0:
            self._save(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._saved != trainer.global_step:
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        self._saved, caught, usual = trainer.global_step, _Catcher(), trainer.strategy.checkpoint_io
        trainer.strategy.checkpoint_io = caught
        try:
            trainer.save_checkpoint("never-written.ckpt", weights_only=False)
        finally:
            trainer.strategy.checkpoint_io = usual
        # Hyperparameters may be any object, and resuming does not read them.
        rest = {key: value for key, value in caught.state.items() if key != "state_dict" and "hyper_param" not in key}
        scores = {
            k: v for k, v in trainer.callback_metrics.items() if k.startswith("val") and self._scored == self._saved
        }
        epoch = trainer.fit_loop.epoch_progress.current.ready
        self._run.save(self._saved, scores, epoch=epoch, model=trainer.lightning_module, lightning=State(**rest))


class _Catcher(TorchCheckpointIO):
    """Keeps the checkpoint that Lightning assembles, instead of writing it. Only rank 0 is given one."""

    def __init__(self) -> None:
        super().__init__()
        self.state: dict[str, Any] = {}

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        self.state = checkpoint


def _crossed(before: int, now: int, every: int) -> bool:
    """With several optimizers, a batch moves the step by more than one."""
    return every > 0 and now // every > before // every
