"""A stored peft model in peft's own layout. Its base comes along unless the one it names is known to be the same."""

import importlib.util
import json
import logging
import re
import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from keepbest.errors import InputError, listing
from keepbest.integrations.exporter.pretrained import skeleton, tied_once
from keepbest.recipe.side_files import ADAPTER_CONFIG, ADAPTERS, CONFIG

log = logging.getLogger(__name__)

Weights = dict[str, torch.Tensor]
Layout = tuple[dict[str, Weights], dict[str, bytes]]  # Files of weights and other files, by their paths.

_PREFIX = "base_model.model."
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_INCIDENTAL = re.compile(r"_.*|use_cache|dtype|transformers_version|architectures|(bos|eos)_token_id")


def in_peft_layout(state: Weights, files: Mapping[str, bytes], folder: Path, what: str) -> Layout:
    """The active adapter is at the top, and any other in a folder of its name. `folder` is where they will be."""
    record = json.loads(files[ADAPTERS])
    files = {name: data for name, data in files.items() if name != ADAPTERS}
    if not record["wrapped"]:
        state = {_PREFIX + key: tensor for key, tensor in state.items()}
    base = skeleton(files[CONFIG]) if CONFIG in files else None
    if CONFIG in files and (len(record["active"]) != 1 or record["merged"]):
        raise InputError(
            f"{what} was stored with {'its adapter merged' if record['merged'] else 'several adapters active'}, which "
            "peft's layout cannot express. Build the model as in training, and use keepbest.load_checkpoint."
        )
    if base is None:
        return _of_own_model(state, record, what)
    if importlib.util.find_spec("peft") is None:
        raise InputError(f"{what} is a peft model. Install peft to export it.")
    import peft

    [active] = record["active"]
    settings = record["configs"][active]
    if hasattr(base.config, "quantization_config"):
        return _of_own_model(state, record, what)
    # peft wraps modules in place, so the base's weights can be found again where they were.
    places = {key: (base.get_submodule(key.rpartition(".")[0]), key.rpartition(".")[2]) for key in base.state_dict()}
    model = _rebuilt(base, record, state, what)
    own = {key: getattr(owner, name) for key, (owner, name) in places.items()}
    peft_keys = {id(tensor): key for key, tensor in model.state_dict(keep_vars=True).items()}
    in_use = {k: v for k, v in own.items() if id(v) in peft_keys and ".original_module." not in peft_keys[id(v)]}
    source = settings.get("base_model_name_or_path") or ""
    original = _original(base, source, settings.get("revision"))
    changed = {} if original is None else _changed(in_use, original.state_dict())
    is_prompt = model.active_peft_config.is_prompt_learning

    weights: dict[str, Weights] = {}
    written: dict[str, bytes] = {}
    if original is None or changed or _settings(original) != _settings(base):
        place = "base/" if is_prompt else ""  # from_pretrained takes a base and a prompt from no one folder.
        weights[f"{place}model.safetensors"] = tied_once(base, {key: tensor.detach() for key, tensor in own.items()})
        written = {place + name: data for name, data in files.items()}
        why = "is not on this machine" if original is None else "is not what the adapter was trained with"
        log.info("The base model is written too, since %s.", f"{source} {why}" if source else "it has no name")
        source = str(folder / place)
    elif Path(source).exists():
        source = str(Path(source).absolute())
    for name, config in record["configs"].items():
        place = "" if name == active else f"{name}/"
        adapter = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
        # Transformers looks for DoRA's magnitudes under a longer name than peft gives them. peft takes either.
        adapter |= {f"{key}.weight": tensor for key, tensor in adapter.items() if key.endswith("magnitude_vector")}
        # With these, the adapter is also right on top of the base as it was before training.
        extra = {} if is_prompt else {peft_keys[id(tensor)]: tensor for tensor in changed.values()}
        weights[place + _ADAPTER_WEIGHTS] = {key: tensor.detach() for key, tensor in (extra | adapter).items()}
        facts: dict[str, Any] = {"base_model_name_or_path": source}
        if config.get("task_type") is None:
            facts["auto_mapping"] = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        written[place + ADAPTER_CONFIG] = _config_file(config | facts)
    return weights, written


def merged(state: Weights, files: Mapping[str, bytes], what: str) -> tuple[Weights, dict[str, bytes]]:
    """A plain Transformers model, with the active adapters folded into its weights."""
    record = json.loads(files[ADAPTERS])
    files = {name: data for name, data in files.items() if name != ADAPTERS}
    base = skeleton(files[CONFIG]) if CONFIG in files else None
    if base is None or hasattr(base.config, "quantization_config"):
        raise InputError(
            f"{what} has a base that is quantized, or no model of the Transformers library, so it cannot be built "
            "here. Build it as in training, fill it with keepbest.load_checkpoint, and call its merge_and_unload."
        )
    if importlib.util.find_spec("peft") is None:
        raise InputError(f"{what} is a peft model. Install peft to export it.")
    # Merging works in place, and must not reach a weight that is tied to the one it changes.
    uses = Counter(tensor.data_ptr() for tensor in state.values())
    state = {key: tensor.clone() if uses[tensor.data_ptr()] > 1 else tensor for key, tensor in state.items()}
    model = _rebuilt(base, record, state if record["wrapped"] else {_PREFIX + k: v for k, v in state.items()}, what)
    try:
        with warnings.catch_warnings(action="ignore"):  # Of the weights that were untied above.
            plain = model.unload() if record["merged"] else model.merge_and_unload(adapter_names=record["active"])
    except (AttributeError, ValueError, TypeError, RuntimeError) as error:
        kind = record["configs"][record["active"][0]]["peft_type"]
        raise InputError(f"peft cannot merge the {kind} adapter of {what}. Export it without --merge.") from error
    ends = [plain.get_input_embeddings(), plain.get_output_embeddings()]
    if None not in ends and not torch.equal(*(end.weight for end in ends)):
        files[CONFIG] = json.dumps(json.loads(files[CONFIG]) | {"tie_word_embeddings": False}, indent=2).encode()
    return dict(plain.state_dict()), files


