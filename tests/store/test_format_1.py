"""What format 1 stored must open in every later release. Never regenerate tests/fixtures/format-1."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import keepbest
from keepbest.data.fingerprint import example_hash
from keepbest.results.comparison import compare
from keepbest.store.documents import FORMAT
from keepbest.store.evaluations import evaluations_of
from keepbest.store.journal import RunJournal
from tests.support.commands import REPOSITORY, cli
from tests.support.stores import unreferenced_files

FIXTURE = REPOSITORY / "tests/fixtures/format-1"


@pytest.fixture
def old(project):
    """A run of two workers that was stopped at step 13, with an evaluation and an alias."""
    shutil.copytree(FIXTURE / "store", project.storage)
    (code,) = (FIXTURE / "store/toy/runs/first/code").iterdir()
    shutil.copytree(code, project.folder, dirs_exist_ok=True)
    return json.loads((FIXTURE / "expected.json").read_text())


def test_it_opens_whole(project, old):
    (run,) = keepbest.runs("toy", project.storage)
    assert (run.status, [found.id for found in run.checkpoints]) == ("stopped", old["ids"])
    assert list(run.history["train_loss"]) == list(range(1, 14))
    assert keepbest.resolve("toy@champion", project.storage) == run.best
    for checkpoint in run.checkpoints:
        assert cli("verify", checkpoint.uri).status == 0
        assert all(checkpoint.state_dict(item) for item in checkpoint.items)
    assert run.latest.state_dict()["4.bias"].tolist() == old["bias at step 13"]

    (stored,) = evaluations_of(project.run())
    again = project.evaluate("toy@champion", recipe="stored")
    assert compare(again, stored).differences["test_loss"].value == pytest.approx(0, abs=1e-6)


def test_it_resumes_to_the_weights_of_an_unbroken_run(project, old):
    run = project.train(recipe="variant0.py:Variant", workers=2)
    assert [attempt.from_step for attempt in run.state.attempts] == [0, 13]
    # To within rounding: the fixture may have been written on another kind of processor.
    torch.testing.assert_close(project.weights()["4.bias"], torch.tensor(old["bias at step 20"]), rtol=1e-3, atol=1e-5)


def test_the_hash_that_fingerprints_are_made_of_never_changes():
    assert (
        example_hash({"x": torch.arange(6.0).view(2, 3), "y": (torch.tensor(1), "é", None, 0.5)}) == 0xF50E5821D2EC13F8
    )


def test_it_gets_entries_of_the_current_format_and_can_be_looked_after(project, old):
    journal, where = RunJournal(project.run().folder), ["--storage", project.storage]
    assert journal.newest().format == 1
    project.evaluate("toy@champion", recipe="stored")
    assert (
        cli("gc", "--yes", "--json", *where).json["removed"]
        == cli("repair", "toy", "--json", *where).json["changes"]
        == []
    )
    assert journal.newest().format == FORMAT and "is toy@champion" in cli("rm", "toy/first", "--yes", *where).err
    assert cli("rm", "toy/first@step=13", "--yes", *where).status == 0
    assert not unreferenced_files(project.run()) and not project.run().best.verify()


def test_whatever_is_added_to_it_has_the_current_format(project, old):
    before = set(Path(project.storage).rglob("*.json"))
    project.train(recipe="variant0.py:Variant")
    project.evaluate("toy@latest", recipe="stored")
    assert cli("promote", "toy@latest", "--force", "--storage", project.storage, "--inline").status == 0
    added = [
        file for file in set(Path(project.storage).rglob("*.json")) - before if not file.name.endswith(".index.json")
    ]
    assert {json.loads(file.read_text())["format"] for file in added} == {FORMAT}
