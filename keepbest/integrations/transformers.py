"""For the Hugging Face `Trainer`."""

import contextlib
import dataclasses
import functools
import inspect
import json
import math
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import has_length

from keepbest.checkpoint.items import State
from keepbest.checkpoint.loading import restore
from keepbest.distributed.wrappers import without_wrappers
from keepbest.errors import InputError, listing
from keepbest.integrations.exporter.export import write_weights
from keepbest.integrations.fit import Fit, settings_of
from keepbest.integrations.importer.sources import trainer_scores
from keepbest.integrations.own_loop.run_writer import RunWriter
from keepbest.integrations.patches import followed, mend, replaced
from keepbest.integrations.scores import Validation, Witness, single_numbers
from keepbest.integrations.weights import Tensors, standing_in, weights_of
from keepbest.internals.transformers import ENDS_A_STEP, LOADS_THE_BEST, LOADS_WEIGHTS
from keepbest.store.runs import StoredCheckpoint, read_run

_TRAINER_STATE = "trainer_state.json"


@dataclasses.dataclass
class _Offer:
    checkpoint: StoredCheckpoint
    folder: Path
    keys: set[str]


class KeepbestCallback(TrainerCallback):
    """Saves after each evaluation, and whenever the Trainer does. `eval_*` becomes `val_*`."""

    def __init__(self, run: RunWriter, *, stage: int | None = None, test_data: Any = None) -> None:
        self._run, self._fit, self._witness = run, Fit(run, "transformers", stage, test_data), Witness()
        self._trainer: Any = None  # While it trains.
        self._offer: _Offer | None = None
        self._resumes = self._is_due = self._is_scoring = False
        self._calls: list[tuple[Any, str]] = []  # The data and the prefix of each call of `evaluate` under way.
        self._reports: list[tuple[Tensors, Mapping[str, Any], Any]] = []  # Of this step. Callbacks may add to them.
        self._optimizer: dict[str, Any] | None = None  # Of a checkpoint that is being loaded.
        self._batches: Iterator[Any] | None = None  # Of this epoch, from its first step on.
        self._taken = self._saved = 0
        usual = Trainer.train

        def train(trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
            """No callback is given its Trainer."""
            is_ours = self in trainer.callback_handler.callbacks
            with self._following(trainer) if is_ours else contextlib.nullcontext():
                return usual(trainer, *args, **kwargs)

        run._patches.enter_context(replaced(Trainer, "train", train))
        run._patches.callback(self._witness.forget)  # Its hook is global, and a fit may fail while it is there.

    @property
    def is_done(self) -> bool:
        """Whether the run has gone on to a later stage than this callback's."""
        return self._fit.is_done

    @contextlib.contextmanager
    def resuming(self) -> Iterator[str | None]:
        """A temporary folder for `trainer.train(resume_from_checkpoint=...)`; None for a new run or stage."""
        self._resumes = True
        with self._fit.stages.offering(self._fit.stage) as checkpoint, tempfile.TemporaryDirectory() as folder:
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
            self._offer = _Offer(checkpoint._stored, Path(folder), set(weights))
            del weights, states, state
            yield folder

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._resumes:
            _refuse_own_layout(args)
        if (trainer := self._trainer) is None:
            raise InputError("This Trainer's train never calls that of transformers.Trainer, which keepbest follows.")
        self._fit.open_data()
        data = [] if trainer.train_dataset is None else [trainer.train_dataset]
        self._fit.begin(state.global_step, settings_of([kwargs["optimizer"]]), data, args.device)
        self._fit.watch(lambda: trainer.state.global_step, [kwargs["optimizer"]], state.max_steps)
        self._run._writer.note_frozen(kwargs["model"])
        if (stored := self._optimizer) is not None:
            names = [name for group in stored["param_groups"] for name in group["params"]]
            mend(kwargs["optimizer"], kwargs["model"], stored, names)
        for callback, attributes in zip(_with_state(trainer), self._fit.saved.get("callbacks", ()), strict=False):
            vars(callback).update(attributes.get(type(callback).__name__, {}))
        if self._fit.saved and self._offer and args.load_best_model_at_end and state.best_global_step:
            self._best(state.best_global_step)
            state.best_model_checkpoint = str(self._offer.folder)  # The Trainer loads nothing unless this is a folder.
        self._optimizer, self._saved = None, state.global_step
        self._forget()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._batches = None
        if not self._place():
            self._fit.restore_random_state()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._forget()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_evaluate:
            self._watch(kwargs["model"])

    on_epoch_end = on_step_end

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._trainer is not None:
            self._witness.look(kwargs["model"])

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any) -> None:
        if self._trainer is not None:
            self._watch(kwargs["model"])

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any) -> None:
        if self._trainer is None:
            return
        if not self._poses_as_validation():
            self._witness.look(kwargs["model"])
            self._reports.append((self._witness.seen or {}, metrics or {}, self._calls[-1][0] if self._calls else None))
            self._is_due = True
        self._watch(kwargs["model"])  # Several evaluation sets report one after another.

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        numbers = {name: value for name, value in single_numbers(logs or {}).items() if name != "epoch"}
        if "loss" in numbers:
            self._run.log(state.global_step + self._fit.stages.offset, numbers)
        elif self._reports and self._witness.seen is None and not self._poses_as_validation():
            # A score that was worked out after the evaluation.
            late = {k: v for k, v in numbers.items() if k.startswith("eval_") or k == self._fit.stages.metric}
            self._reports.append((self._reports[-1][0], late, self._reports[-1][2]))

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._is_due |= self._saved != state.global_step

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._fit.restore_random_state()  # For a later stage, where this one had nothing left to do.
        self._forget()
        self._fit.keeper.finish()

    @contextlib.contextmanager
    def _following(self, trainer: Any) -> Iterator[None]:
        """Each of these takes the place of one of the Trainer's methods, which it is given first."""
        methods: dict[str, Any] = {
            LOADS_WEIGHTS: self._load,
            LOADS_THE_BEST: self._load_the_best,
            "get_batch_samples": self._fetch,
            "evaluate": self._evaluate,
            "evaluation_loop": self._score,
        }
        self._trainer, self._fit.saved = trainer, {}
        with contextlib.ExitStack() as patches:
            patches.callback(setattr, self, "_trainer", None)
            patches.enter_context(followed(trainer, ENDS_A_STEP, self._end_step))
            for name, method in methods.items():
                patches.enter_context(replaced(trainer, name, functools.partial(method, getattr(trainer, name))))
            yield

    def _load(self, usual: Any, path: str, model: Any = None) -> None:
        """The Trainer passes over keys that do not fit, as those of a compiled part do not."""
        if (offer := self._offer) is None or Path(path) != offer.folder:
            usual(path, model)
            return
        _refuse_own_layout(self._trainer.args)
        self._fit.resume(offer.checkpoint)
        with without_wrappers(self._trainer.model if model is None else model) as plain:
            if missing := [key for key, p in plain.named_parameters() if p.requires_grad and key not in offer.keys]:
                raise InputError(f"{offer.checkpoint.uri} lacks {listing(missing, 5)}. Build the model as it was.")
            usual(path, plain)
        self._optimizer = torch.load(offer.folder / "optimizer.pt", mmap=True, weights_only=True)

    def _load_the_best(self, usual: Any) -> None:
        """After a resume, a local folder of that name may be gone, or be another run's."""
        if not self._fit.saved:
            usual()
            return
        self._run._writer.wait()
        self._trainer.accelerator.wait_for_everyone()
        restore(self._best(self._trainer.state.best_global_step), {"model": self._trainer.model})

    def _best(self, step: int) -> StoredCheckpoint:
        run, step = read_run(self._run._writer.folder), step + self._fit.stages.offset
        if not (found := [one for one in (run.checkpoints if run else ()) if one.saved.step == step]):
            raise InputError(
                f"load_best_model_at_end needs step {step}, which the run no longer has. Turn that off, and load "
                "the run's @best."
            )
        return found[-1]

    def _place(self) -> int:
        """The batches to pass over, as a resume begins within an epoch."""
        taken, loader = self._fit.saved.get("taken", 0), self._trainer.callback_handler.train_dataloader
        return 0 if self._trainer.args.ignore_data_skip or (has_length(loader) and taken >= len(loader)) else int(taken)

    def _fetch(self, usual: Any, own: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        if (state := self._trainer.state).global_step >= state.max_steps:  # It would take a step before it looked.
            self._trainer.control.should_training_stop = True
            return [], None
        if self._batches is None:
            self._batches = self._open_epoch(own)
            self._fit.restore_random_state()
        batches, *rest = usual(self._batches, *args, **kwargs)
        self._taken += len(batches)
        return batches, *rest

    def _open_epoch(self, own: Iterator[Any]) -> Iterator[Any]:
        """The Trainer's `own` iterator skips batches without reading them, which is exact only if they draw nothing."""
        passes, saved, loader = self._fit.passes, self._fit.saved, self._trainer.callback_handler.train_dataloader
        self._taken = skip = self._place()
        if saved and "passes" not in saved:  # Before format 3, only the Trainer knew the place.
            steps = self._trainer.args.gradient_accumulation_steps
            per_epoch = math.ceil(len(loader) / steps) if has_length(loader) else self._trainer.state.max_steps
            passes.epoch, done = divmod(self._trainer.state.global_step, per_epoch)
            self._taken, saved["passes"] = done * steps, {}
            return own
        saved.pop("taken", None)
        epoch, is_accelerates = passes.epoch + (not skip), hasattr(loader, "set_epoch")
        if skip > 1 and passes.only_shuffles and is_accelerates and has_length(loader):
            return passes.open(lambda: own, [loader], epoch, skipped=skip)
        if is_accelerates:
            loader.set_epoch(epoch)
        return passes.open(lambda: iter(loader), [loader], epoch, skip)

    def _evaluate(self, usual: Any, *args: Any, **kwargs: Any) -> Any:
        """The Trainer tells its callbacks neither who asked for an evaluation, nor on which data."""
        given = inspect.signature(usual).bind(*args, **kwargs).arguments | kwargs
        data, own = given.get("eval_dataset", args[0] if args else None), self._trainer.eval_dataset
        data = own if data is None else own[data] if isinstance(data, str) else data
        self._calls.append((data, given.get("metric_key_prefix", "eval")))
        try:
            return usual(*args, **kwargs)
        finally:
            self._calls.pop()

    def _score(self, usual: Any, *args: Any, **kwargs: Any) -> Any:
        self._is_scoring = True
        try:
            return usual(*args, **kwargs)
        finally:
            self._is_scoring = False

    def _poses_as_validation(self) -> bool:
        """Whether other data is being scored under the names that the Trainer gives to its own data's scores."""
        if not self._calls or (own := self._trainer.eval_dataset) is None:
            return False
        data, prefix = self._calls[-1]
        by_prefix = {f"eval_{name}": one for name, one in own.items()} if isinstance(own, dict) else {"eval": own}
        return by_prefix.get(prefix, data) is not data

    def _watch(self, model: Any) -> None:
        self._witness.watch(model, lambda: self._is_scoring)

    def _end_step(self) -> None:
        trainer = self._trainer
        if self._is_due or (trainer.control.should_training_stop and self._saved != trainer.state.global_step):
            self._save(trainer)

    def _save(self, trainer: Any) -> None:
        state, model, scaler = trainer.state, trainer.model, trainer.accelerator.scaler
        self._is_due, self._saved = False, state.global_step
        validations = [Validation(weights, self._scores(report), data) for weights, report, data in self._reports]
        chosen = self._fit.keeper.choose(model, validations)
        rest = State(
            # That folder will be gone by the time of a resume.
            progress=json.loads(json.dumps(dataclasses.asdict(state))) | {"best_model_checkpoint": None},
            files={} if scaler is None else {"scaler.pt": scaler.state_dict()},
            weights={key: tensor.detach() for key, tensor in weights_of(model).items() if key in chosen.weights},
        )
        items = {"model": model, "optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler, "trainer": rest}
        items |= {} if trainer.processing_class is None else {"tokenizer": trainer.processing_class}
        if trainer.args.load_best_model_at_end and state.best_global_step:
            self._run._writer.keep(state.best_global_step + self._fit.stages.offset)
        with standing_in(model, chosen.weights):
            self._fit.save(
                state.global_step,
                chosen.scores,
                None if chosen.data is None else ([chosen.data], [None]),
                items,
                None if state.epoch is None else math.ceil(round(state.epoch, 6)),
                taken=self._taken,
                callbacks=[{type(one).__name__: one.state()["attributes"]} for one in _with_state(trainer)],
            )

    def _forget(self) -> None:
        self._reports, self._is_due = [], False
        self._witness.forget()

    def _scores(self, report: Mapping[str, Any]) -> dict[str, float]:
        numbers = single_numbers(report)
        return trainer_scores(numbers, "") | {k: v for k, v in numbers.items() if k == self._fit.stages.metric}


def _with_state(trainer: Any) -> list[Any]:
    """Such as early stopping, whose count the Trainer brings back only if asked to."""
    return [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, ExportableState)]


def _refuse_own_layout(args: Any) -> None:
    for name in ("FSDP", "DeepSpeed"):
        if getattr(args, name.lower(), None) or os.environ.get(f"ACCELERATE_USE_{name.upper()}", "").lower() == "true":
            raise InputError(
                f"Under {name} the Trainer resumes only from files in a layout of its own, so keepbest cannot resume "
                "this run. Use DDP, or a recipe with strategy: fsdp. To save scored weights only, leave out resuming()."
            )
