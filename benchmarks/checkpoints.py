"""Saving and loading GPT-2-small's weights with Adam state (1.49 GB), beside the alternatives."""

import functools
import itertools
import os
import shutil
import tempfile
import uuid
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import keepbest
from benchmarks.measuring import extra_memory, report, take_turns, timed
from keepbest.checkpoint.saving import Saver
from keepbest.store.runs import read_run
from tests.support.ranks import on_ranks
from tests.support.stores import Writer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MB = 1e6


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

    def state_dict(self) -> dict[str, Any]:
        return {name: item.state_dict() for name, item in self.items.items()}


class Ours:
    def __init__(self, training: Training, storage: str, *, background: bool = True) -> None:
        self._training, self._steps = training, itertools.count(1)
        self.writer = Writer(storage, uuid.uuid4().hex, metric=None, keep_last=1)
        self._saver = Saver(self.writer.folder, 1, self._commit, background=background)
        self._saver.start_from(training.items)
        self._delete_retired = self.writer.attempt._pruner.delete_retired
        self._retired: list[Any] = []

    def _commit(self, *arguments: Any) -> Any:
        # The checkpoint before is deleted after the commit. No peer's time includes deleting, so ours does not.
        self.writer.attempt._pruner.delete_retired = lambda *later: self._retired.append(later)
        return self.writer.attempt.commit(*arguments)

    def save(self) -> tuple[float, float]:
        """The pause, and the time until the checkpoint is committed."""
        self._training.optimizer.step()  # Every weight changes, so nothing is shared with the save before.
        pause = timed(lambda: self._saver.save(next(self._steps), self._training.items))
        durable = pause + timed(self._saver.wait)
        while self._retired:
            self._delete_retired(*self._retired.pop())
        return pause, durable

    @property
    def latest(self) -> Any:
        return read_run(self.writer.folder).latest  # type: ignore[union-attr]


def pause_and_folder(folder: Path) -> None:
    training = Training(gpt2())
    ours = Ours(training, str(folder))
    copies = [torch.empty_like(tensor, device="cpu", pin_memory=DEVICE == "cuda") for tensor in training.tensors]

    def bare_copy() -> float:
        training.optimizer.step()
        return timed(lambda: [copy.copy_(tensor) for copy, tensor in zip(copies, training.tensors, strict=True)])

    on_gpu = DEVICE == "cuda"
    stager = DefaultStager(
        StagingOptions(
            use_pinned_memory=on_gpu, use_shared_memory=False, use_async_staging=False, use_non_blocking_copy=on_gpu
        )
    )

    def async_save() -> float:
        """One stager serves every save, so that its buffers are reused as ours are."""
        training.optimizer.step()
        futures = []
        save = functools.partial(dcp.async_save, checkpoint_id=folder / "dcp", async_stager=stager)
        with warnings.catch_warnings(action="ignore"):
            pause = timed(lambda: futures.append(save(training.state_dict())))
            futures[0].result()
        shutil.rmtree(folder / "dcp")
        return pause

    def raw_write() -> float:
        def write() -> None:
            with (folder / "raw").open("wb") as file:
                file.writelines(copy.view(-1).numpy().data for copy in copies)
                file.flush()
                os.fsync(file.fileno())

        seconds = timed(write)
        (folder / "raw").unlink()
        return seconds

    last: list[float] = []

    def pause() -> float:
        last[:] = ours.save()
        return last[0]

    found = take_turns(
        {
            "pause": pause,
            "durable": lambda: last[1],
            "a bare copy": bare_copy,
            "async_save with a reused stager": async_save,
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
    before = set(ours.writer.folder.walk())
    ours.save()
    new = set(ours.writer.folder.walk()) - before - set(ours.latest.item("optimizer").files)
    size = sum(os.path.getsize((ours.writer.folder / path).uri) for path in new)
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
