"""Finding the checkpoints in a file or folder that another tool wrote. Nothing here writes to it."""

import importlib.util
import json
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch

from keepbest.errors import InputError, listing
from keepbest.interchange.contents import Contents, interpret, without_prefixes
from keepbest.interchange.pickles import load_safely
from keepbest.tensors.items import Detached, Files

Reader = Callable[[], Contents]  # Checkpoints are read one at a time, to bound memory.

_WEIGHT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".tar", ".pkl")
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
    numbered = [path for path in source.glob("checkpoint-*") if path.name[11:].isdigit()]
    folders = sorted(numbered, key=lambda path: int(path.name[11:])) or [source]
    return [lambda folder=folder: read_folder(folder) for folder in folders]  # type: ignore[misc]


def read_file(file: Path, name: str = "model") -> Contents:
    return interpret(_read_safetensors(file) if file.suffix == ".safetensors" else load_safely(file), name, file.name)


def read_folder(folder: Path) -> Contents:
    if "model_type" in _read_json(folder / "config.json", {}):
        return _read_transformers(folder)
    files = sorted(
        path for path in folder.iterdir() if path.suffix in _WEIGHT_SUFFIXES and path.name != "training_args.bin"
    )
    if not files:
        held = listing(sorted(path.name for path in folder.iterdir()))
        raise InputError(f"{folder} holds no weights file ({', '.join(_WEIGHT_SUFFIXES)}). It holds: {held}.")
    found = Contents()
    for file in files:
        alone = len(files) == 1 or file.stem == "pytorch_model"
        part = read_file(file, "model" if alone else file.stem)
        if repeated := (set(part.items) & set(found.items)) - {"extra"}:
            raise InputError(
                f"{folder} holds several checkpoints with {listing(repeated)}. Import each file on its own."
            )
        found.items |= {f"{file.stem}_extra" if key in found.items else key: item for key, item in part.items.items()}
        found.step, found.epoch = part.step or found.step, part.epoch or found.epoch
        found.metrics, found.params = found.metrics | part.metrics, part.params or found.params
    _take_trainer_state(found, folder)
    return found


def _read_transformers(folder: Path) -> Contents:
    found = Contents({"model": _transformers_weights(folder)})
    small = [path for path in folder.iterdir() if path.suffix in (".json", ".txt", ".model", ".jinja")]
    found.items["model-files"] = Files.of(
        {p.name: p.read_bytes() for p in small if not _TRAINER_FILES.fullmatch(p.name)}
    )
    if (folder / "optimizer.pt").is_file():
        found.items |= read_file(folder / "optimizer.pt", "optimizer").items
    _take_trainer_state(found, folder)
    return found


def _transformers_weights(folder: Path) -> Detached:
    """Through the library, since its files leave tied weights out and may use older names."""
    if importlib.util.find_spec("transformers") is None:
        raise InputError(f"{folder} is a Transformers model. Install transformers to import it.")
    import transformers

    files = [*folder.glob("model*.safetensors")] or [*folder.glob("pytorch_model*.bin")]
    if not files:
        raise InputError(f"{folder} has a config.json but no model.safetensors or pytorch_model.bin.")
    stored: dict[str, Any] = {}
    for file in files:  # Also the check that they are whole and safe.
        stored |= _read_safetensors(file) if file.suffix == ".safetensors" else load_safely(file)
    names = _read_json(folder / "config.json", {}).get("architectures") or [""]
    kind = getattr(transformers, str(names[0]), None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        return Detached("module", without_prefixes(stored))  # A model with code of its own, which is never run.
    del stored
    load: Any = kind.from_pretrained
    model, report = load(folder, dtype="auto", local_files_only=True, output_loading_info=True)
    if report["missing_keys"]:
        raise InputError(f"{folder} lacks weights of {kind.__name__}: {listing(sorted(report['missing_keys']), 5)}.")
    return Detached("module", dict(model.state_dict()))


def _take_trainer_state(found: Contents, folder: Path) -> None:
    if state := _read_json(folder / "trainer_state.json", {}):
        found.step, found.epoch = state["global_step"], math.ceil(round(state.get("epoch") or 0, 6)) or None
        for entry in state.get("log_history", ()):
            found.metrics |= trainer_scores(entry) if entry.get("step") == found.step else {}


def trainer_scores(logged: Mapping[str, Any]) -> dict[str, float]:
    """The Hugging Face Trainer's `eval_*` numbers as `val_*`, without its timings."""
    return {
        name.replace("eval_", "val_", 1): value
        for name, value in logged.items()
        if name.startswith("eval_") and isinstance(value, int | float)
        if not name.endswith(("_runtime", "_per_second", "_preparation_time"))
    }


def _of_ray_run(folder: Path) -> list[Reader]:
    results = _read_json(folder / "checkpoint_manager_snapshot.json", {}).get("checkpoint_results", [])
    return _ray_readers(folder, {result["checkpoint_dir_name"]: result["metrics"] for result in results})


def _of_older_ray_run(trial: Path) -> list[Reader]:
    try:
        results = [json.loads(line) for line in (trial / "result.json").read_text().splitlines() if line.strip()]
    except ValueError as error:
        raise InputError(f"{trial / 'result.json'} is not valid JSON: {error}.") from None
    return _ray_readers(
        trial, {found["checkpoint_dir_name"]: found for found in results if found.get("checkpoint_dir_name")}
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


def _read_safetensors(file: Path) -> dict[str, Any]:
    try:
        return safetensors.torch.load_file(file)
    except safetensors.SafetensorError as error:
        raise InputError(f"Cannot read {file}: it is empty, cut short, or not safetensors ({error}).") from None


def _read_json(file: Path, default: Any) -> Any:
    try:
        return json.loads(file.read_bytes()) if file.is_file() else default
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON: {error}.") from None
