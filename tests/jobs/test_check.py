"""`keepbest check` finds what it says it does, and nothing in a sound recipe."""

import json
from pathlib import Path

import pytest

from keepbest.executors.inline.executor import InlineExecutor
from tests.support.commands import REPOSITORY, cli

FAULTS = {
    "a counter": (
        """
    count = 0
    def train_step(self, batch):
        self.count += 1
        return super().train_step(batch | {"x": batch["x"] / self.count})
""",
        "self.count changed during training",
    ),
    "a generator": (
        """
    noise = np.random.default_rng(0)
    def train_step(self, batch):
        return super().train_step(batch | {"x": batch["x"] + self.noise.normal()})
""",
        "noise changed during training",
    ),
    "the batch": (
        """
    def eval_step(self, batch): return super().eval_step(batch | {"x": batch["x"] - batch["x"].mean(0)})
""",
        "val_loss depends on the batch size",
    ),
    "an unused layer": (
        """
    def setup(self, run): super().setup(run); self.model[0].spare = nn.Linear(2, 2, bias=False)
""",
        "model.0.spare.weight got no gradient",
    ),
    "a leak": (
        """
    def dataset(self, split):
        data = super().dataset("train")
        data.augment = False
        return torch.utils.data.Subset(data, range(50) if split == "train" else range(45, 62))
""",
        "5 of 17 validation examples are also in the training data",
    ),
    "another score in evaluation": (
        """
    shift = 0
    def setup_training(self, run): super().setup_training(run); self.shift = 1
    def eval_step(self, batch): return super().eval_step(batch | {"x": batch["x"] + self.shift})
""",
        "when that checkpoint is evaluated",
    ),
    "a warning": (
        '    def eval_step(self, batch): return super().eval_step(batch | {"x": batch["x"] + 0 * torch.rand(())})',
        "draws random numbers",
    ),
}


def check(project, source, *words):
    recipe = project.folder / project.add(source)
    outcome = cli("check", project.config, f"recipe={recipe}", "--storage", project.storage, *words)
    assert not Path(project.storage).exists()
    return outcome


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_found_with_advice(project, monkeypatch, fault):
    monkeypatch.setattr(InlineExecutor, "renew", lambda self: None)  # None of these needs the seconds of a new process.
    source, expected = FAULTS[fault]
    outcome = check(project, source, "--json")
    outcome.status, status = 0, outcome.status
    assert "error" not in outcome.json, outcome.err
    findings = outcome.json["findings"]
    assert (status, outcome.json["ok"]) == (1, False) and all(finding["advice"] for finding in findings)
    assert sum(expected in finding["what"] for finding in findings) == 1, findings
    assert len(findings) <= 2, findings  # The toy has two scores.


def test_weights_that_change_before_their_save_are_not_blamed_on_setup_training(project, monkeypatch):
    monkeypatch.setattr(InlineExecutor, "renew", lambda self: None)
    source = "    def after_validation(self, metrics): self.model[0].weight.data.mul_(0.5)"
    (finding,) = json.loads(check(project, source, "--json").out)["findings"]
    assert "changed between a validation and its save" in finding["what"]


def test_a_snapshot_that_raises_fails_the_rehearsal_as_it_would_the_run(project):
    outcome = check(project, "    def snapshot(self): raise OSError('the share is gone')")
    assert outcome.status == 1 and "the share is gone" in outcome.err


@pytest.mark.slow
def test_state_that_only_a_new_process_loses_shows_in_the_bits(project):
    outcome = check(
        project,
        """
    def train_step(self, batch):
        np.lib.calls = getattr(np.lib, "calls", {})
        np.lib.calls[os.getpid()] = calls = np.lib.calls.get(os.getpid(), 0) + 1
        return super().train_step(batch | {"x": batch["x"] * calls})
""",
        "workers=2",
    )
    assert outcome.status == 1 and "reached other bits at step 6, in model.0.weight" in " ".join(outcome.out.split())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["digits", "gan"])
def test_a_shipped_example_has_no_findings_and_gets_an_estimate(name):
    result = cli("check", REPOSITORY / f"configs/{name}.yaml", "--json").json
    assert (result["ok"], result["findings"]) == (True, [])
    assert result["estimate"]["checkpoints"] == 5 and result["estimate"]["seconds"] > 0 < result["estimate"]["bytes"]
