"""A callback's run that is cut off after any save ends at the bits of an unbroken one, with shuffling and noise on."""

import contextlib
import os
import random
import re

import keras
import lightning
import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.utils import data

import keepbest
from keepbest.errors import InputError
from keepbest.integrations import keras as for_keras
from keepbest.integrations import lightning as for_lightning
from keepbest.integrations import transformers as for_transformers
from keepbest.integrations.own_loop.run_writer import RunWriter
from keepbest.store.runs import FIT_ITEM
from tests.support import frameworks
from tests.support.projects import same_weights
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore")
X, Y = frameworks.points()
SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def default_store(tmp_path, monkeypatch):
    monkeypatch.setenv("KEEPBEST_STORAGE", str(tmp_path / "store"))
    monkeypatch.chdir(tmp_path)


class Cut(BaseException):
    pass


@contextlib.contextmanager
def opened(name, saves=None, **options):
    """With `saves`, the program dies right after so many."""
    transformers.set_seed(0)
    options = {"metric": "val_loss", "mode": "min", "keep_last": None} | options
    with keepbest.open_run(f"toy/{name}", **options) as run:
        steps = []

        def save(step, *rest):
            RunWriter._save(run, step, *rest)
            steps.append(step)
            if len(steps) == saves:
                raise Cut

        run._save = save
        yield run


def assert_resumes_anywhere(train):
    train("whole", None)
    for _ in range(30):
        with contextlib.suppress(Cut):
            train("first", 1)
            break
    first, whole = (keepbest.runs(f"toy/{name}")[0] for name in ("first", "whole"))
    assert [(one.step, one.epoch, one.metrics) for one in first.checkpoints] == [
        (one.step, one.epoch, one.metrics) for one in whole.checkpoints
    ]
    assert len(whole.checkpoints) > 2 and same_weights(first.latest.state_dict(), whole.latest.state_dict())


class Noisy(data.Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + 0.1 * (torch.randn(4) + random.random() + np.random.rand()), Y[index]


class Streamed(data.IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in torch.randperm(len(X)).tolist())


class Module(lightning.LightningModule):
    def __init__(self, lr=0.05):
        super().__init__()
        self.net, self.lr = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1)), lr

    def training_step(self, batch):
        batch = batch["a"] if isinstance(batch, dict) else batch
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.lr)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0, factor=0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}


def shuffled(**options):
    return data.DataLoader(Noisy(), 4, shuffle=True, **options)


def fit(name, saves=None, loader=shuffled, val=None, lr=0.05, every=None, run=None, **options):
    with opened(name, saves, **run or {}) as run:
        callback = for_lightning.KeepbestCallback(run, every_steps=every)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "max_epochs": 2}
        with callback.resuming() as file:
            trainer = lightning.Trainer(callbacks=[callback], **frameworks.lightning_hardware() | quiet | options)
            trainer.fit(Module(lr), loader(), val or data.DataLoader(data.TensorDataset(X, Y), 4), ckpt_path=file)


@pytest.mark.parametrize(
    "options",
    [
        {"val_check_interval": 2},
        {"max_epochs": -1, "max_steps": 12, "every": 4},
        {"val_check_interval": 3, "accumulate_grad_batches": 2},
        {"loader": lambda: data.DataLoader(Streamed(), 4), "val_check_interval": 2},
        {"loader": lambda: shuffled(generator=torch.Generator().manual_seed(3)), "every": 3},
        {"loader": lambda: {"a": shuffled(), "b": data.DataLoader(Noisy(), 10)}, "every": 3},
        {"reload_dataloaders_every_n_epochs": 1, "limit_train_batches": 4, "every": 3},
        pytest.param({"loader": lambda: shuffled(num_workers=1, persistent_workers=True), "every": 3}, marks=SLOW),
    ],
    ids=["validations", "steps", "accumulating", "stream", "generator", "several", "reloading", "processes"],
)
def test_lightning(options):
    assert_resumes_anywhere(lambda name, saves: fit(name, saves, **options))


@pytest.mark.parametrize(
    ("change", "refusal", "key"),
    [
        ({"lr": 0.01}, "which the checkpoint would overwrite", "state"),
        ({"loader": lambda: data.DataLoader(Noisy(), 2, shuffle=True)}, "batches again", "state"),
        ({"loader": lambda: data.DataLoader(data.TensorDataset(X, -Y), 4)}, "trained on other data", "state,data"),
    ],
)
def test_a_resume_that_would_be_another_run_is_refused_until_accepted(change, refusal, key):
    with pytest.raises(Cut):
        fit("first", 1, every=3)
    with pytest.raises(InputError, match=refusal):
        fit("first", **change)
    fit("first", run={"accept": key}, **change)
    assert keepbest.resolve("toy/first@latest").epoch == 2


def test_scores_are_ranked_together_on_the_same_examples_however_they_are_loaded():
    whole = data.TensorDataset(X, Y)
    loaders = {
        "plain": {"val": data.DataLoader(data.Subset(whole, range(8)), 4)},
        "sampled": {"val": data.DataLoader(whole, 3, sampler=data.SubsetRandomSampler(range(8)))},
        "limited": {"val": data.DataLoader(whole, 2), "limit_val_batches": 4},
        "other": {"val": data.DataLoader(whole, 3, sampler=data.SubsetRandomSampler(range(8, 16)))},
        "declared": {"run": {"fingerprint": "mine"}},
    }
    for name, options in loaders.items():
        fit(name, loader=lambda: data.DataLoader(data.Subset(whole, range(6, 20)), 4), max_epochs=1, **options)
    found = {run.name: run._stored for run in keepbest.runs("toy")}
    plain, sampled, limited, other, declared = (found[name].latest.saved.data for name in loaders)
    assert plain == sampled == limited and len({plain, other, declared, None}) == 4
    assert (found["plain"].state.overlap.examples, found["other"].state.overlap.examples) == (2, 8)
    with pytest.raises(InputError, match="validation data"):
        keepbest.resolve("toy@best")


