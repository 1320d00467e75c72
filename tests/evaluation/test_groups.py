"""Examples that belong together, from the config to a decision."""

import pytest

from keepbest.errors import InputError
from keepbest.executors import calls
from keepbest.results.comparison import compare

# Twelve patients with twenty rows each. `lr` picks the patients that a model gets right.
PATIENTS = """
    def metrics(self, split):
        import torchmetrics
        return {"recall": torchmetrics.Recall("binary")}
    def eval_step(self, batch):
        patient = batch["index"] % 12
        right = (patient < 7) if self.params.lr > 0.02 else (patient > 6)
        found = {"loss": (~right).float() + 1e-3 * batch["index"] / 240, "recall": (right, torch.ones_like(right))}
        return found | KEY
"""


def promoted(project, run, **overrides):
    given = {"cpus_per_worker": 1, "decisions": False} | overrides
    return calls.promote_here(f"toy/{run}", project.storage, given, None, "champion")


@pytest.mark.parametrize("metric", [{}, {"metric": "test_recall", "mode": "max"}])
def test_a_lead_of_two_patients_promotes_by_row_and_not_by_patient(project, metric):
    given = {"epochs": 1, "params__scored": 240}
    project.train(run="old", recipe=project.add(PATIENTS.replace("KEY", "{}")), params__lr=0.01, **given)
    recipe = project.add(PATIENTS.replace("KEY", "{'patient': patient}"))
    run = project.train(run="new", recipe=recipe, evaluate={"group_by": "patient"}, **given)
    assert "val_patient" not in run.best.saved.metrics and promoted(project, "old", **metric)["promoted"]

    # The champion's rule and its code both know nothing of patients.
    decision = promoted(project, "new")
    assert not decision["promoted"] and decision["reading"] == "cannot tell"
    by_row = compare(project.evaluate("toy/new", group_by=None, slices="patient"), project.evaluate("toy/old"))
    assert by_row.differences[decision["metric"]].reading != "within noise"


def test_a_stored_evaluation_serves_only_with_its_groups_and_a_wrong_key_is_refused(project):
    project.train(recipe=project.add(PATIENTS.replace("KEY", "{'patient': patient}")), epochs=1)
    plain, grouped = project.evaluate(), project.evaluate(reuse=True, group_by="patient")
    assert plain.record.id != grouped.record.id == project.evaluate(reuse=True, group_by="patient").record.id
    assert "25 examples in 12 groups" in grouped.report_file.read().decode()
    with pytest.raises(InputError, match=r'group_by names "patients".*Did you mean "patient"'):
        project.evaluate(group_by="patients")
