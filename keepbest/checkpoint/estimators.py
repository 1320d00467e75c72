"""A scikit-learn estimator's state as plain data. Only scikit-learn's own classes are ever made from that data.

Whatever else an estimator holds, such as a function of the user's, is not stored, and is taken from the live estimator.
"""

import importlib
import sys
from collections import defaultdict
from typing import Any

import numpy as np

from keepbest.errors import InputError

_KIND = "keepbest-kind"
_PLAIN = (type(None), bool, int, float, str, bytes, range, np.number, np.bool_, np.datetime64)


def is_estimator(value: object) -> bool:
    base = sys.modules.get("sklearn.base")
    return base is not None and issubclass(type(value), base.BaseEstimator) and _is_sklearns(type(value))


def estimator_state(estimator: Any, foreign: list[Any] | None = None) -> dict[str, Any]:
    """`foreign` is given whatever the estimator holds that is not scikit-learn's."""
    foreign = [] if foreign is None else foreign
    return {name: _encoded(value, foreign) for name, value in vars(estimator).items()}


def load_estimator(estimator: Any, state: dict[str, Any]) -> None:
    foreign: list[Any] = []
    _encoded(dict(vars(estimator)), foreign)
    attributes = {name: _decoded(value, foreign) for name, value in state.items()}
    vars(estimator).clear()
    vars(estimator).update(attributes)


def estimator_from(module: str, name: str, state: dict[str, Any]) -> Any:
    load_estimator(estimator := object.__new__(_maker(module, name)), state)
    return estimator


def _is_sklearns(kind: Any) -> bool:
    return str(getattr(kind, "__module__", "")).startswith("sklearn.")


def _is_maker(value: Any, name: str) -> bool:
    """Whether this is a class of scikit-learn's, or the function by which a compiled one is made blank."""
    return _is_sklearns(value) and (isinstance(value, type) or name.startswith(("__pyx_unpickle", "newObj")))


def _name_of(value: Any) -> str:
    return str(getattr(value, "__qualname__", type(value).__qualname__))


def _encoded(value: Any, foreign: list[Any]) -> Any:
    def tagged(kind: str, *parts: Any) -> dict[str, Any]:
        return {_KIND: kind, "parts": _encoded(list(parts), foreign)}

    kind, sparse = type(value), sys.modules.get("scipy.sparse")
    if isinstance(value, _PLAIN):
        return str(value) if isinstance(value, str) else value
    if kind in (list, tuple, set, frozenset):
        return kind(_encoded(inner, foreign) for inner in value)
    if kind in (dict, defaultdict):
        return {_encoded(key, foreign): _encoded(inner, foreign) for key, inner in value.items()}
    if isinstance(value, np.ma.MaskedArray):
        return tagged("masked", value.data, np.ma.getmaskarray(value))
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return tagged("objects", value.shape, *value.flat)
    if isinstance(value, np.ndarray) and np.isfortran(value):  # Its order decides the last bits of a product.
        return tagged("transposed", value.T)
    if isinstance(value, np.ndarray):
        is_records = bool(value.dtype.names)
        return (
            tagged("records", value.dtype, value.shape, *(value[n] for n in value.dtype.names)) if is_records else value
        )
    if isinstance(value, np.dtype):
        return tagged("dtype", np.lib.format.dtype_to_descr(value))
    if isinstance(value, type) and (value in (int, float, bool, str, object) or issubclass(value, np.generic)):
        return tagged("type", np.dtype(value).str)
    if isinstance(value, slice):
        return tagged("slice", value.start, value.stop, value.step)
    if isinstance(value, np.random.RandomState):
        return tagged("random state", value.get_state())
    if isinstance(value, np.random.Generator) and isinstance(value.bit_generator, np.random.PCG64):
        return tagged("generator", value.bit_generator.state)
    if sparse is not None and sparse.issparse(value):
        rows = value.tocsr()
        return tagged("sparse", kind.__name__, rows.shape, rows.data, rows.indices, rows.indptr)
    if _is_maker(value, _name_of(value)):
        return tagged("maker", value.__module__, value.__name__)
    if _is_sklearns(kind):
        recipe: Any = value.__reduce_ex__(2)
        make, arguments, state, _, pairs = [*recipe, None, None, None][:5]
        is_blank = not _is_sklearns(make)  # Python's own way is to make the object without calling its class.
        return tagged("object", kind if is_blank else make, None if is_blank else arguments, state, list(pairs or ()))
    # A clone inside a fitted estimator has the same function as its original, or a copy of the same object.
    alike = [found for found in foreign if _name_of(found) == _name_of(value)]
    if not any(found is value for found in alike):
        foreign.append(value)
        alike.append(value)
    return tagged("foreign", _name_of(value), [found is value for found in alike].index(True))


def _decoded(value: Any, foreign: list[Any]) -> Any:
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(_decoded(inner, foreign) for inner in value)
    if not isinstance(value, dict):
        return value
    if _KIND not in value:
        return {key: _decoded(inner, foreign) for key, inner in value.items()}
    match value[_KIND], *_decoded(value["parts"], foreign):
        case "masked", data, mask:
            return np.ma.MaskedArray(data, mask)
        case "objects", shape, *entries:
            return np.fromiter(entries, object, len(entries)).reshape(shape)
        case "records", dtype, shape, *fields:
            records = np.zeros(shape, dtype)
            for name, field in zip(dtype.names, fields, strict=True):
                records[name] = field
            return records
        case "transposed", array:
            return array.T
        case "dtype", description:
            return np.lib.format.descr_to_dtype(description)
        case "type", code:
            return np.dtype(code).type
        case "slice", *bounds:
            return slice(*bounds)
        case "random state", state:
            (legacy := np.random.RandomState()).set_state(state)
            return legacy
        case "generator", state:
            (generator := np.random.default_rng()).bit_generator.state = state
            return generator
        case "sparse", name, shape, *arrays:
            sparse = importlib.import_module("scipy.sparse")
            return (sparse.csr_matrix if name.endswith("matrix") else sparse.csr_array)(tuple(arrays), shape).asformat(
                name[:3]
            )
        case "maker", str(module), str(name):
            return _maker(module, name)
        case "object", make, arguments, state, pairs if _is_sklearns(make):
            made = make.__new__(make) if arguments is None else make(*arguments)
            if state is not None:
                made.__setstate__(state) if hasattr(made, "__setstate__") else vars(made).update(state)
            for key, inner in pairs:
                made[key] = inner
            return made
        case "foreign", name, number if number < len(alike := [one for one in foreign if _name_of(one) == name]):
            return alike[number]
    raise InputError(
        f"A saved scikit-learn estimator holds {value['parts'][0]!r:.60}, which is not scikit-learn's and which the "
        "live estimator lacks. Fit the estimator in setup, or keep what it has learnt in a keepbest.State."
    )


def _maker(module: str, name: str) -> Any:
    try:
        found = getattr(importlib.import_module(module), name) if module.startswith("sklearn.") else None
    except (ImportError, AttributeError):
        found = None
    if _is_maker(found, name):
        return found
    raise InputError(f"This scikit-learn has no class {module}.{name}. Install the version that saved the checkpoint.")
