"""State that formats 2 and 3 stored must come back in every later release. Never regenerate their fixtures."""

import json
import shutil

import pytest
import torch

import keepbest
from tests.support.commands import REPOSITORY

FOR_THE_CPU = pytest.mark.host_only("The stored recipe makes its tensors on the CPU.")


def opened(project, fixture, run):
    """Copies the store and the run's code, and returns what the release that wrote them came to."""
    folder = REPOSITORY / "tests/fixtures" / fixture
    shutil.copytree(folder / "store", project.storage)
    (code,) = (folder / f"store/toy/runs/{run}/code").iterdir()
    shutil.copytree(code, project.folder, dirs_exist_ok=True)
    return json.loads((folder / "expected.json").read_text())[run]


def assert_ends_as_expected(project, run, expected):
    """To within rounding, since the fixture may have been written on another kind of processor."""
    for name, values in expected["weights at step 26"].items():
        torch.testing.assert_close(project.weights(run)[name], torch.tensor(values), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("fixture", "run", "recipe"),
    [
        pytest.param("format-2-state", "loose", "Loose", marks=FOR_THE_CPU),
        ("format-2-state", "stream", "Streamed"),
        pytest.param("format-3", "loose", "Shared", marks=FOR_THE_CPU),
        ("format-3", "stream", "Streamed"),
    ],
)
def test_loose_state_a_first_state_and_a_streams_place_come_back(project, monkeypatch, fixture, run, recipe):
    expected = opened(project, fixture, run)
    monkeypatch.setenv("ORDER", "012")  # The run's first process had its labels in another order.

    stored = project.run(run).latest
    assert stored.saved.id == expected["id"] and not stored.verify()
    scores = project.evaluate(stored.uri, split="val", recipe="stored").record.metrics
    assert scores["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-4)

    for steps in (19, 26):  # The second resume is of what this release makes of the older state.
        project.train(run=run, recipe=f"untidy.py:{recipe}", epochs=None, steps=steps)
    assert_ends_as_expected(project, run, expected)


def test_a_run_that_lost_a_hook_resumes_once_that_is_accepted(project):
    expected = opened(project, "format-2-state", "hooked")
    given = {"run": "hooked", "recipe": "untidy.py:Hooked", "epochs": None, "steps": 26}
    with pytest.raises(keepbest.InputError, match=r"(?s)hook 1 of self.model.weight.*accept=state"):
        project.train(**given)
    project.train(accept="state", **given)
    assert_ends_as_expected(project, "hooked", expected)
