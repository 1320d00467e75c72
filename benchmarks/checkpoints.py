"""Saving and loading GPT-2-small's weights with Adam state (1.49 GB), beside the alternatives."""

import functools
import itertools
import os
import shutil
import tempfile
import time
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import keepbest
from benchmarks.measuring import extra_memory, report, take_turns, timed
from keepbest.checkpoint.saving import Saver
from keepbest.store.location import open_storage
from keepbest.store.ownership import Claim
from keepbest.store.ranking import Retention
from keepbest.store.records import Start
from keepbest.store.runs import read_run, run_folder
from keepbest.store.writer import AttemptWriter
from tests.support.ranks import on_ranks

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
MB = 1e6


def finish() -> None:
    """A GPU's work is only queued when a call returns, so a clock is read after this."""
    if ON_GPU:
        torch.cuda.synchronize()


def gpt2(layers: int = 12, vocabulary: int = 50257) -> nn.Module:
    def block() -> nn.Module:
        shapes = [(768, 2304), (768, 768), (768, 3072), (3072, 768)]
        return nn.ModuleList([nn.LayerNorm(768), nn.LayerNorm(768), *(nn.Linear(*shape) for shape in shapes)])

    embeddings = [nn.Embedding(vocabulary, 768), nn.Embedding(1024, 768)]
    return nn.ModuleList([*embeddings, *(block() for _ in range(layers)), nn.LayerNorm(768)]).to(DEVICE)


class Training:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], fused=True)
        self.items = {"model": model, "optimizer": self.optimizer}
        for parameter in self.optimizer.param_groups[0]["params"]:
            parameter.grad = torch.randn_like(parameter)
        self.optimizer.step()
        slots = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        self.tensors = [*model.state_dict().values(), *slots]
        self.size = sum(tensor.nbytes for tensor in self.tensors)

    def step(self) -> None:
        """Every weight changes, so nothing is shared with the save before."""
        self.optimizer.step()
        finish()

    def state_dict(self) -> dict[str, Any]:
        return {name: item.state_dict() for name, item in self.items.items()}


class Ours:
    def __init__(self, training: Training, storage: str, *, background: bool = True) -> None:
        self._training, self._steps = training, itertools.count(1)
        self.folder = run_folder(open_storage(storage), "toy", uuid.uuid4().hex)
        self._claim = Claim(self.folder, None, Start(time=0, config={}), params={}, metric=None, mode=None)
        self._attempt = AttemptWriter(self.folder, self._claim.token, Retention(keep_last=1))
        self._attempt.resume_from(0)
        self._saver = Saver(self.folder, 1, self._commit, background=background)
        self._saver.start_from(training.items)
        self._delete_retired = self._attempt._pruner.delete_retired
        self._retired: list[Any] = []

    def _commit(self, *arguments: Any) -> Any:
        # The checkpoint before is deleted after the commit. No peer's time includes deleting, so ours does not.
        self._attempt._pruner.delete_retired = lambda *later: self._retired.append(later)
        return self._attempt.commit(*arguments)

    def save(self) -> tuple[float, float]:
        """The pause, and the time until the checkpoint is committed."""
        self._training.step()
        pause = timed(lambda: self._saver.save(next(self._steps), self._training.items))
        durable = pause + timed(self._saver.wait)
        while self._retired:
            self._delete_retired(*self._retired.pop())
        return pause, durable

    @property
    def latest(self) -> Any:
        return read_run(self.folder).latest  # type: ignore[union-attr]


class AsyncSave:
    """`torch.distributed.checkpoint` with one stager for every save, so that its buffers are reused as ours are.

    On a GPU they are pinned. If it is `overlapped`, a thread and a stream of its own copy the state, and a loop may go
    on until it next changes the weights.
    """

    def __init__(self, training: Training, folder: Path, *, overlapped: bool = False) -> None:
        self._training, self._folder, self._overlapped = training, folder, overlapped
        self._stager = DefaultStager(
            StagingOptions(
                use_pinned_memory=ON_GPU,
                use_shared_memory=False,
                use_async_staging=overlapped,
                use_non_blocking_copy=ON_GPU,
            )
        )
        # torch 2.11 drops the buffers after each save, and then fails on the next. 2.13 keeps them, as this makes it.
        self._stager._state_dict_stager.close = lambda: None  # type: ignore[method-assign]

    def save(self) -> tuple[float, float]:
        """The time until the call returns, and until the weights may change."""
        self._training.step()
        with warnings.catch_warnings(action="ignore"):
            began = time.perf_counter()
            pending: Any = dcp.async_save(
                self._training.state_dict(), checkpoint_id=self._folder, async_stager=self._stager
            )
            returned = time.perf_counter() - began
            if self._overlapped:
                pending.staging_completion.result()
            staged = time.perf_counter() - began
            (pending.upload_completion if self._overlapped else pending).result()
        shutil.rmtree(self._folder)
        return returned, staged


