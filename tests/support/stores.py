"""Runs written straight into a store, with chosen scores."""

import torch

from keepbest.checkpoint.saving import Saver
from keepbest.store import liveness
from keepbest.store.location import open_storage
from keepbest.store.ownership import Claim, wait_until_free
from keepbest.store.ranking import Retention
from keepbest.store.records import Start
from keepbest.store.runs import StoredCheckpoint, read_run, run_folder
from keepbest.store.writer import AttemptWriter


class Writer:
    """One attempt at a run. Its checkpoints hold a model whose bias is the step."""

    def __init__(self, storage, run="first", *, mode="min", metric="val_loss", experiment="toy", **retention):
        self.folder = run_folder(open_storage(storage), experiment, run)
        previous = wait_until_free(self.folder)
        self.claim = Claim(
            self.folder, previous, Start(time=0), params={"lr": 0.1}, metric=metric, mode=metric and mode
        )
        self.attempt = AttemptWriter(self.folder, self.claim.token, Retention(**retention))
        self.step = self.attempt.state.step
        self.attempt.resume_from(self.step)
        self.saver = Saver(self.folder, self.attempt.attempt, self.attempt.commit, background=False)
        self.model = torch.nn.Linear(2, 1)

    def save(self, loss=None, *, data="1-a", items=None, **metrics):
        self.step += 1
        self.model.bias.data.fill_(self.step)
        metrics |= {} if loss is None else {"val_loss": loss}
        self.saver.save(self.step, items or {"model": self.model}, metrics=metrics, data=data if metrics else None)
        return StoredCheckpoint(read_run(self.folder), self.attempt.state.checkpoints[-1])


def pause(writer):
    """As if its process were frozen for longer than its lease."""
    writer.claim._released.set()
    writer.claim._heart.join()
    liveness.heartbeat_file(writer.folder, writer.claim.token).replace(liveness.Heartbeat(time=0, lease=1).to_bytes())


def write_run(storage, run, losses, outcome="finished", data="1-a", **options):
    writer = Writer(storage, run, **options)
    for loss in losses:
        writer.save(loss, data=data)
    return writer.claim.finish(outcome)


def save_items(storage, **items):
    """Returns the URI."""
    writer = Writer(storage)
    checkpoint = writer.save(items=items)
    writer.claim.finish("finished")
    return checkpoint.uri


def steps(run):
    return [saved.step for saved in run.state.checkpoints]


def tensor_file(checkpoint, item="model"):
    return checkpoint.run.folder / next(path for path in checkpoint.item(item).files if path.endswith(".safetensors"))


def cut_in_half(file):
    file.replace(file.read()[: len(file.read()) // 2])


def flip_a_bit(file):
    data = bytearray(file.read())
    data[-2] ^= 1
    file.replace(bytes(data))


def unreferenced_files(run):
    listed = {path for found in run.checkpoints for path in (found.saved.manifest, *found.manifest.files)}
    return {path for path in run.folder.walk() if path.startswith(("checkpoints/", "shared/"))} - listed
