"""Finding the checkpoints in a file or folder that another tool wrote. Nothing here writes to it."""

import filecmp
import functools
import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from keepbest.checkpoint.items import Detached, Files
from keepbest.errors import InputError, listing
from keepbest.integrations.exporter.pretrained import UNUSED_SUFFIX, as_the_library_loads
from keepbest.integrations.importer import documents
from keepbest.integrations.importer.contents import (
    Contents,
    fits_a_float,
    free_name,
    interpret,
    is_weights,
    same_tensor,
)
from keepbest.integrations.importer.files import DamagedFileError, check_listed, read_weights, shards_of
from keepbest.recipe.side_files import ADAPTER_CONFIG, CONFIG, FILES_SUFFIX

log = logging.getLogger(__name__)

Reader = Callable[[], Contents]  # Checkpoints are read one at a time, to bound memory.

_WEIGHT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".tar", ".pkl")
_OTHER_FORMATS = (".h5", ".keras", ".msgpack", ".onnx", ".gguf", ".npz", ".npy", ".distcp")
_TRANSFORMERS_WEIGHTS = [  # In the order in which the library looks for them.
    name + index for name in ("model.safetensors", "pytorch_model.bin") for index in ("", ".index.json")
]
_FINAL_WEIGHTS = re.compile(r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)")
_NO_WEIGHTS = re.compile(r"rng_state.*\.pth|scheduler\.pt|scaler\.pt")
_NO_SCORES = re.compile(r"^train_|^(epoch|step|num_input_tokens_seen)$|_(runtime|per_second|preparation_time)$")
_RAY_BOOKKEEPING = re.compile(r"time_.*|timestamp|pid|training_iteration|iterations_since_restore")
_TRAINER_FILES = re.compile(r"trainer_state\.json|.*\.index\.json|.*_results\.json")


def find_checkpoints(source: Path) -> list[Reader]:
    """In the order in which they were saved."""
    if source.is_file():
        return [lambda: read_file(source)]
    if (source / "checkpoint_manager_snapshot.json").is_file():
        return _of_ray_run(source)
    if trials := [file.parent for file in (*source.glob("result.json"), *source.glob("*/result.json"))]:
        if len(trials) > 1:
            raise InputError(
                f"{source} holds several trials ({listing(t.name for t in trials)}). Import each by its folder."
            )
        return _of_older_ray_run(trials[0])
    if states := _accelerates_states(source):
        return [functools.partial(read_folder, folder) for folder in states]
    numbered = [path for path in source.glob("checkpoint-*") if path.name[11:].isdigit()]
    folders = sorted(numbered, key=lambda path: int(path.name[11:])) or [source]
    readers: list[Reader] = [functools.partial(read_folder, folder) for folder in folders]
    return readers + (_final_model(source, folders) if numbered else [])


def _accelerates_states(source: Path) -> list[Path]:
    """Each has a file of random states. Their folder may be a project's, which keeps them under checkpoints."""
    if _weight_files(source):
        return []
    found = (file.parent for place in ("*", "checkpoints/*") for file in source.glob(f"{place}/random_states_0.pkl"))
    return sorted(found, key=_natural)


def read_file(file: Path, name: str = "model") -> Contents:
    check_listed(file, value := read_weights(file))
    return _interpreted(value, name, file)


def _interpreted(value: Any, name: str, file: Path) -> Contents:
    try:
        return interpret(value, name, file.name)
    except (TypeError, ValueError, KeyError, AttributeError, OverflowError) as error:
        raise InputError(
            f"{file} has the keys of a checkpoint with values of another kind ({error!r:.200}). "
            "Load it yourself, and save only its state_dict."
        ) from None


def read_folder(folder: Path) -> Contents:
    found = _read_model(folder)
    for inner in _inner_folders(folder):  # A further adapter, say, or a head of sentence-transformers.
        if _weight_files(inner) and any((inner / name).is_file() for name in (CONFIG, ADAPTER_CONFIG)):
            stem = free_name("_".join(inner.relative_to(folder).parts), found.items)
            for name, item in _read_model(inner).items.items():
                renamed = re.sub(r"^(adapter_)?model(?=$|-)", "", name)
                found.items[free_name(stem + (renamed if renamed != name else f"_{name}"), found.items)] = item
        else:
            found.left_out += [path for path in inner.iterdir() if path.suffix in _WEIGHT_SUFFIXES + _OTHER_FORMATS]
    _take_trainer_state(found, folder)
    return found


