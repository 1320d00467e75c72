"""Import and export, on files that the real libraries wrote."""

import argparse
import contextlib
import dataclasses
import os
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import keepbest
from keepbest.store.location import Location
from tests.support import frameworks
from tests.support.commands import cli
from tests.support.language import write_corpus
from tests.support.models import Tied
from tests.support.projects import same_weights
from tests.support.stores import save_items

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def default_store(project, monkeypatch):
    monkeypatch.setenv("KEEPBEST_STORAGE", project.storage)


def imported(source, *options):
    def files():
        return {path: path.read_bytes() for path in [Path(source), *Path(source).rglob("*")] if path.is_file()}

    before = files()
    result = cli("import", source, "toy/first", *options, "--json").json
    assert files() == before
    return result


@pytest.mark.parametrize(
    "save",
    [
        lambda model, file: torch.save(model.state_dict(), file),
        lambda model, file: torch.save(model.state_dict(), file, _use_new_zipfile_serialization=False),
        lambda model, file: torch.save(torch.compile(nn.DataParallel(model)).state_dict(), file),
        lambda model, file: torch.save({"checkpoint": {"model_state_dict": nn.DataParallel(model).state_dict()}}, file),
        lambda model, file: torch.save((model.state_dict(), torch.optim.SGD(model.parameters()).state_dict()), file),
    ],
    ids=["bare", "legacy", "wrapped", "nested", "tuple"],
)
def test_a_torch_file_comes_in_without_its_wrappers_and_still_tied(tmp_path, save):
    save(model := Tied(), tmp_path / "model.pt")
    state = keepbest.resolve(imported(tmp_path / "model.pt")["latest"]["uri"]).state_dict()
    assert same_weights(state, model.state_dict()) and state["head.weight"] is state["embedding.weight"]


def test_steps_scores_and_optimizers_come_along(tmp_path):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).backward()
    optimizer.step()
    facts = {"global_step": 1200, "epoch": 3, "val_loss": np.float32(0.25), "lr": 0.1, "args": argparse.Namespace(a=1)}
    torch.save(
        {"net": model.state_dict(), "optimizer_state_dict": optimizer.state_dict()} | facts, tmp_path / "all.tar"
    )

    best = imported(tmp_path / "all.tar", "--metric", "val_loss", "--mode", "min")["best"]
    assert (best["step"], best["epoch"], best["metrics"]) == (1200, 3, {"val_loss": 0.25})
    other = nn.Linear(2, 1)
    keepbest.load_checkpoint("toy@best", model=other, optimizer=(restored := torch.optim.Adam(other.parameters())))
    assert restored.state[other.weight]["exp_avg"].equal(optimizer.state[model.weight]["exp_avg"])
    assert "exists already" in cli("import", tmp_path / "all.tar", "toy/first").err


def test_safetensors_from_a_bucket(bucket):
    (Location(bucket) / "old/w.safetensors").write([safetensors.torch.save(state := nn.Linear(2, 1).state_dict())])
    for run, path in [("file", "old/w.safetensors"), ("folder", "old")]:
        assert cli("import", f"{bucket}/{path}", f"toy/{run}").status == 0
        assert same_weights(keepbest.resolve(f"toy/{run}@latest").state_dict(), state)


def test_a_buckets_files_are_fetched_together_and_a_refused_one_leaves_no_run(project, bucket, proxy):
    states = {step: nn.Linear(2, 1).state_dict() for step in (1, 2, 3)}
    for step, state in states.items():
        (Location(bucket) / f"old/checkpoint-{step}/w.safetensors").write([safetensors.torch.save(state)])

    proxy.rule = lambda method, path: 403 if "checkpoint-2/" in path else None
    refused = cli("import", f"{bucket}/old", "toy/first")
    assert refused.status and "checkpoint-2/w.safetensors" in refused.err and project.run() is None

    all_asked_for, met = threading.Barrier(len(states), timeout=10), []

    def once_all_are_asked_for(method, path):
        if method == "GET" and path.endswith("w.safetensors") and not met:
            with contextlib.suppress(threading.BrokenBarrierError):
                met.append(all_asked_for.wait())

    proxy.rule = once_all_are_asked_for
    assert cli("import", f"{bucket}/old", "toy/first").status == 0 and met
    for step, state in states.items():
        assert same_weights(keepbest.resolve(f"toy/first@step={step}").state_dict(), state)


