"""For the Hugging Face `Trainer`."""

import contextlib
import inspect
import json
import math
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from keepbest.checkpoint.items import State
from keepbest.distributed.wrappers import without_wrappers
from keepbest.errors import InputError, listing
from keepbest.integrations.exporter.export import write_weights
from keepbest.integrations.importer.files import load_safely
from keepbest.integrations.importer.sources import trainer_scores
from keepbest.integrations.own_loop.run_writer import RunWriter
from keepbest.integrations.patches import mend, replaced
from keepbest.integrations.scores import Scorekeeper, Validation, Witness, single_numbers
from keepbest.integrations.stages import Stages, StageSettings
from keepbest.integrations.weights import Tensors, standing_in, weights_of
from keepbest.internals.transformers import LOADS_WEIGHTS

_TRAINER_STATE = "trainer_state.json"


class KeepbestCallback(TrainerCallback):
    """Saves whenever the Trainer does, with the weights that it scored at that step. `eval_*` becomes `val_*`."""

    def __init__(self, run: RunWriter) -> None:
        self._run, self._stages = run, Stages.of(run)
        self._keeper, self._witness = Scorekeeper(self._stages), Witness()
        self._reports: list[tuple[Tensors, Mapping[str, Any]]] = []  # Of this step. Other callbacks may add to them.
        self._training = self._resumes = False
        self._optimizer: dict[str, Any] | None = None  # Of a checkpoint that is being loaded.

    @contextlib.contextmanager
    def resuming(self) -> Iterator[str | None]:
        """A temporary folder for `trainer.train(resume_from_checkpoint=...)`; None for a new run."""
        self._resumes = True
        with self._stages.offering() as checkpoint, tempfile.TemporaryDirectory() as folder:
            if checkpoint is None:
                yield None
                return
            small = checkpoint.state_dict("trainer")
            weights = checkpoint.state_dict("model") | small.pop("weights", {})
            write_weights(weights, Path(folder, "model.safetensors"))
            Path(folder, _TRAINER_STATE).write_text(json.dumps(small["progress"]))
            states = {f"{name}.pt": checkpoint.state_dict(name) for name in ("optimizer", "scheduler")}
            for name, state in (states | small["files"]).items():
                torch.save(state, Path(folder, Path(name).name))
            keys, usual = set(weights), getattr(Trainer, LOADS_WEIGHTS)
            del weights, states, state

            def load(trainer: Any, path: str, model: Any = None) -> Any:
                """The Trainer passes over keys that do not fit, as those of a compiled part do not."""
                if Path(path) != Path(folder):
                    return usual(trainer, path, model)
                _refuse_own_layout(trainer.args)
                self._stages.resume(small.get("stages"), _plan(trainer.args))
                with without_wrappers(trainer.model if model is None else model) as plain:
                    if missing := [k for k, p in plain.named_parameters() if p.requires_grad and k not in keys]:
                        raise InputError(f"{checkpoint.uri} lacks {listing(missing, 5)}. Build the model as it was.")
                    usual(trainer, path, plain)
                self._optimizer = torch.load(Path(folder, "optimizer.pt"), mmap=True, weights_only=True)

            with replaced(Trainer, LOADS_WEIGHTS, load):
                yield folder

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._resumes:
            _refuse_own_layout(args)
        self._stages.begin(state.global_step, _plan(args))
        self._run._writer.note_frozen(kwargs["model"])
        if (stored := self._optimizer) is not None:
            names = [name for group in stored["param_groups"] for name in group["params"]]
            mend(kwargs["optimizer"], kwargs["model"], stored, names)
        self._training, self._optimizer = True, None
        self._forget()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._forget()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_evaluate:
            self._witness.watch(kwargs["model"], _is_evaluating)

    on_epoch_end = on_step_end

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._training:
            self._witness.look(kwargs["model"])

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any) -> None:
        if self._training:
            self._witness.watch(kwargs["model"], _is_evaluating)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any) -> None:
        if not self._training:
            return
        if not _poses_as_validation():
            self._witness.look(kwargs["model"])
            self._reports.append((self._witness.seen or {}, metrics or {}))
        self._witness.watch(kwargs["model"], _is_evaluating)  # Several evaluation sets report one after another.

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        numbers = {name: value for name, value in single_numbers(logs or {}).items() if name != "epoch"}
        if "loss" in numbers:
            self._run.log(state.global_step + self._stages.offset, numbers)
        elif self._reports and self._witness.seen is None:  # A score that was worked out after the evaluation.
            late = {k: v for k, v in numbers.items() if k.startswith("eval_") or k == self._stages.metric}
            if not _poses_as_validation():
                self._reports.append((self._reports[-1][0], late))

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.world_size > 1:
            torch.distributed.barrier()  # Each rank has just written its random state. The Trainer calls this on all.
        folder, model = Path(args.output_dir, f"checkpoint-{state.global_step}"), kwargs["model"]
        small = [*folder.glob("rng_state*.pth"), *folder.glob("scaler.pt")]
        progress = json.loads((folder / _TRAINER_STATE).read_text()) if state.is_world_process_zero else {}
        validations = [Validation(weights, self._scores(report)) for weights, report in self._reports]
        scores, scored = self._keeper.choose(model, validations)
        trainer = State(
            progress=progress | {"best_model_checkpoint": None},  # That folder will be gone by the time of a resume.
            files={p.name: load_safely(p) for p in small},
            weights={key: tensor.detach() for key, tensor in weights_of(model).items() if key in scored},
            stages=self._stages.state(),
        )
        items = {"model": model, "optimizer": kwargs["optimizer"], "scheduler": kwargs["lr_scheduler"]}
        items |= {"tokenizer": kwargs["processing_class"]} if kwargs.get("processing_class") is not None else {}
        epoch = None if state.epoch is None else math.ceil(round(state.epoch, 6))
        with standing_in(model, scored):
            self._run.save(state.global_step + self._stages.offset, scores, epoch=epoch, trainer=trainer, **items)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._training = False
        self._forget()
        self._keeper.finish()

    def _forget(self) -> None:
        self._reports = []
        self._witness.forget()

    def _scores(self, report: Mapping[str, Any]) -> dict[str, float]:
        numbers = single_numbers(report)
        return trainer_scores(numbers, "") | {k: v for k, v in numbers.items() if k == self._stages.metric}


