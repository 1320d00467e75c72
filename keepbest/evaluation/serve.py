"""Answering requests with a recipe's `predict_step`, and finding out from an example what it needs."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import torch

from keepbest.data.batches import as_array, as_arrays, to_device
from keepbest.data.collate import collate_and_keep, is_default, keeps_order
from keepbest.data.fields import Typing, field_of
from keepbest.distributed.parallel import scoring_mode
from keepbest.distributed.peers import Peers
from keepbest.recipe.base import Recipe
from keepbest.recipe.inspection import find_items, modules_of
from keepbest.state import rng
from keepbest.store.evaluations import Inputs, Serving
from keepbest.store.manifest import Field

_MOST_NUMBERS = 2**20
_MOST_TRIED_COLUMNS = 50


def is_frame(given: Any) -> bool:
    return hasattr(given, "to_dict") and hasattr(given, "columns")


def as_examples(given: Any, serving: Serving | None, trained: Mapping[str, Field]) -> list[Any]:
    """Rows of a table become dicts, and rows of an array 1-tuples. A list holds the examples themselves.

    Values get the types that JSON has lost: those that they were `trained` with, or else that an evaluation has seen.
    """
    needed, form = (serving.fields, serving.form) if serving else ({}, "dict" if trained else "tuple")
    typing = Typing({**needed, **trained} if form == "dict" else {})
    if is_frame(given) or isinstance(given, Mapping):
        columns = given.to_dict("list") if is_frame(given) else given
        is_text = len(columns) == 1 and all(isinstance(one, str) for one in next(iter(columns.values())))
        if form == "dict" or not (needed and is_text):
            return typing.rows(
                {key: cells if key in typing.fields else [*map(_stackable, cells)] for key, cells in columns.items()}
            )
        given = list(next(iter(columns.values())))
    examples: list[Any] = []
    name = next(iter(needed)) if len(needed) == 1 else ""
    for row in given:
        if isinstance(row, Mapping):
            examples.append(typing.row(row) if form == "dict" else row)
        elif isinstance(given, np.ndarray | torch.Tensor) or (len(needed) == 1 and isinstance(row, str)):
            value = (typing if name else Typing(needed)).row({name: row}).get(name)
            examples.append({name: value} if name else value if form == "bare" else (value,))
        else:
            examples.append(row)
    return examples


def answer(recipe: Recipe, examples: list[Any], device: torch.device) -> dict[str, Any]:
    with scoring_mode(modules_of(find_items(recipe)), Peers()):
        outputs = _in_order(recipe, examples, device)
    return outputs[0] if len(outputs) == 1 else {key: _joined([one[key] for one in outputs]) for key in outputs[0]}


def _in_order(recipe: Recipe, examples: list[Any], device: torch.device) -> list[dict[str, Any]]:
    """The output of one batch whose rows are in the order of the examples, or else an output for each example."""

    def predict(batch: Any) -> dict[str, Any]:
        return _plain(recipe.predict_step(to_device(batch, device)))

    if len(examples) == 1 or is_default(recipe.collate):
        return [predict(recipe.collate(examples))]
    generators = rng.OwnGenerators()
    batch, kept = collate_and_keep(recipe.collate, generators, examples)
    before = rng.get_states(device)

    def output_for(positions: Sequence[int]) -> dict[str, Any]:
        with rng.preserved(device):
            rng.set_states(before, device)
            return predict(kept.collate(recipe.collate, generators, positions))

    if keeps_order(output := predict(batch), len(examples), output_for):
        return [output]
    return [predict(recipe.collate([example])) for example in examples]


def find_serving(recipe: Recipe, example: Any, device: torch.device) -> Inputs:
    """The least of an example that still gives its answer after a trip through JSON. Empty if nothing does."""

    def tried(form: Any, parts: Mapping[str, Any]) -> Inputs | None:
        with contextlib.suppress(Exception):
            serving = Serving(form=form, fields={name: field_of(value) for name, value in parts.items()})
            plain = {name: _as_json(value) for name, value in parts.items()}
            rng.seed_all(0, device)
            found = answer(
                recipe, as_examples([plain] if form == "dict" else np.array([plain[""]]), serving, {}), device
            )
            said = {str(key): _as_json(value[0]) for key, value in found.items()}
            if parts and said == {str(key): _as_json(value[0]) for key, value in expected.items()}:
                return Inputs(serving=serving, example=plain, answer=said)
        return None

    with rng.preserved(device):
        try:
            rng.seed_all(0, device)
            expected = answer(recipe, [example], device)
        except Exception:  # It has no `predict_step`, or one for other input than a split's.
            return Inputs()
        if not isinstance(example, Mapping):
            is_tuple = isinstance(example, tuple | list) and len(example) > 0
            return (is_tuple and tried("tuple", {"": example[0]})) or tried("bare", {"": example}) or Inputs()
        needed = {name: value for name, value in example.items() if value is not None}
        for name in list(needed)[:_MOST_TRIED_COLUMNS]:
            if _is_unused(recipe, needed, name, device):
                del needed[name]
        return tried("dict", needed) or Inputs()


def _is_unused(recipe: Recipe, row: Mapping[str, Any], name: str, device: torch.device) -> bool:
    try:
        answer(recipe, [{key: value for key, value in row.items() if key != name}], device)
    except Exception:
        return False
    return name not in ("attention_mask", "token_type_ids")  # One example alone does without them.


def _as_json(value: Any) -> Any:
    value = as_array(value) if isinstance(value, torch.Tensor) else value
    if np.size(value) > _MOST_NUMBERS:
        raise ValueError("too large for an example")
    return json.loads(json.dumps(value, default=_as_plain, allow_nan=False))


def _as_plain(value: Any) -> Any:
    if isinstance(value, Decimal | np.datetime64):
        return str(value)
    return value.isoformat() if hasattr(value, "isoformat") else value.tolist()


def _stackable(cell: Any) -> Any:
    """A list of numbers as an array, which the default collate stacks where it would transpose a list."""
    array = np.array(cell) if isinstance(cell, list) else None
    return array if array is not None and array.dtype.kind in "biuf" else cell


def _plain(output: Any) -> dict[str, Any]:
    named = output if isinstance(output, Mapping) else {"prediction": output}
    return {key: as_arrays(value) for key, value in named.items()}


def _joined(parts: list[Any]) -> Any:
    regular = all(isinstance(part, np.ndarray) for part in parts) and len({part.shape[1:] for part in parts}) == 1
    return np.concatenate(parts) if regular else [row for part in parts for row in part]
