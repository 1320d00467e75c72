import pytest
import torch

import keepbest
from keepbest.checkpoint import layout
from keepbest.errors import InputError
from keepbest.store.resolution import resolve_all
from tests.support.commands import cli
from tests.support.recipes.toy import Points
from tests.support.stores import promote, write_run

WITH_STATE = """
    def setup(self, run):
        super().setup(run)
        self.shift = keepbest.State(by=torch.zeros(8, device=run.device))
    def train_step(self, batch):
        self.shift.by += 0.01
        return super().train_step(batch)
    def eval_step(self, batch): return super().eval_step(batch | {"x": batch["x"] + self.shift.by})
"""


def test_an_average_is_a_run_with_its_own_score(project, tmp_path, monkeypatch, said):
    monkeypatch.setattr(layout, "FILE_BYTES", 256)  # Several files, with tensors that span them.
    recipe = project.add(WITH_STATE)
    for number, rate in enumerate((0.02, 0.03, 0.04)):
        project.train(run=f"r{number}", recipe=recipe, params__lr=rate, workers=1 + number % 2)
    result = project.average("toy@top=3")
    parts = [keepbest.resolve(one["uri"]).state_dict() for one in result["ingredients"]]
    soup, mean = project.weights("soup"), lambda key: torch.stack([part[key] for part in parts]).mean(0)
    assert len({one["run"] for one in result["ingredients"]}) == 3 and "do not seem to start" not in said()
    for key in ("0.weight", "1.bias", "4.weight"):
        torch.testing.assert_close(soup[key], mean(key))
    assert soup["1.num_batches_tracked"].equal(parts[0]["1.num_batches_tracked"])

    for name in ("r0", "r1", "r2"):
        assert cli("rm", f"toy/{name}", "--yes", "--storage", project.storage).status == 0
    scored = project.evaluate("toy/soup", split="val").record
    assert (
        scored.metrics == pytest.approx(result["best"]["metrics"])
        and scored.data == project.run("soup").best.saved.data
    )
    assert promote(project.run("soup").best).verdict.promoted
    assert cli("export", "toy@champion", tmp_path / "out", "--storage", project.storage).status == 0
    assert "toy/r0@step=" in cli("show", "toy/soup", "--storage", project.storage).out


def test_batch_norm_statistics_are_those_of_the_averaged_weights(project):
    recipe = project.add("""
    def dataset(self, split): return __import__("toy").Points(60, 3, False)
    def eval_step(self, batch):
        self.model.eval()
        return super().eval_step(batch)
    def setup(self, run):
        super().setup(run)
        self.waves = nn.ParameterDict({"gain": torch.zeros(2, 2, dtype=torch.complex64)})
    def train_step(self, batch):
        self.waves["gain"].data += 1j
        return super().train_step(batch)
""")
    project.train(recipe=recipe, epochs=3, params__lr=0.3)
    project.average("toy/first@all")
    assert project.weights("soup", "waves")["gain"][0, 0] == 20j
    soup, points = project.weights("soup"), Points(60, 3, False)
    torch.testing.assert_close(soup["1.running_mean"], (points.x @ soup["0.weight"].T + soup["0.bias"]).mean(0))


def test_greedy_leaves_out_what_does_not_help_and_unrelated_starts_are_named(project, said):
    best = project.train(epochs=3).best
    project.train(run="stranger", seed=7, epochs=1, params__lr=1e-4)
    result = project.average("toy/stranger", "toy/first@all", greedy=True)
    assert result["ingredients"][0]["id"] == best.saved.id and "stranger" in [one["run"] for one in result["left_out"]]
    assert result["best"]["metrics"]["val_loss"] <= best.saved.metrics["val_loss"] + 1e-6
    assert "toy/stranger@step=10 do not seem to start from the same weights" in said()


def test_what_cannot_be_averaged_is_refused_and_leaves_nothing(project):
    project.train(epochs=2)
    wider = project.add("    def setup(self, run): self.model = run.prepare(nn.Sequential(nn.Linear(8, 3)))")
    project.train(run="other", recipe=wider, epochs=1)
    refusals = {
        ("toy/first", "toy/other"): r"shapes differ: model\.0\.weight \(\[\d+, 8\] and",
        ("toy/first", "toy/first@best"): "these references name 1",
        ("toy@top=0",): "a count from 1",
    }
    for refs, message in refusals.items():
        with pytest.raises(InputError, match=message):
            project.average(*refs)
    with pytest.raises(InputError, match="exists already"):
        project.average("toy/first@all", out="toy/other")
    assert project.run("soup") is None


def test_plural_references(tmp_path):
    def named(ref):
        return [str(one).removeprefix("toy/") for one in resolve_all(ref, tmp_path)[0]]

    first, _ = write_run(tmp_path, "a", [0.1, 0.2, 0.5]), write_run(tmp_path, "b", [0.4, 0.3])
    assert named("toy@top=2") == ["a@step=1", "b@step=2"] and named("toy/a@top=2") == ["a@step=1", "a@step=2"]
    assert named("toy@top=3") == ["a@step=1", "a@step=2", "b@step=2"] and len(named("toy@all")) == 5
    assert "several checkpoints" in cli("resolve", "toy/a@all", "--storage", tmp_path).err
    promote(first.latest, "all")  # A name that an alias may have.
    assert named("toy@all") == ["a@step=3"]
