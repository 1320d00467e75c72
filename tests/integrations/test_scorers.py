"""A script with a callback is scored by its own code, on the splits that it trained with."""

import numpy as np
import pytest

from keepbest.errors import InputError
from keepbest.executors import calls
from keepbest.integrations.scorers.base import per_example
from tests.support.commands import cli
from tests.support.projects import FRUGAL

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def script(project, tmp_path, monkeypatch):
    """Gives the overrides that train one of the scripts."""
    monkeypatch.setenv("OWN_SCORES", str(tmp_path / "own.npz"))
    project.config.write_text("{experiment: toy, run: first, device: cpu, checkpoint: {metric: val_loss, mode: min}}")
    return lambda name: {"function": f"{project.folder}/scripts.py:with_{name}", "epochs": 2}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lightning", "the_trainer", "keras"])
def test_the_scores_are_the_trainers_own_and_each_has_an_interval(project, script, tmp_path, name):
    latest = project.train(**script(name)).latest
    own = {key: float(value) for key, value in np.load(tmp_path / "own.npz").items()}
    (tmp_path / "own.npz").unlink()
    record = project.evaluate(latest.uri).record
    assert record.metrics == pytest.approx(own, rel=1e-4) and all(record.intervals.values())
    assert not (tmp_path / "own.npz").exists() and project.run().latest == latest
    validated = project.evaluate(latest.uri, split="val", workers=2).record
    assert validated.metrics == pytest.approx(latest.saved.metrics, rel=1e-4) and validated.data == latest.saved.data
    if name == "keras":  # Its metrics would otherwise mix the resamples of the workers.
        assert np.allclose(
            *([*one.intervals.values()] for one in (record, project.evaluate(latest.uri, workers=2).record))
        )


@pytest.mark.slow
def test_nights_promote_a_script_by_its_stored_code_and_another_cut_is_refused(project, script, monkeypatch):
    def night(run, **params):
        overrides = FRUGAL | script("lightning") | {"storage": project.storage, "run": run, "params": params, "seed": 1}
        return calls.retrain_here(str(project.config), overrides, "champion")["promote"]

    monkeypatch.setenv("CUT", "1")
    assert night("first", lr=0.001)["promoted"]
    file = project.folder / "scripts.py"
    file.write_text(file.read_text().replace("nn.Linear(4, 2)", "nn.Sequential(nn.Linear(4, 2))"))
    assert night("second", lr=1.0)["promoted"]
    monkeypatch.setenv("CUT", "2")
    with pytest.raises(InputError, match=r"trained on at least \d+ of these examples.*accept=state"):
        project.evaluate("toy@champion")
    assert project.evaluate("toy@champion", accept="state").record.examples == 32


def test_a_value_that_is_no_mean_of_its_examples_counts_as_one_unit():
    batch, alone = {"mean": (2.0, 2), "coupled": (5.0, 2)}, [{"mean": (v, 1), "coupled": (0.0, 1)} for v in (1.0, 3.0)]
    found = per_example(batch, alone, 2)
    assert (found["mean"].tolist(), found["coupled"].tolist()) == ([[1, 3], [1, 1]], [[10, 0], [2, 0]])


def test_a_function_that_cannot_open_a_run_is_refused_before_it_is_called(project, script):
    (project.folder / "alone.py").write_text("import torch\ndef main(): raise SystemError\n")
    with pytest.raises(InputError, match="none of its code imports keepbest"):
        project.train(function=f"{project.folder}/alone.py:main")


@pytest.mark.slow
def test_a_scripts_champion_is_not_called_servable_and_exports_as_onnx(project, script, tmp_path):
    project.train(**script("the_trainer"))
    decision = cli("promote", "toy", "--force", "--inline", "--storage", project.storage, "--json").json
    assert decision["promoted"] and decision["serve"] == []
    mlflow, onnx = (
        cli("export", "toy@champion", tmp_path / name, "--format", name, "--storage", project.storage)
        for name in ("mlflow", "onnx")
    )
    assert "has no recipe" in mlflow.err and onnx.status == 0, onnx.err
