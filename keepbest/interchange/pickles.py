"""Reading `torch.save` files without running anything in them."""

import argparse
import collections
import contextlib
import pickle
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from keepbest.errors import InputError, listing
from keepbest.interchange.archives import check_archive
from keepbest.interchange.expansion import check_expansion, expanded_size
from keepbest.internals.numpy import pickled_names


def load_safely(file: Path) -> Any:
    """With torch's restricted unpickler, which is allowed NumPy's arrays and a few plain containers too."""
    if file.stat().st_size == 0:
        raise InputError(f"{file} is empty. Whatever wrote it did not finish.")
    try:
        check_archive(file)
        with torch.serialization.safe_globals(_harmless()), warnings.catch_warnings(action="ignore"):
            value = torch.load(file, map_location="cpu", weights_only=True)
        check_expansion(file, expanded_size(value, file))
        return value
    except (InputError, PermissionError):
        raise
    except pickle.UnpicklingError as error:
        if objects := _unsafe_objects(file, error):
            raise InputError(
                f"{file} holds pickled objects ({listing(objects, 5)}), and loading those could run any code. "
                "If you trust it, load it yourself and save only its state_dict."
            ) from None
        problem = "it is not a file that torch.save wrote"
    except Exception as error:  # A truncated or foreign file can make an unpickler raise anything.
        problem = f"it is cut short, or not a file that torch.save wrote ({str(error).partition('. ')[0][:150]})"
    raise InputError(f"Cannot read {file}: {problem}.")


def _unsafe_objects(file: Path, error: Exception) -> list[str]:
    with contextlib.suppress(Exception), torch.serialization.safe_globals(_harmless()):
        if found := torch.serialization.get_unsafe_globals_in_checkpoint(file):
            return sorted(found)
    return re.findall(r"GLOBAL ([\w.]+)", str(error))[:1]


def _harmless() -> list[Any]:
    makers: list[Any] = [np.ndarray(0).__reduce__()[0], np.float64().__reduce__()[0]]
    renamed = [(maker, name) for maker in makers for name in pickled_names(maker)]
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}
    return [np.ndarray, np.dtype, *renamed, *dtypes, argparse.Namespace, collections.defaultdict, type(Path())]
