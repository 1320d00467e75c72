"""What the Transformers library makes of a config and a set of weights. A model's own code is never run."""

import copy
import functools
import importlib.util
import json
import logging
import tempfile
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import torch

from keepbest.errors import InputError, listing, shortened
from keepbest.integrations.importer.contents import same_tensor, without_prefixes
from keepbest.integrations.importer.documents import TransformersConfig
from keepbest.integrations.importer.files import is_beyond
from keepbest.recipe.side_files import CONFIG, LAYERS, layers_of

log = logging.getLogger(__name__)

UNUSED_SUFFIX = "-unused"  # An item with the weights of a file that its architecture has no place for.


def architecture(config: TransformersConfig) -> Any:
    """The library's class that a config names, if it has one."""
    if importlib.util.find_spec("transformers") is None:
        return None
    import transformers

    kind = getattr(transformers, (config.architectures or [""])[0], None)
    return kind if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel) else None


def skeleton(config: bytes) -> Any:
    """The model that a config describes, with no memory behind it. None if that takes code of its own."""
    if (kind := architecture(TransformersConfig.parse(config, CONFIG))) is None:
        return None
    with tempfile.TemporaryDirectory() as folder, torch.device("meta"):
        Path(folder, CONFIG).write_bytes(config)
        return kind(kind.config_class.from_pretrained(folder))


def as_the_library_loads(folder: Path, stored: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The architecture's state, and the weights that it has no use for. Files leave tied ones out, and rename some."""
    if importlib.util.find_spec("transformers") is None:
        raise InputError(f"{folder} is a Transformers model. Install transformers to import it.")
    from transformers.core_model_loading import revert_weight_conversion

    stored = without_prefixes(stored)
    if (kind := architecture(TransformersConfig.read(folder / CONFIG) or TransformersConfig())) is None:
        return stored, {}
    # The config's dtype may be narrower than the file's, which would round the weights.
    dtypes = {tensor.dtype for tensor in stored.values() if tensor.is_floating_point() and tensor.dtype.itemsize > 1}
    widest = functools.reduce(torch.promote_types, dtypes) if dtypes else "auto"
    try:
        config = kind.config_class.from_pretrained(folder, local_files_only=True)
        with torch.device("meta"):  # The library would fill in all that is missing before it said so.
            wanted = sum(parameter.numel() for parameter in kind(copy.deepcopy(config)).parameters())
        if is_beyond(wanted, sum(tensor.nbytes for tensor in stored.values() if isinstance(tensor, torch.Tensor))):
            raise ValueError(f"it describes {wanted:,} parameters, far more than there are")
        model, report = kind.from_pretrained(
            None, config=config, state_dict=dict(stored), dtype=widest, output_loading_info=True
        )
    except Exception as error:  # The library raises whatever a wrong setting happens to lead to.
        cause = shortened(" ".join(str(error).split()), 300)
        raise InputError(
            f"Transformers cannot make a {kind.__name__} of {folder / CONFIG} and the weights beside it "
            f"({type(error).__name__}: {cause}). Mend the config, or import the file of weights alone."
        ) from None
    if report["missing_keys"]:
        raise InputError(f"{folder} lacks weights of {kind.__name__}: {listing(sorted(report['missing_keys']), 5)}.")
    state, prefix = dict(model.state_dict()), f"{model.base_model_prefix}."
    known = {key.removeprefix(prefix) for key in (*state, *revert_weight_conversion(model, dict(state)))}
    narrow = {
        tensor.data_ptr(): tensor.to(stored[key].dtype)
        for key, tensor in state.items()
        if key in stored and stored[key].dtype in dtypes
    }
    used = {key: narrow.get(tensor.data_ptr(), tensor) if tensor.numel() else tensor for key, tensor in state.items()}
    return used, {key: tensor for key, tensor in stored.items() if key.removeprefix(prefix) not in known}


def for_from_pretrained(
    state: dict[str, Any], files: dict[str, bytes], unused: Container[str], what: str
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Tied weights come once. A model that its config no longer describes goes without it, and so cannot be opened."""
    config, layers = json.loads(files[CONFIG]), json.loads(files.get(LAYERS, "{}"))
    files = {name: data for name, data in files.items() if name != LAYERS}
    name = str((config.get("architectures") or [""])[0])
    if name.startswith("Peft") or any(".base_layer." in key for key in state):
        raise InputError(
            f"{what} is a peft model that was stored without its adapter's settings, so from_pretrained could not "
            "load it. Build the model as in training, fill it with keepbest.load_checkpoint(ref, model=model), and "
            "call its save_pretrained."
        )
    if "quantization_config" in config or (model := skeleton(files[CONFIG])) is None:
        return state, files
    if misfits := _misfits(model, {key: tensor for key, tensor in state.items() if key not in unused}, layers):
        log.info(
            "%s is no %s any more, in %s, so it is written without a config for from_pretrained. Build the model as in "
            "training, and give model.safetensors to its load_state_dict.",
            what,
            name,
            listing(misfits, 5),
        )
        return state, {name: data for name, data in files.items() if name != CONFIG}
    return tied_once(model, state), files


def tied_once(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Where training has untied two, the library finds both in the file, and leaves them apart."""
    repeats = {key for key, source in model.all_tied_weights_keys.items() if same_tensor(state[key], state[source])}
    return {key: tensor for key, tensor in state.items() if key not in repeats}


def _misfits(model: Any, state: Mapping[str, Any], layers: Mapping[str, str]) -> list[str]:
    """The library would fill what it misses with random numbers, and pass over the rest."""
    wanted, made = model.state_dict(), layers_of(model)
    shapes = [{key: getattr(value, "shape", None) for key, value in one.items()} for one in (wanted, state)]
    found = {key for key, _ in shapes[0].items() ^ shapes[1].items()}
    return sorted(found or {path for path, kind in made.items() if layers and layers.get(path) != kind})
