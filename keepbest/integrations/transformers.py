"""For the Hugging Face `Trainer`."""

import contextlib
import json
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from keepbest.interchange.exporting import write_weights
from keepbest.interchange.pickles import load_safely
from keepbest.interchange.sources import trainer_scores
from keepbest.tensors.items import State
from keepbest.writing import RunWriter

_TRAINER_STATE = "trainer_state.json"


class KeepbestCallback(TrainerCallback):
    """Saves whenever the Trainer does. Its `eval_*` scores of that step become `val_*`."""

    def __init__(self, run: RunWriter) -> None:
        self._run = run
        self._scores: tuple[int, dict[str, float]] = (-1, {})

    @contextlib.contextmanager
    def resuming(self) -> Iterator[str | None]:
        """A temporary folder for `trainer.train(resume_from_checkpoint=...)`; None for a new run."""
        checkpoint = self._run.latest()
        if checkpoint is None:
            yield None
            return
        with tempfile.TemporaryDirectory() as folder:
            write_weights(checkpoint.state_dict("model"), Path(folder, "model.safetensors"))
            small = checkpoint.state_dict("trainer")
            Path(folder, _TRAINER_STATE).write_text(json.dumps(small["progress"]))
            states = {f"{name}.pt": checkpoint.state_dict(name) for name in ("optimizer", "scheduler")}
            for name, state in (states | small["files"]).items():
                torch.save(state, Path(folder, Path(name).name))
            yield folder

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if "loss" in (logs or {}):
            numbers = {
                name: value for name, value in logs.items() if isinstance(value, int | float) and name != "epoch"
            }
            self._run.log(state.global_step, numbers)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any) -> None:
        step, earlier = self._scores  # Several evaluation sets report one after another.
        self._scores = (state.global_step, (earlier if step == state.global_step else {}) | trainer_scores(metrics))

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.world_size > 1:
            torch.distributed.barrier()  # Each rank has just written its random state. The Trainer calls this on all.
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        small = [*folder.glob("rng_state*.pth"), *folder.glob("scaler.pt")]
        progress = json.loads((folder / _TRAINER_STATE).read_text()) if state.is_world_process_zero else {}
        # That folder will be gone by the time of a resume.
        trainer = State(
            progress=progress | {"best_model_checkpoint": None}, files={p.name: load_safely(p) for p in small}
        )
        items = {"model": kwargs["model"], "optimizer": kwargs["optimizer"], "scheduler": kwargs["lr_scheduler"]}
        items |= {"tokenizer": kwargs["processing_class"]} if kwargs.get("processing_class") is not None else {}
        step, scores = self._scores
        epoch = None if state.epoch is None else math.ceil(round(state.epoch, 6))
        self._run.save(
            state.global_step, scores if step == state.global_step else None, epoch=epoch, trainer=trainer, **items
        )
