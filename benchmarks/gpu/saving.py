"""Saving from the device and loading onto it, beside `torch.distributed.checkpoint`."""

import gc
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

import keepbest
from benchmarks.checkpoints import MB, ON_GPU, AsyncSave, BareCopy, Ours, Training, both_of, finish, gpt2
from benchmarks.gpu.part import Note
from benchmarks.measuring import extra_memory, take_turns, timed
from keepbest.system.memory import give_back

_ROUNDS = 3


def _training() -> Training:
    """0.5 GB on a GPU, so that a slow disk takes all the saves before the deadline."""
    return Training(gpt2(4, 16500) if ON_GPU else gpt2(0, 2000))


def pause(folder: Path, note: Note) -> None:
    training = _training()
    note(state_bytes=training.size)
    blocking, overlapped = AsyncSave(training, folder / "dcp"), AsyncSave(training, folder / "dcp", overlapped=True)
    contenders = {
        **both_of("keepbest", "keepbest, until durable", Ours(training, str(folder / "store")).save),
        "async_save": lambda: blocking.save()[1],
        **both_of("overlapped async_save", "overlapped async_save, until copied", overlapped.save),
        "a bare copy": BareCopy(training).save,
    }
    found = take_turns(contenders, _ROUNDS)
    for peer in ("async_save", "overlapped async_save", "a bare copy"):
        found.report("pause per save", "keepbest", peer, None)
    note(seconds=found.figures(), ratio=found.median("keepbest") / found.median("async_save"))


def load(folder: Path, note: Note) -> None:
    """The weights and the optimizer, from the page cache. Only keepbest checks what it reads against checksums."""
    training = _training()
    note(state_bytes=training.size)
    ours = Ours(training, str(folder / "store"))
    ours.save()
    saved, uri = {name: tensor.clone() for name, tensor in _tensors(training).items()}, ours.latest.uri

    def load_theirs() -> None:
        dcp.load(state := training.state_dict(), checkpoint_id=folder / "dcp")
        for name, item in training.items.items():
            item.load_state_dict(state[name])

    def checked(work: Callable[[], object]) -> float:
        for tensor in _tensors(training).values():
            tensor.zero_()
        finish()
        seconds = timed(lambda: (work(), finish()))
        now = _tensors(training)
        if wrong := [name for name, was in saved.items() if now[name].device != was.device or not now[name].equal(was)]:
            raise AssertionError(f"These came back with other values, or on another device: {wrong}")
        return seconds

    loads = {
        "keepbest": lambda: checked(lambda: keepbest.load_checkpoint(uri, **training.items)),
        "dcp.load": lambda: checked(load_theirs),
    }
    with warnings.catch_warnings(action="ignore"):
        dcp.save(training.state_dict(), checkpoint_id=folder / "dcp")
        found = take_turns(loads, _ROUNDS)
    found.report("a verified load", "keepbest", "dcp.load", None)
    note(seconds=found.figures(), ratio=found.median("keepbest") / found.median("dcp.load"))


def _tensors(training: Training) -> dict[str, torch.Tensor]:
    """As they are now, since loading an optimizer replaces its tensors."""
    state = training.state_dict()
    slots = state["optimizer"]["state"]
    return state["model"] | {f"{key} of {number}": one for number in slots for key, one in slots[number].items()}


def memory(folder: Path, note: Note) -> None:
    """How far the memory in use rises. The save that keeps a copy comes last, so that nothing else can reuse it."""
    training = _training()
    note(state_bytes=training.size, weight_bytes=sum(one.nbytes for one in training.model.parameters()))
    waiting, background = (Ours(training, str(folder / "store"), background=choice) for choice in (False, True))
    works = {
        "a save that is waited for": waiting.save,
        "loading the weights": lambda: keepbest.load_checkpoint(waiting.latest.uri, model=training.model),
        "two saves in the background": lambda: (background.save(), background.save()),
    }
    for name, work in works.items():
        found = _peaks(work)
        sizes = (f"{size / MB:.0f} MB on the {place}" for place, size in found.items() if size is not None)
        print(f"{name}, with a state of {training.size / MB:.0f} MB: {', '.join(sizes)}")
        note(**{name: {f"extra_{place}_bytes": size for place, size in found.items()}})


def _peaks(work: Callable[[], object]) -> dict[str, Any]:
    gc.collect()
    give_back()
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    try:
        extra_memory(lambda: None)
    except (OSError, IndexError) as error:
        print(f"This kernel does not tell the peak of the host's memory: {error!r}")
        work()
        host = None
    else:
        host = extra_memory(work)
    return {"host": host, "device": torch.cuda.max_memory_allocated() - before if ON_GPU else None}
