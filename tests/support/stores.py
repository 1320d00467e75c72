"""Runs written straight into a store, with chosen scores."""

import torch

import keepbest
from keepbest.checkpoint.saving import Saver
from keepbest.planning.promote import force
from keepbest.store import liveness
from keepbest.store.aliases import Alias
from keepbest.store.location import open_storage
from keepbest.store.ownership import Claim, wait_until_free
from keepbest.store.ranking import Retention
from keepbest.store.records import Start
from keepbest.store.runs import StoredCheckpoint, read_run, run_folder
from keepbest.store.writer import AttemptWriter


class Writer:
    """One attempt at a run. Its checkpoints hold a model whose bias is the step."""

    def __init__(
        self, storage, run="first", *, mode="min", metric="val_loss", experiment="toy", as_of=None, **retention
    ):
        self.folder = run_folder(open_storage(storage), experiment, run)
        previous = wait_until_free(self.folder)
        self.claim = Claim(
            self.folder,
            previous,
            Start(time=0, config={"as_of": f"{as_of}T00:00Z"} if as_of else {}),
            params={"lr": 0.1},
            metric=metric,
            mode=metric and mode,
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
    writer.claim._heartbeat.stop()
    liveness.heartbeat_file(writer.folder, writer.claim.token).replace(liveness.Beat(time=0, lease=1).to_bytes())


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


def is_repeatable(curve):
    """Whether two equal runs have it alike."""
    return not curve.startswith("system/")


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


def adapted(seed=0, base=0):
    """A frozen base of 66 kB, with a small head."""
    with torch.random.fork_rng():
        torch.manual_seed(base)
        frozen = torch.nn.Linear(128, 128).requires_grad_(False)
        torch.manual_seed(seed)
        return torch.nn.Sequential(frozen, torch.nn.Linear(128, 1))


def own_run(storage, name, *losses, model=None, **options):
    """As a loop of one's own saves it. It goes on from any earlier call."""
    model, folder = model or adapted(), run_folder(open_storage(storage), *name.split("/"))
    with keepbest.open_run(name, storage=storage, metric="val_loss", mode="min", background=False, **options) as run:
        for step, loss in enumerate(losses, run.restore(model=model) + 1):
            for parameter in model[1].parameters():
                parameter.data.add_(1)
            run.log(step, {"loss": loss})
            run.save(step, {"val_loss": loss}, model=model)
    return read_run(folder)


def promote(checkpoint, alias="champion"):
    return force(checkpoint, Alias.beside(checkpoint, alias))


def bytes_in(storage):
    return sum({file.identity or file.path: file.size for file in open_storage(storage).files()}.values())


def record(alias, checkpoint, verdict, *, seen=None, forced=False):
    seen = seen or alias.state()
    return alias.record(seen, checkpoint, alias.decision(seen, checkpoint, verdict, forced=forced))
