"""A recipe made of a training function, which is run again under the run's seed, up to where it would train.

So the model is built and the splits are cut by the very calls that did so in training.
"""

import importlib
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from pydantic import ConfigDict

from keepbest.config import params
from keepbest.data.collate import Uncombined
from keepbest.data.fetching import is_stream
from keepbest.errors import InputError
from keepbest.evaluation.restore import Task
from keepbest.integrations import loaders
from keepbest.integrations.own_loop.run_writer import Scoring, under
from keepbest.integrations.patches import replaced
from keepbest.integrations.scorers.base import Framework, Reached, per_example
from keepbest.integrations.stages import record_of
from keepbest.recipe.base import Recipe, Run
from keepbest.recipe.importing import UsersCode
from keepbest.recipe.inspection import call_function, load_recipe
from keepbest.state import rng
from keepbest.store import resolution
from keepbest.store.runs import FIT_ITEM

_WIDEST_INPUT = 2  # Dimensions of a metric's input that is kept for each example, so that the metric has an interval.


def load_scorer(code: UsersCode, needs: Iterable[str] = (), task: Task | None = None) -> type[Recipe]:
    """The recipe that the code names, or one made of its function. That can be set up only with a `task`."""
    if isinstance(function := code.value, type) or not callable(function):
        return load_recipe(code, needs)
    fields = {"_function": staticmethod(function), "_task": task, "__module__": function.__module__}
    return type(code.bundle.code.name, (_Scorer,), fields)


def scorer_for(code: UsersCode, task: Task) -> type[Recipe]:
    return load_scorer(code, task=task)


class _Scorer(Recipe):
    class Params(params.Params):
        model_config = ConfigDict(extra="allow")

    _function: Callable[..., Any]
    _task: Task
    collate = Uncombined

    def setup(self, run: Run) -> None:
        self.script = _Script(type(self).__name__, self._function, self.params.model_dump(), self._task, run)
        self.model = run.prepare(self.script.model)

    def dataset(self, split: str) -> Any:
        return self.script.open(split)

    def fingerprint(self, split: str) -> str | None:
        return None if self.script.fingerprint is None else f"{self.script.fingerprint} {split}"

    def metrics(self, split: str) -> Mapping[str, Any]:
        return self.script.metrics()

    def eval_step(self, batch: Uncombined) -> Mapping[str, Any]:
        return self.script.score(batch.examples)


class _Script:
    """Apart from the recipe, so that snapshots of that do not go through the trainer and all of its data."""

    def __init__(self, name: str, function: Callable[..., Any], given: Mapping[str, Any], task: Task, run: Run) -> None:
        self._name, self._device, self._accepts_state = name, run.device, task.accepts_state
        self._checkpoint = checkpoint = resolution.follow(task.checkpoint)
        if FIT_ITEM not in checkpoint.manifest.items:
            raise InputError(
                f"{checkpoint} has no record of a callback's fit, so a function cannot score it. Name a recipe that "
                "builds its model: recipe=file.py:ClassName."
            )
        self._record, scoring = record_of(checkpoint), Scoring(checkpoint, run.as_of)
        kind: type[Framework] = importlib.import_module(f"{__package__}.{self._record['framework']}").Scorer
        rng.seed_all(checkpoint.manifest.seed or 0, run.device)  # Again, since an import may draw.
        with under(scoring):
            reached = self._run_until(kind.entry, lambda: call_function(function, given, checkpoint.start.config))
        self._framework = kind(reached, scoring.test_data, len(self._record["ranks"]))
        self.model, self.fingerprint = self._framework.model, scoring.fingerprint
        self._dataset: Any = None
        self._metrics: dict[str, Any] | None = None
        self._kept = set[str]()  # The metrics whose inputs are kept for each example.

    def open(self, split: str) -> Any:
        if split not in ("val", "test"):
            raise InputError(f'A script is scored on "test" or "val", not on "{split}". Other splits need a recipe.')
        if (dataset := self._framework.open(for_test=split == "test")) is None:
            advice = " Give it to the callback, as in KeepbestCallback(run, test_data=...), or add split=val."
            raise InputError(f"{self._name} has no {split} data.{advice if split == 'test' else ''}")
        if not self._accepts_state:
            self._refuse_another_cut(dataset)
        self._dataset, self._metrics = dataset, None
        return dataset

    def metrics(self) -> Mapping[str, Any]:
        """Steps on the first examples show which there are, and what their inputs are like."""
        if self._metrics is None:
            dataset, framework = self._dataset, self._framework
            every = dataset if is_stream(dataset) else map(dataset.__getitem__, range(len(dataset)))
            first = list(itertools.islice(every, framework.batch_size))
            with torch.no_grad():
                self.model.eval()
                self._metrics = framework.metrics(framework.step(first, self._device).inputs)
                inputs = framework.step(first, self._device).inputs
            self._kept = {key for key in self._metrics if _are_per_example(inputs[key], len(first))}
        return self._metrics

    def score(self, batch: list[Any]) -> dict[str, Any]:
        step, size, metrics = self._framework.step, self._framework.batch_size, self.metrics()
        means, inputs = list[dict[str, np.ndarray]](), list[Mapping[str, Any]]()
        for examples in (batch[at : at + size] for at in range(0, len(batch), size)):
            results = step(examples, self._device)
            own = {key: mean for key, mean in results.means.items() if key not in metrics}
            alone = [step([one], self._device).means for one in examples] if own else []
            means.append(per_example(own, alone, len(examples)))
            inputs.append(results.inputs)
            for key in metrics.keys() - self._kept:
                metrics[key].update(*results.inputs[key])
        found: dict[str, Any] = {key: tuple(np.hstack([part[key] for part in means])) for key in means[0]}
        for key in self._kept:
            found[key] = tuple(map(torch.cat, zip(*(part[key] for part in inputs), strict=True)))
        return found

    def _run_until(self, entry: tuple[type, str], script: Callable[[], None]) -> Reached:
        signature = inspect.signature(getattr(*entry))

        def stop(trainer: Any, *args: Any, **kwargs: Any) -> None:
            raise Reached(trainer, signature.bind(trainer, *args, **kwargs).arguments)

        with replaced(*entry, stop):
            try:
                script()
            except Reached as reached:
                return reached.with_traceback(None)
        raise InputError(f"{self._name} returned without calling {entry[0].__name__}.{entry[1]}.")

    def _refuse_another_cut(self, scored: Any) -> None:
        """Either alone proves nothing: data has twins, and a new day's data makes another training split."""
        trained = set(self._record["marks"].view(np.uint64).tolist())
        shared = sum(not trained.isdisjoint(marks) for marks in loaders.sample_of([scored]).marks.values())
        if shared and loaders.sample_of(self._framework.training_data()).digest != self._record["training"]:
            raise InputError(
                f"{self._checkpoint.run} was trained on at least {shared} of these examples, and {self._name} does not "
                "give the training data that it gave then. So it has cut its splits otherwise. Cut them with a seed, "
                "and by each example's id where the data grows. Or add accept=state to score them all the same."
            )


def _are_per_example(inputs: tuple[Any, ...], size: int) -> bool:
    """Whole numbers alone, in two dimensions, are sequences, whose length may differ from batch to batch."""
    fit = all(torch.is_tensor(one) and 1 <= one.ndim <= _WIDEST_INPUT and len(one) == size for one in inputs)
    return fit and any(one.shape[1:] in ((), (1,)) or one.is_floating_point() for one in inputs)