def _refuse_own_layout(args: Any) -> None:
    for name in ("FSDP", "DeepSpeed"):
        if getattr(args, name.lower(), None) or os.environ.get(f"ACCELERATE_USE_{name.upper()}", "").lower() == "true":
            raise InputError(
                f"Under {name} the Trainer resumes only from files in a layout of its own, so keepbest cannot resume "
                "this run. Use DDP, or a recipe with strategy: fsdp. To save scored weights only, leave out resuming()."
            )


def _plan(args: Any) -> StageSettings:
    return {"epochs": args.num_train_epochs, "steps": args.max_steps, "lr": args.learning_rate}


def _callers() -> Iterator[FrameType]:
    """The Trainer tells its callbacks neither who asked for an evaluation, nor on which data."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_evaluating() -> bool:
    return any(frame.f_code.co_name == "evaluation_loop" for frame in _callers())


def _poses_as_validation() -> bool:
    """Whether a callback has had other data scored, under the names that the Trainer gives to its own data's scores."""
    call = None
    for frame in _callers():
        if frame.f_code.co_name == "evaluate" and isinstance(frame.f_locals.get("self"), Trainer):
            call = frame.f_locals
        elif call is not None and frame.f_code.co_name == "call_event":
            own, data = call["self"].eval_dataset, call.get("eval_dataset")
            if own is None or data is None or data is own:
                return False
            given = _by_prefix(own[data] if isinstance(data, str) else data, call.get("metric_key_prefix", "eval"))
            return any(_by_prefix(own, "eval").get(prefix, one) is not one for prefix, one in given.items())
    return False


def _by_prefix(data: Any, prefix: str) -> dict[str, Any]:
    return {f"{prefix}_{name}": one for name, one in data.items()} if isinstance(data, dict) else {prefix: data}