def test_a_lightning_checkpoint(project, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    frameworks.lightning_fit(tmp_path, [saver := ModelCheckpoint(tmp_path, monitor="val_loss")], 2)
    latest = imported(saver.best_model_path)["latest"]
    assert (latest["step"], latest["epoch"], latest["params"]) == (10, 2, {"width": 3})
    assert frameworks.score_with(project, latest["uri"], "Lightning") == pytest.approx(latest["metrics"]["val_loss"])

    later = torch.load(saver.best_model_path) | {"global_step": 15}  # As `save_checkpoint` writes after a worse epoch.
    torch.save(later, tmp_path / "final.ckpt")
    assert cli("import", tmp_path / "final.ckpt", "toy/final", "--json").json["latest"]["metrics"] == {}


def test_a_hugging_face_trainers_folders(project, tmp_path):
    frameworks.hugging_face_trainer(tmp_path / "out", []).train()
    result = imported(tmp_path / "out", "--metric", "val_loss", "--mode", "min")

    assert [found["step"] for found in result["checkpoints"]] == [4, 8, 12]
    assert frameworks.score_with(project, "toy@best", "Roberta") == pytest.approx(result["best"]["metrics"]["val_loss"])
    assert cli("import", tmp_path / "out/checkpoint-8", "toy/one", "--json").json["step"] == 8


@pytest.mark.parametrize("way", ["imported", "saved"])
def test_a_transformers_model_goes_out_as_a_folder_with_identical_outputs(tmp_path, way):
    from transformers import AutoModelForMaskedLM, AutoTokenizer

    model, tokenizer = frameworks.roberta().eval(), AutoTokenizer.from_pretrained(write_corpus(tmp_path))
    if way == "imported":
        model.save_pretrained(tmp_path / "model", max_shard_size="2KB")
        tokenizer.save_pretrained(tmp_path / "model")
        imported(tmp_path / "model")
    else:
        with keepbest.open_run("toy/first") as run:
            run.save(1, model=torch.compile(model), tokenizer=tokenizer)
    assert cli("export", "toy@latest", tmp_path / "exported").status == 0

    again, tokens = AutoModelForMaskedLM.from_pretrained(tmp_path / "exported"), torch.arange(3, 9)[None]
    assert again(tokens).logits.equal(model(tokens).logits)
    assert AutoTokenizer.from_pretrained(tmp_path / "exported")("the best").input_ids == tokenizer("the best").input_ids


def test_an_export_loads_strictly_without_keepbest(project, tmp_path):
    uri = save_items(project.storage, model=(model := Tied()), average=nn.Linear(1, 1), loss=nn.MSELoss())
    assert cli("export", uri, tmp_path / "all", "--json").json["files"] == ["average.safetensors", "model.safetensors"]
    assert cli("export", uri, tmp_path / "one", "--item", "average", "--json").json["files"] == ["model.safetensors"]
    assert "not empty" in cli("export", uri, tmp_path / "all").err

    (again := Tied()).load_state_dict(safetensors.torch.load_file(tmp_path / "all/model.safetensors"))
    assert again(torch.arange(3)).equal(model(torch.arange(3)))


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@dataclasses.dataclass
class Settings:
    width: int = 3


def test_a_hydra_config_comes_along_as_plain_values_and_shelters_no_other_object(project, tmp_path):
    import omegaconf

    config = omegaconf.OmegaConf.create({"net": Settings(), "sizes": [1, {"home": "${oc.env:HOME}"}], "none": None})
    state = {"state_dict": Tied().state_dict(), "pytorch-lightning_version": "2", "hyper_parameters": config}
    torch.save(state | {"hparams_type": type(config)}, file := tmp_path / "last.ckpt")
    assert imported(file)["params"] == {"net": {"width": 3}, "sizes": [1, {"home": "${oc.env:HOME}"}], "none": None}
    torch.save(state | {"x": [Trap(tmp_path / "sprung")]}, file)
    assert "posix.mkdir" in cli("import", file, "toy/second").err and not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("inside", ["", "checkpoints"])
def test_accelerates_states_come_in_their_order(tmp_path, inside):
    import accelerate

    naming = accelerate.utils.ProjectConfiguration(str(tmp_path / "old"), automatic_checkpoint_naming=True, iteration=9)
    accelerator = accelerate.Accelerator(cpu=True, project_config=naming)
    model = accelerator.prepare(nn.Linear(1, 1))
    for value in (1, 2):
        model.bias.data.fill_(value)
        accelerator.save_state()
    imported(tmp_path / "old" / inside)
    assert [one.state_dict()["bias"].item() for one in keepbest.runs("toy")[0].checkpoints] == [1, 2]


def cut_short(file):
    torch.save(Tied().state_dict(), file)
    file.write_bytes(file.read_bytes()[:900])


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (
            lambda file: torch.save({"model": Tied().state_dict(), "x": Trap(file.with_name("sprung"))}, file),
            "posix.mkdir",
        ),
        (lambda file: torch.save(nn.Linear(1, 1), file), "pickled objects (torch.nn.modules.linear.Linear)"),
        (lambda file: torch.save({}, file), "holds no model weights"),
        (lambda file: file.touch(), "is empty"),
        (cut_short, "cut short"),
        (
            lambda file: file.write_text("version https://git-lfs.github.com/spec/v1"),
            "not a file that torch.save wrote",
        ),
        (lambda file: file.mkdir(), "holds no weights file"),
        (lambda file: None, "There is no file or folder"),
    ],
)
def test_an_empty_or_unsafe_checkpoint_is_refused_with_the_cause(project, tmp_path, write, message):
    write(tmp_path / "old.pt")
    outcome = cli("import", tmp_path / "old.pt", "toy/first")
    assert outcome.status == 2 and message in outcome.err
    assert not (tmp_path / "sprung").exists() and not Path(project.storage).exists()
