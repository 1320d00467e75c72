"""A recipe's module as ONNX, traced on what its own step gives it, and checked in onnxruntime on other batches."""

import contextlib
import importlib.util
import inspect
import io
import logging
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from keepbest.data.batches import as_array, copies_of
from keepbest.data.splits import Split
from keepbest.distributed.parallel import scoring_mode
from keepbest.distributed.peers import Peers
from keepbest.errors import InputError, did_you_mean, listing, shortened
from keepbest.internals.torch import flattened_nesting, inside_compiled, nested_again
from keepbest.recipe.inspection import find_items, overrides, weights_of

_BATCHES = (3, 8, 1)  # The first is traced. The exporter would take a size of 1 for a constant.
_TOLERANCE = 1e-3  # As a share of an output's greatest value.


@dataclass(frozen=True)
class _Call:
    arguments: dict[str, Any]
    outputs: dict[str, torch.Tensor]

    @property
    def inputs(self) -> dict[str, torch.Tensor]:
        return _tensors(self.arguments, "")


class _Flat(nn.Module):
    """Takes and gives only tensors. Any other argument stays as it was in the traced call."""

    def __init__(self, module: nn.Module, call: _Call) -> None:
        super().__init__()
        self.module, self._call = module, call

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given, (leaves, shape) = iter(tensors), flattened_nesting(self._call.arguments)
        arguments = nested_again([next(given) if torch.is_tensor(leaf) else leaf for leaf in leaves], shape)
        bound = inspect.BoundArguments(inspect.signature(self.module.forward), arguments)
        return tuple(_tensors(self.module(*bound.args, **bound.kwargs), "output").values())


def require_exporter() -> None:
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not importlib.util.find_spec(name)]:
        raise InputError(f"--format onnx needs {listing(missing)}. Install keepbest with its onnx extra.")


def write_onnx(split: Split, item: str | None, file: Path) -> None:
    modules = weights_of(find_items(split.recipe))
    name = item or ("model" if "model" in modules or len(modules) > 1 else next(iter(modules)))
    if name not in modules:
        raise InputError(
            f'There is no module "{name}".{did_you_mean(name, modules)} Choose --item from {listing(modules)}.'
        )
    module = modules[name] if (inner := inside_compiled(modules[name])) is None else inner
    calls = list(_calls(split, name, module))
    traced = calls[0]
    sizes = [dict.fromkeys(range(tensor.ndim), torch.export.Dim.AUTO) for tensor in traced.inputs.values()]
    try:
        with _quiet(), scoring_mode([module], Peers()):
            program = torch.onnx.export(
                _Flat(module, traced).eval(),
                tuple(traced.inputs.values()),
                input_names=list(traced.inputs),
                output_names=list(traced.outputs),
                dynamic_shapes=(tuple(sizes),),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = shortened(str(error.__cause__ or error).strip().partition("\n")[0], 400)
        raise InputError(
            f'torch cannot export "{name}" as ONNX: {cause}\n--format mlflow runs the recipe itself.'
        ) from None
    assert program is not None
    program.save(file)
    if problem := _difference(file, calls):
        raise InputError(f'The ONNX model of "{name}" {problem}, so nothing was exported. Use --format mlflow.')


def _calls(split: Split, name: str, module: nn.Module) -> Iterator[_Call]:
    """The module's largest call in each step. A decoder's first has sizes of 0 or 1."""
    recipe, found = split.recipe, list[_Call]()
    step = recipe.predict_step if overrides(type(recipe), "predict_step") else recipe.eval_step
    waiting: list[dict[str, Any]] = []

    def before(_: nn.Module, args: Any, kwargs: Any) -> None:
        given = inspect.signature(module.forward).bind(*args, **kwargs).arguments
        waiting.append(copies_of(dict(given)))

    def after(_: nn.Module, args: Any, output: Any) -> None:
        found.append(_Call(waiting.pop(), copies_of(_tensors(output, "output"))))

    for size in _BATCHES:
        with module.register_forward_pre_hook(before, with_kwargs=True), module.register_forward_hook(after):
            list(split.run(step, first=size))
        call = max(found, key=lambda one: sum(map(torch.numel, one.inputs.values())), default=None)
        if not (call and call.inputs and call.outputs):
            raise InputError(
                f'{step.__name__} never calls "{name}" itself with tensors, and so shows nothing to trace. Choose '
                "another module with --item, or use --format mlflow."
            )
        yield call
        found.clear()


def _difference(file: Path, calls: list[_Call]) -> str | None:
    import onnxruntime

    try:
        session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        for call in calls:
            answers = session.run(None, {one.name: as_array(call.inputs[one.name]) for one in session.get_inputs()})
            for answer, (name, output) in zip(answers, call.outputs.items(), strict=True):
                ours = as_array(output)
                room = _TOLERANCE * np.abs(ours[np.isfinite(ours)]).max(initial=0) if ours.dtype.kind == "f" else 0
                if answer.shape != ours.shape or not np.allclose(answer, ours, 0, room, equal_nan=True):
                    shapes = listing(list(tensor.shape) for tensor in call.inputs.values())
                    return f'gives another "{name}" than the module does, for inputs of the shapes {shapes}'
    except Exception as error:  # onnxruntime's errors have no common class.
        return f"fails in onnxruntime ({shortened(' '.join(str(error).split()), 300)})"
    return None


def _tensors(value: Any, name: str) -> dict[str, torch.Tensor]:
    """By a name made of the keys and positions that lead to each."""
    if torch.is_tensor(value):
        return {name: value}
    if isinstance(value, Mapping):
        parts = [(key if name in ("", "output", "kwargs") else f"{name}_{key}", inner) for key, inner in value.items()]
    else:
        parts = [(f"{name}_{at}", inner) for at, inner in enumerate(value)] if isinstance(value, list | tuple) else []
    return {path: tensor for key, inner in parts for path, tensor in _tensors(inner, str(key)).items()}


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter prints whole graphs as it fails, and warns of libraries that it could have used."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)