class BareCopy:
    """The least that a save can make a loop wait for, if the loop waits for the copy at all."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self.copies = [torch.empty(one.shape, dtype=one.dtype, pin_memory=ON_GPU) for one in training.tensors]

    def save(self) -> float:
        def copy() -> None:
            for target, tensor in zip(self.copies, self._training.tensors, strict=True):
                target.copy_(tensor, non_blocking=ON_GPU)
            finish()

        self._training.step()
        return timed(copy)


def both_of(first: str, second: str, measure: Callable[[], tuple[float, float]]) -> dict[str, Callable[[], float]]:
    """Two contenders for `take_turns`, whose results come from one call."""
    last: list[float] = []

    def call() -> float:
        last[:] = measure()
        return last[0]

    return {first: call, second: lambda: last[1]}


def pause_and_folder(folder: Path) -> None:
    training = Training(gpt2())
    ours, theirs, bare = Ours(training, str(folder)), AsyncSave(training, folder / "dcp"), BareCopy(training)

    def raw_write() -> float:
        def write() -> None:
            with (folder / "raw").open("wb") as file:
                file.writelines(copy.view(-1).numpy().data for copy in bare.copies)
                file.flush()
                os.fsync(file.fileno())

        seconds = timed(write)
        (folder / "raw").unlink()
        return seconds

    found = take_turns(
        {
            **both_of("pause", "durable", ours.save),
            "a bare copy": bare.save,
            "async_save with a reused stager": lambda: theirs.save()[0],
            "raw write and fsync": raw_write,
        }
    )
    found.report("pause per save", "pause", "async_save with a reused stager", 1)
    found.report("pause per save", "pause", "a bare copy", 1.3)
    found.report("until durable, folder", "durable", "raw write and fsync", 1.15)


def s3(bucket: str) -> None:
    import pyarrow.fs
    from ray.train import Checkpoint
    from ray.train._internal.storage import _upload_to_fs_path

    training = Training(gpt2())
    ours = Ours(training, bucket)
    remote = pyarrow.fs.S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"], region="us-east-1")

    def upload(name: str, state: Any) -> float:
        """What `ray.train.report(checkpoint=Checkpoint.from_directory(...))` does."""
        with tempfile.TemporaryDirectory() as local:
            path = f"{bucket.removeprefix('s3://')}/{name}"
            return timed(lambda: (torch.save(state, f"{local}/state.pt"), _upload_to_fs_path(local, remote, path)))

    def download(name: str) -> None:
        with Checkpoint(f"{bucket.removeprefix('s3://')}/{name}", remote).as_directory() as local:
            training.model.load_state_dict(torch.load(f"{local}/state.pt")["model"])

    found = take_turns(
        {"ours": lambda: ours.save()[1], "torch.save and Ray's upload": lambda: upload("whole", training.state_dict())},
        3,
    )
    found.report("until durable, S3", "ours", "torch.save and Ray's upload", 1)
    upload("weights", {"model": training.model.state_dict()})
    uri = ours.latest.uri
    loads = {name: functools.partial(download, name) for name in ("whole", "weights")}
    loads["ours"] = functools.partial(keepbest.load_checkpoint, uri, model=training.model)
    found = take_turns({name: functools.partial(timed, load) for name, load in loads.items()})
    found.report("verified weights from S3, beside Ray's download and torch.load", "ours", "weights", 1)
    found.report("the same, from a Ray checkpoint with the optimizer", "ours", "whole", None)


def memory(storage: str) -> None:
    """Each in a new process, whose allocator has nothing to reuse."""
    for background, target in ((True, 1.15), (False, 0.15)):
        extra, size, uri = on_ranks(1, _memory_of_saving, storage, background)[0]
        report(f"extra memory, saving with background={background}", extra / MB, size / MB, "the state", target, "MB")
    extra, size = on_ranks(1, _memory_of_loading, uri)[0]
    report("extra memory, loading", extra / MB, size / MB, "the weights", 0.25, "MB")


def _memory_of_saving(place: Any, storage: str, background: bool) -> tuple[int, int, str]:
    training = Training(gpt2())
    ours = Ours(training, storage, background=background)
    return extra_memory(lambda: [ours.save(), ours.save()]), training.size, ours.latest.uri


def _memory_of_loading(place: Any, uri: str) -> tuple[int, int]:
    model = gpt2()
    return extra_memory(lambda: keepbest.load_checkpoint(uri, model=model)), sum(p.nbytes for p in model.parameters())


def frozen(folder: Path) -> None:
    model = gpt2().requires_grad_(False)
    for layer in (model[-2][-1], model[-1]):  # type: ignore[index]
        layer.requires_grad_(True)
    ours, weights = Ours(Training(model), str(folder)), sum(p.nbytes for p in model.parameters())
    ours.save()
    before = set(ours.folder.walk())
    ours.save()
    new = set(ours.folder.walk()) - before - set(ours.latest.item("optimizer").files)
    size = sum(os.path.getsize((ours.folder / path).uri) for path in new)
    share = sum(p.nbytes for p in model.parameters() if not p.requires_grad) / weights
    report(
        f"a later checkpoint, {share:.1%} frozen, less optimizer", size / MB, weights / MB, "the weights", 0.03, "MB"
    )


def growth(storage: str) -> None:
    for layers, vocabulary in ((1, 6000), (4, 16500), (12, 50257)):
        training = Training(gpt2(layers, vocabulary))
        ours = Ours(training, storage)
        steps = {
            "save": lambda: ours.save()[1],  # noqa: B023
            "load": lambda: timed(lambda: keepbest.load_checkpoint(ours.latest.uri, **training.items)),  # noqa: B023
        }
        rounds, size = take_turns(steps, 3), training.size / 1e9
        found = {name: rounds.median(name) for name in rounds}
        print(f"{size:.2f} GB: " + ", ".join(f"{name} {s:.2f} s ({s / size:.2f} s/GB)" for name, s in found.items()))