def _read_model(folder: Path) -> Contents:
    files = _weight_files(folder)
    own = next((file for name in _TRANSFORMERS_WEIGHTS if (file := folder / name) in files), None)
    config, is_adapter = documents.ModelConfig.read(folder / CONFIG), documents.Foreign.read(folder / ADAPTER_CONFIG)
    if not (config and config.model_type) or (own is None and is_adapter):
        found = _read_files(folder, files)
    elif own := own or next((file for file in files if file.name.startswith(("model", "pytorch_model"))), None):
        found = _read_transformers(own, [file for file in files if file != own])
    else:
        raise InputError(f"{folder} has a config.json but no model.safetensors or pytorch_model.bin.")
    if is_adapter and any(_stem(file) == "adapter_model" for file in files):
        name = "adapter_model" if "adapter_model" in found.items else "model"
        alone = _small_files(folder) if own is None else {}
        found.items[name + FILES_SUFFIX] = Files.of(alone | {ADAPTER_CONFIG: (folder / ADAPTER_CONFIG).read_bytes()})
    found.left_out += [path for path in folder.iterdir() if path.suffix in _OTHER_FORMATS]
    return found


def _read_files(folder: Path, files: list[Path]) -> Contents:
    if not files:
        held = listing(sorted(path.name for path in folder.iterdir()))
        raise InputError(f"{folder} holds no weights file ({', '.join(_WEIGHT_SUFFIXES)}). It holds: {held}.")
    found = Contents()
    for file in files:
        alone = len(files) == 1 or _stem(file) == "pytorch_model"
        part = read_file(file, "model" if alone else _stem(file))
        if repeated := (set(part.items) & set(found.items)) - {"extra"}:
            raise InputError(
                f"{folder} holds several checkpoints with {listing(repeated)}. Import each file on its own."
            )
        for key, item in part.items.items():
            found.items[free_name(f"{_stem(file)}_extra", found.items) if key in found.items else key] = item
        found.step, found.epoch = part.step or found.step, part.epoch or found.epoch
        found.metrics, found.params = found.metrics | part.metrics, part.params or found.params
        found.numbers |= part.numbers
    return found


def _read_transformers(own: Path, others: list[Path]) -> Contents:
    stored = read_weights(own)  # Also the check that they are whole and safe.
    if not is_weights(stored):
        raise InputError(f"{own} is not a dict of tensors by name. Import it on its own, without its folder.")
    used, unused = as_the_library_loads(own.parent, stored)
    found = Contents({"model": Detached("module", used), "model" + FILES_SUFFIX: Files.of(_small_files(own.parent))})
    if unused:
        found.items["model" + UNUSED_SUFFIX] = Detached("state", unused)
    for file in others:
        if _NO_WEIGHTS.fullmatch(file.name):
            continue
        try:
            value = read_weights(file)
        except InputError as error:
            if file.name == "optimizer.pt" or isinstance(error, DamagedFileError):
                raise
            found.left_out.append(file)
            continue
        if (
            isinstance(value, Mapping)
            and value
            and all(k in stored and same_tensor(stored[k], value[k]) for k in value)
        ):
            continue  # The same weights in another format.
        stem = free_name(_stem(file), found.items)
        for name, item in _interpreted(value, stem, file).items.items():
            found.items[free_name(name if name == stem else f"{stem}_{name}", found.items)] = item
    return found


def _weight_files(folder: Path) -> list[Path]:
    """An index stands for all of its shards."""
    indexes = [path for path in folder.glob("*.index.json") if Path(path.name[:-11]).suffix in _WEIGHT_SUFFIXES]
    indexes = [index for index in indexes if any(shard.is_file() for shard in shards_of(index))]
    known = {folder / "training_args.bin", *(shard for index in indexes for shard in shards_of(index))}
    files = [path for path in folder.iterdir() if path.suffix in _WEIGHT_SUFFIXES and path.is_file()]
    return sorted([*indexes, *(file for file in files if file not in known)])