def masking(rows):
    batch = transformers.default_data_collator(rows)
    return batch | {"input_ids": batch["input_ids"].masked_fill(torch.rand(batch["input_ids"].shape) < 0.2, 2)}


def train(name, saves=None, collator=None, callbacks=(), run=None, **options):
    with opened(name, saves, **run or {}) as run:
        options = {"eval_steps": 3, "save_steps": 5, "max_steps": 9} | options
        trainer = frameworks.hugging_face_trainer(f"{name}-{random.SystemRandom().random()}", [*callbacks], **options)
        trainer.data_collator = collator or trainer.data_collator
        trainer.add_callback(callback := for_transformers.KeepbestCallback(run))
        with callback.resuming() as folder:
            trainer.train(resume_from_checkpoint=folder)
    return trainer


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"collator": masking},
        pytest.param({"collator": masking, "gradient_accumulation_steps": 2, "eval_steps": 2}, marks=SLOW),
        pytest.param({"collator": masking, "dataloader_num_workers": 1}, marks=SLOW),
        pytest.param({"save_strategy": "no", "eval_strategy": "epoch", "max_steps": 13}, marks=SLOW),
    ],
    ids=["plain", "masking", "accumulating", "processes", "unsaved"],
)
def test_the_trainer(options, said):
    assert_resumes_anywhere(lambda name, saves: train(name, saves, **options))
    assert bool(re.search("Reading [2-9] batches of this epoch again", said())) == ("collator" in options)


@SLOW
def test_the_trainers_own_best_and_patience_outlast_a_resume_and_retention():
    def worst(name, saves):
        """The Trainer's best is the run's worst, which is its first."""
        best = {"load_best_model_at_end": True, "greater_is_better": True, "eval_steps": 2, "save_steps": 2}
        stopper, kept = transformers.EarlyStoppingCallback(3), {"keep_last": 1, "keep_best": 1}
        return train(name, saves, callbacks=[stopper], run=kept, max_steps=20, **best)

    with pytest.raises(Cut):
        worst("first", 3)
    first, whole = worst("first", None), worst("whole", None)
    assert first.state.global_step == whole.state.global_step == 8
    assert same_weights(first.model.state_dict(), whole.model.state_dict())


@pytest.mark.parametrize(
    ("given", "options"),
    [
        (lambda: (X.numpy(), Y.numpy()), {"batch_size": 4, "validation_split": 0.2}),
        (lambda: (shuffled(),), {"validation_data": (X, Y)}),
        pytest.param(lambda: (shuffled(),), {"validation_data": (X, Y), "steps_per_epoch": 2}, marks=SLOW),
    ],
    ids=["arrays", "loader", "spanning"],
)
def test_keras(given, options):
    def train(name, saves):
        with opened(name, saves) as run:
            model, callback = frameworks.keras_model(), for_keras.KeepbestCallback(run, every_steps=3)
            plateau = keras.callbacks.ReduceLROnPlateau(mode="max", patience=2, factor=0.5)
            start = callback.restore(model)
            model.fit(*given(), epochs=4, initial_epoch=start, callbacks=[callback, plateau], verbose=0, **options)

    assert_resumes_anywhere(train)


@pytest.mark.parametrize(
    ("go", "steps"),
    [
        (lambda more: fit("first", max_epochs=1 + more), [5, 10]),
        (lambda more: train("first", max_steps=3 + 3 * more), [3, 5, 6]),
    ],
    ids=["lightning", "trainer"],
)
def test_a_run_with_no_record_of_its_fit_goes_on_and_keeps_its_scores_in_the_ranking(monkeypatch, go, steps):
    """So it is in format 2."""
    usual = RunWriter._save

    def as_then(run, step, items, metrics, epoch, data):
        usual(run, step, {name: item for name, item in items.items() if name != FIT_ITEM}, metrics, epoch, None)

    with monkeypatch.context() as then:
        then.setattr(RunWriter, "_save", as_then)
        go(0)
    go(1)
    saved = keepbest.runs("toy")[0]._stored.state.checkpoints
    assert [(one.step, one.data) for one in saved] == [(step, None) for step in steps]


def on_this_rank(context, name, saves, framework):
    os.environ |= {"LOCAL_RANK": str(context.peers.rank), "RANK": str(context.peers.rank), "WORLD_SIZE": "2"}
    os.environ |= {"LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "test", "MASTER_ADDR": "127.0.0.1"}
    with contextlib.suppress(Cut):
        if framework == "lightning":
            fit(name, saves, strategy="ddp", devices=2, val_check_interval=2, accumulate_grad_batches=3, max_epochs=3)
        else:
            train(name, saves, collator=masking, eval_steps=2, max_steps=7, ddp_backend="gloo")


@SLOW
@pytest.mark.parametrize("framework", ["lightning", "trainer"])
def test_two_ranks_each_get_their_own_place_and_random_state_back(framework):
    for name, saves in [("whole", None), ("first", 1), ("first", 2), ("first", None)]:
        on_ranks(2, on_this_rank, name, saves, framework)
    first, whole = (keepbest.runs(f"toy/{name}")[0] for name in ("first", "whole"))
    assert [attempt.workers for attempt in first._stored.state.attempts] == [2, 2, 2]
    assert same_weights(first.latest.state_dict(), whole.latest.state_dict())
