import os
import shutil
import subprocess

import pytest
import torch

from keepbest.errors import DamagedCheckpointError, InputError
from tests.support.commands import REPOSITORY, command
from tests.support.stores import flip_a_bit, tensor_file


def test_each_example_counts_once_at_any_number_of_workers_and_batch_size(project):
    from tests.support.recipes.toy import Points

    project.train(params__scored=7, epochs=1)
    data = Points(7, seed=2, augment=False)
    layers = [
        torch.nn.Linear(8, 16),
        torch.nn.BatchNorm1d(16),
        torch.nn.ReLU(),
        torch.nn.Dropout(),
        torch.nn.Linear(16, 3),
    ]
    model = torch.nn.Sequential(*layers).eval()
    model.load_state_dict(project.weights())
    expected = torch.nn.functional.cross_entropy(model(data.x), data.y).item()

    records = [project.evaluate(workers=w, batch_size=b).record for w in (1, 2, 3) for b in (1, 4, 100)]
    for record in records:
        assert record.examples == sum(worker["examples"] for worker in record.workers) == 7
        assert record.metrics["test_loss"] == pytest.approx(expected, rel=1e-6)
    assert len({(record.data, record.metrics["test_accuracy"]) for record in records}) == 1


def test_a_worker_may_have_no_example(project):
    project.train(params__scored=2, epochs=1)
    assert sorted(worker["examples"] for worker in project.evaluate(workers=3).record.workers) == [0, 1, 1]


def test_the_stored_validation_score_is_what_evaluation_gives_later(project):
    run = project.train(workers=2)  # BatchNorm's buffers then differ between the ranks.
    for checkpoint in run.checkpoints:
        record = project.evaluate(checkpoint.uri, split="val").record
        assert record.metrics == pytest.approx(checkpoint.saved.metrics, rel=1e-6)
        assert record.data == checkpoint.saved.data


def test_evaluation_reads_only_the_weights_and_never_opens_the_training_data(project):
    recipe = project.add("""
    def setup(self, run):
        super().setup(run)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1 / run.total_steps)
        self.labels = keepbest.State(names=None)
    def setup_training(self, run):
        super().setup_training(run)
        self.labels.names = ["a", "b"]
    def dataset(self, split):
        assert split != "train" or not hasattr(self.run, "_trains") or self.run._trains
        return super().dataset(split)
    def eval_step(self, batch):
        assert self.labels.names == ["a", "b"]
        return super().eval_step(batch)
""")
    best = project.train(recipe=recipe).best
    for name, item in best.manifest.items.items():
        for path in item.files if name not in ("model", "labels") else ():
            (best.run.folder / path).delete()
    assert project.evaluate().record.examples == 25


def test_a_damaged_checkpoint_fails_evaluation_and_nothing_is_substituted(project):
    flip_a_bit(file := tensor_file(project.train().best))
    with pytest.raises(DamagedCheckpointError, match=file.name):
        project.evaluate(workers=2)


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("{'loss': batch['x'].mean()}", r'one number for a batch of 6.*reduction="none"'),
        ("{'loss': batch['x'].mean().item()}", "one number for a batch of 6"),
        ("{'loss': batch['x']}", r"shape \[6, 8\].*\(sums, counts\)"),
        ("{'loss': batch['x'].flatten()}", "48 values for a batch of 6"),
        ("batch['x'].mean(1)", "returned a Tensor, not a dict"),
        ("{'los': batch['x'].mean(1), 'f1': batch['y']}", "metrics: val_f1, val_los"),
    ],
)
def test_a_wrong_eval_step_or_metric_is_refused_before_any_training(project, output, message):
    recipe = project.add(f"    def eval_step(self, batch): return {output}\n    def train_step(self, batch): 1 / 0")
    with pytest.raises(InputError, match=message):
        project.train(recipe=recipe)
    assert not project.plan().folder.parent.parent.parent.names()


def test_random_data_is_seeded_by_index_alone_and_a_random_step_is_called_out(project, said):
    project.train(recipe=project.add("    def dataset(self, split): return super().dataset('train')"), epochs=1)
    first, second = project.evaluate(batch_size=5).record, project.evaluate(workers=2, loader_workers=1).record
    assert first.data == second.data and first.metrics == pytest.approx(second.metrics, rel=1e-6)
    assert "draws random" not in said()

    project.evaluate(recipe=project.add("    def eval_step(self, batch): return {'loss': torch.rand(len(batch['y']))}"))
    assert "eval_step draws random numbers" in said()


def test_a_changed_recipe_warns_and_the_stored_copy_needs_no_project(project, said):
    project.train(recipe=project.add("    pass"))  # It imports toy.py, which must be stored with it.
    expected = project.evaluate().record.metrics
    with (project.folder / "toy.py").open("a") as file:
        file.write("EDITED = True\n")
    project.evaluate()
    assert "has changed since toy/first was trained" in said()

    shutil.rmtree(project.folder)
    with pytest.raises(InputError, match="Leave recipe=current out"):
        project.evaluate(recipe="current")
    assert project.evaluate(workers=2).record.metrics == pytest.approx(expected, rel=1e-6)


def test_an_unknown_split_is_bad_input(project):
    project.train(epochs=1)
    with pytest.raises(InputError, match=r'dataset\("tset"\) has no such split'):
        project.evaluate(split="tset")


@pytest.mark.slow
def test_someone_who_may_only_read_a_folder_keeps_the_result_at_home(project, tmp_path):
    expected = project.train(epochs=1).best.saved.metrics
    script = """
import json, sys, keepbest
print(json.dumps(keepbest.evaluate("toy", {"split": "val", "recipe": "stored", "device": "cpu"}, sys.argv[1])))
"""
    as_anyone = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.geteuid() == 0 else []
    subprocess.run(["chmod", "-R", "a-w", project.storage], check=True)
    try:
        options = {"prefix": as_anyone, "PYTHONPATH": REPOSITORY, "KEEPBEST_HOME": tmp_path / "theirs"}
        result = command("-c", script, project.storage, program="python", **options).json
    finally:
        subprocess.run(["chmod", "-R", "u+w", project.storage], check=True)
    assert result["metrics"] == pytest.approx(expected) and result["uri"].startswith(str(tmp_path / "theirs"))