def _stem(file: Path) -> str:
    return Path(file.name.removesuffix(".index.json")).stem


def _small_files(folder: Path) -> dict[str, bytes]:
    small = [path for path in folder.iterdir() if path.suffix in (".json", ".txt", ".model", ".jinja")]
    return {p.name: p.read_bytes() for p in small if not _TRAINER_FILES.fullmatch(p.name) and p.name != ADAPTER_CONFIG}


def _inner_folders(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.is_dir() and not path.is_symlink() and not re.fullmatch(r"\..*|checkpoint-\d+", path.name):
            yield path
            yield from _inner_folders(path)


def _final_model(source: Path, folders: list[Path]) -> list[Reader]:
    """What `save_model` wrote beside the checkpoints, unless it is one of them."""
    files = [path for path in source.iterdir() if _FINAL_WEIGHTS.fullmatch(path.name)]
    if not files or any(not any(filecmp.cmpfiles(source, f, [p.name for p in files], False)[1:]) for f in folders):
        return []

    def read() -> Contents:
        found = read_folder(source)
        found.step, found.metrics = int(folders[-1].name[11:]) + 1, {}
        return found

    log.warning("The model in %s is none of its checkpoints, so it is imported as the step after the last.", source)
    return [read]


def _take_trainer_state(found: Contents, folder: Path) -> None:
    if not (state := documents.TrainerState.read(folder / "trainer_state.json")):
        return
    found.step, found.epoch = state.global_step, math.ceil(round(state.epoch or 0, 6)) or None
    history, best = state.log_history, state.best_model_checkpoint
    if best and not best.endswith(f"-{found.step}") and any("train_runtime" in entry for entry in history):
        return  # Written after training, when load_best_model_at_end may have put an earlier step's weights back.
    scores: dict[str, float] = {}
    for entry in history:
        if entry.get("step") == found.step:
            scores = trainer_scores(entry) | scores  # A later one of the same name is of other data.
    found.metrics |= scores


def trainer_scores(logged: Mapping[str, Any], prefix: str = "eval_") -> dict[str, float]:
    """The Hugging Face Trainer's scores with this prefix, without its timings. `eval_*` becomes `val_*`."""
    return {
        re.sub("^eval_", "val_", name): value
        for name, value in logged.items()
        if name.startswith(prefix)
        and isinstance(value, int | float)
        and fits_a_float(value)
        and not _NO_SCORES.search(name)
    }


def _of_ray_run(folder: Path) -> list[Reader]:
    snapshot = documents.RaySnapshot.read(folder / "checkpoint_manager_snapshot.json") or documents.RaySnapshot()
    return _ray_readers(folder, {result.checkpoint_dir_name: result.metrics for result in snapshot.checkpoint_results})


def _of_older_ray_run(trial: Path) -> list[Reader]:
    lines = enumerate((file := trial / "result.json").read_bytes().splitlines(), 1)
    results = [documents.OlderRayResult.parse(line, f"{file}:{number}") for number, line in lines if line.strip()]
    return _ray_readers(
        trial, {found.checkpoint_dir_name: found.model_extra or {} for found in results if found.checkpoint_dir_name}
    )


def _ray_readers(folder: Path, reported: Mapping[str, Mapping[str, Any]]) -> list[Reader]:
    """Ray's own list may name checkpoints that were deleted, and miss the last one."""

    def read(path: Path) -> Contents:
        found = read_folder(path)
        found.take_facts({k: v for k, v in reported.get(path.name, {}).items() if not _RAY_BOOKKEEPING.fullmatch(k)})
        return found

    paths = {
        path
        for path in (*folder.glob("checkpoint_*"), *(folder / Path(name).name for name in reported))
        if path.is_dir()
    }
    if not paths:
        raise InputError(f"The Ray Train run at {folder} has no checkpoints.")
    return [lambda path=path: read(path) for path in sorted(paths, key=_natural)]  # type: ignore[misc]


def _natural(path: Path) -> list[Any]:
    return [int(part) if position % 2 else part for position, part in enumerate(re.split(r"(\d+)", path.name))]
