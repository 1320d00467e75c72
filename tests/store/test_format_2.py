"""What format 2 stored must open in every later release. Never regenerate tests/fixtures/format-2."""

import json
import shutil

import pytest
import torch

import keepbest
from keepbest.store.aliases import Alias
from keepbest.store.evaluations import evaluations_of
from keepbest.store.location import Location
from tests.support.commands import REPOSITORY, cli

FIXTURE = REPOSITORY / "tests/fixtures/format-2"


@pytest.fixture
def old(project):
    """As a bucket has it: a sweep, its average and a stopped run that share weights, and a lost run of 17 saves."""
    shutil.copytree(FIXTURE / "store", project.storage)
    (code,) = (FIXTURE / "store/toy/runs/first/code").iterdir()
    shutil.copytree(code, project.folder, dirs_exist_ok=True)
    return json.loads((FIXTURE / "expected.json").read_text())


def test_it_opens_whole(project, old):
    runs = [run for experiment in ("toy", "own") for run in keepbest.runs(experiment, project.storage)]
    assert {f"{run.experiment}/{run.name}": [found.id for found in run.checkpoints] for run in runs} == old["ids"]
    assert all(cli("verify", found.uri).status == 0 for run in runs for found in run.checkpoints)
    assert project.weights()["4.bias"].tolist() == old["bias at step 16"] and runs[-1].status == "lost"
    assert project.weights("soup", "frozen")["weight"].equal(torch.arange(4096.0).view(64, 64))
    assert [point.step for point in project.run().history()["train_loss"]] == list(range(1, 17))
    soup, trial = project.run("soup").state, project.run("s-001")
    assert (soup.tags, len(soup.ingredients), trial.state.trial.values) == ({"team": "vision"}, 2, {"params.lr": 0.02})
    (scored,) = evaluations_of(trial)
    assert list(scored.record.slices["label"]) == ["0", "1", "2"] and list(scored.read_inputs().serving.fields) == ["x"]
    assert Alias(Location(project.storage), "toy", "champion").history()[-1].verdict.charge.left == 364


def test_it_resumes_to_the_weights_of_an_unbroken_run(project, old):
    run = project.train(recipe="variant0.py:Variant", workers=2)
    assert [attempt.from_step for attempt in run.state.attempts] == [0, 16] and not run.latest.verify()
    # To within rounding: the fixture may have been written on another kind of processor.
    torch.testing.assert_close(project.weights()["4.bias"], torch.tensor(old["bias at step 20"]), rtol=1e-3, atol=1e-5)