def _rebuilt(base: Any, record: Mapping[str, Any], state: Weights, what: str) -> Any:
    import peft

    configs = {name: peft.PeftConfig.from_peft_type(**_plainly_started(c)) for name, c in record["configs"].items()}
    active = record["active"][0]
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
        model: Any = peft.get_peft_model(base, configs.pop(active), active)
        for name, config in configs.items():
            model.add_adapter(name, config)
    live = model.state_dict()
    if misfits := [k for k in live | state if k not in live or k not in state or live[k].shape != state[k].shape]:
        raise InputError(
            f"{what} differs from what its config and its adapter's describe, in {listing(misfits, 5)}, so "
            "from_pretrained could not load it. Build the model as in training, and use keepbest.load_checkpoint."
        )
    model.load_state_dict(state, assign=True)
    return model


def _plainly_started(config: Mapping[str, Any]) -> dict[str, Any]:
    """Some ways to start an adapter, such as PiSSA, change the base or fetch a tokenizer, and would do so again."""
    plain = dict(config)
    if isinstance(plain.get("init_lora_weights"), str):
        plain["init_lora_weights"] = True
    if "prompt_tuning_init" in plain:
        plain |= {"prompt_tuning_init": "RANDOM", "tokenizer_kwargs": None}
    return plain


def _config_file(config: Mapping[str, Any]) -> bytes:
    return json.dumps(_plainly_started(config) | {"inference_mode": True}, indent=2).encode()


def _original(base: Any, source: str, revision: str | None) -> Any:
    """The model that an adapter names, if this machine has it. Weights that it lacks are random."""
    from huggingface_hub import try_to_load_from_cache

    try:
        # Given a name, from_pretrained asks the hub about it even with local_files_only.
        local = Path(source, CONFIG)
        config = str(local) if source and local.is_file() else try_to_load_from_cache(source, CONFIG, revision=revision)
        if not isinstance(config, str):
            return None
        with torch.random.fork_rng([]):
            torch.default_generator.seed()  # Or they might come out as they did for training.
            return type(base).from_pretrained(Path(config).parent, local_files_only=True, dtype="auto")
    except (OSError, ValueError, RuntimeError):
        return None


def _changed(weights: Weights, original: Weights) -> Weights:
    """To load a base in another dtype is no change."""
    return {k: v for k, v in weights.items() if k not in original or not torch.equal(original[k].to(v.dtype), v)}


def _settings(model: Any) -> dict[str, Any]:
    """A model that generates is told of padding by its mask, and any other by its config."""
    ignored = {"pad_token_id"} if model.can_generate() else set()
    return {k: v for k, v in model.config.to_dict().items() if k not in ignored and not _INCIDENTAL.fullmatch(k)}


def _of_own_model(state: Weights, record: Mapping[str, Any], what: str) -> Layout:
    """A base that cannot be built here is written whole, under its own keys. LoRA's weights are told by their names."""
    whole = state if record["wrapped"] else {key.removeprefix(_PREFIX): tensor for key, tensor in state.items()}
    weights: dict[str, Weights] = {"model.safetensors": whole}
    name = next(iter(record["active"]), "")
    config = record["configs"].get(name, {})
    is_plain = config.get("peft_type") == "LORA" and not config.get("trainable_token_indices")
    if not is_plain or len(record["active"]) > 1 or record["merged"]:
        log.info("%s is written whole, for load_state_dict: its adapter cannot be told from its base here.", what)
        return weights, {}
    mark = re.compile(rf"(\.lora_\w+|\.modules_to_save)\.{re.escape(name)}(?=\.|$)")
    adapter = {k: v for k, v in state.items() if mark.search(k) or (config["bias"] != "none" and k.endswith("bias"))}
    weights[_ADAPTER_WEIGHTS] = {
        re.sub(r"\.modules_to_save|(?<=magnitude_vector)\.weight", "", mark.sub(r"\1", key)): tensor
        for key, tensor in adapter.items()
    }
    log.info(
        "The base of %s cannot be compared here with any other, so its adapter names none. Build that base as in "
        "training, for PeftModel.from_pretrained(base, folder). model.safetensors holds both, for load_state_dict.",
        what,
    )
    return weights, {ADAPTER_CONFIG: _config_file(config | {"base_model_name_or_path": None})}
