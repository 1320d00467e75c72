"""Checking a recipe, building it, and finding its items."""

import inspect
import json
import sys
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any

import torch
from torch import nn

from keepbest.checkpoint.digest import outline
from keepbest.checkpoint.items import is_item
from keepbest.config.params import Params, available, revealed
from keepbest.distributed.wrappers import parameter_names
from keepbest.errors import InputError
from keepbest.recipe.base import Recipe, Run
from keepbest.recipe.context import WorkerContext
from keepbest.recipe.importing import UsersCode
from keepbest.recipe.tracebacks import users_code
from keepbest.state.attributes import is_metric
from keepbest.state.datasets import is_read_as_stream
from keepbest.system import secrets


def load_recipe(code: UsersCode, needs: Iterable[str] = ()) -> type[Recipe]:
    recipe, bundle = code.value, code.bundle
    name = bundle.code.name
    if not (isinstance(recipe, type) and issubclass(recipe, Recipe)):
        fix = "Name it under function" if inspect.isfunction(recipe) else f"Declare it as class {name}(keepbest.Recipe)"
        raise InputError(f"{bundle.code} is not a recipe. {fix}.")
    if not (isinstance(recipe.Params, type) and issubclass(recipe.Params, Params)):
        raise InputError(f"{name}.Params must be declared as: class Params(keepbest.Params).")
    alternatives = {"dataset": "ray_dataset", "train_step": "fit"}
    missing = [m for m in ("setup", *needs) if not (overrides(recipe, m) or overrides(recipe, alternatives.get(m, m)))]
    if missing:
        raise InputError(f"{name} has no {' or '.join(missing)} method, which this job needs. Add it to {bundle.code}.")
    return recipe


def check_function(code: UsersCode, *, has_params: bool) -> None:
    function, bundle = code.value, code.bundle
    if isinstance(function, type) or not callable(function):
        raise InputError(f"{bundle.code} is not a function. If it is a recipe, name it under recipe.")
    if not (_takes(function, {}) or (_takes(function) and not has_params)):
        raise InputError(f"{bundle.code} must take one argument, the parameters: def {bundle.code.name}(params).")


def call_function(function: Callable[..., Any], params: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    """A script's own `main` may take nothing. If it parses a command line, that must not be keepbest's."""
    sizes = {key: value for key in ("epochs", "steps", "batch_size") if (value := config.get(key))}
    words, sys.argv = sys.argv, [getattr(inspect.getmodule(function), "__file__", None) or ""]
    try:
        function(*[{**params, **sizes}] * _takes(function, {}))
    finally:
        sys.argv = words


def _takes(function: Callable[..., Any], *arguments: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    return True


def overrides(recipe: type[Recipe], method: str) -> bool:
    return any(method in vars(base) for base in recipe.__mro__ if base is not Recipe)


def uses_ray_data(recipe: type[Recipe] | None) -> bool:
    return recipe is not None and overrides(recipe, "ray_dataset")


def build(
    recipe: type[Recipe], params: Mapping[str, Any], run: Run | None = None, *, is_served: bool = False
) -> Recipe:
    instance = recipe()
    instance.params = (available if is_served else revealed)(recipe.Params, params)
    if run is not None:
        instance.run = run
    return instance


def take_snapshot(recipe: type[Recipe], params: Mapping[str, Any], as_of: datetime | None) -> Any:
    with users_code(f"{recipe.__name__}.snapshot()"):
        snapshot = build(recipe, params, Run(WorkerContext(), as_of=as_of)).snapshot()
    try:
        # Its names are not searched, since a snapshot is full of keys and tokens that only name data.
        return secrets.hide(json.loads(json.dumps(snapshot, allow_nan=False)), "snapshot", by_name=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"{recipe.__name__}.snapshot() must return plain JSON values: {error}.") from None


def check_items(recipe: Recipe) -> dict[str, Any]:
    """`find_items`, which refuses a recipe that holds weights or an optimizer outside its items."""
    items = find_items(recipe)
    modules = {id(inner) for item in modules_of(items) for inner in item.modules()}
    known = modules | {id(item) for item in items.values()} | set(parameter_names(items))
    for name, value in vars(recipe).items():
        if name not in items and (hidden := _hidden(value, known)) is not None:
            kind = type(hidden).__name__
            how = "Put it in a module" if isinstance(hidden, nn.Parameter) else "Make it an attribute of its own"
            raise InputError(
                f"self.{name} holds a {kind} that would not be saved with the checkpoint. "
                f"{how}, or use nn.ModuleList, nn.ModuleDict or nn.ParameterList."
            )
    refuse_stray_parameters(items)
    return items


def refuse_stray_parameters(items: Mapping[str, Any]) -> None:
    known = parameter_names(items)
    for name, item in items.items():
        groups = item.param_groups if isinstance(item, torch.optim.Optimizer) else []
        if any(id(parameter) not in known for group in groups for parameter in group["params"]):
            raise InputError(
                f"self.{name} trains a parameter that belongs to no module of the recipe, so it would not be saved. "
                "Keep the module as an attribute, and build the optimizer from what run.prepare returns."
            )


def find_items(recipe: Recipe) -> dict[str, Any]:
    """The attributes that are saved under their names."""
    found = {name: value for name, value in vars(recipe).items() if is_item(value)}
    return {name: value for name, value in found.items() if not (is_metric(value) or is_read_as_stream(value))}


def modules_of(items: Mapping[str, Any]) -> list[nn.Module]:
    return [item for item in items.values() if isinstance(item, nn.Module)]


def weights_of(items: Mapping[str, Any]) -> dict[str, nn.Module]:
    """The modules that have any state. A loss function, say, has none."""
    return {name: item for name, item in items.items() if isinstance(item, nn.Module) and item.state_dict()}


def _hidden(value: Any, known: set[int]) -> object | None:
    """Weights, or an optimizer, that plain containers hold and that no item does."""
    for found in outline(value).objects:
        has_weights = (
            isinstance(found, nn.Module) and not is_metric(found) and id(found) not in known and found.state_dict()
        )
        if has_weights or (isinstance(found, nn.Parameter | torch.optim.Optimizer) and id(found) not in known):
            return found  # type: ignore[no-any-return]
    return None
