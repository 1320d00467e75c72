"""Sharding, accumulation, mixed precision and compilation."""

import pytest
import torch

import keepbest
from tests.support.projects import same_weights

SHARDED = """
    def setup(self, run):
        layers = [nn.Linear(8, 7), nn.Tanh(), nn.Dropout(0.1), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 7)]
        layers.append(nn.Linear(7, 3))
        layers[5].weight = layers[3].weight
        self.model = run.prepare(nn.Sequential(*layers))
    def train_step(self, batch):
        held = sum(p.to_local().numel() if hasattr(p, "to_local") else p.numel() for p in self.model.parameters())
        return super().train_step(batch) | {"held": held / sum(p.numel() for p in self.model.parameters())}
"""


def test_fsdp_saves_each_ranks_slices_resumes_exactly_and_loads_anywhere(project):
    options = {"recipe": project.add(SHARDED), "strategy": "fsdp", "workers": 2, "params__scored": 7}
    first = project.train(epochs=1, **options)
    slices = first.latest.index("optimizer").parts[0].tensors["state/model.0.weight/exp_avg"].slices
    assert [(found.start, found.stop, ".r1-" in found.file) for found in slices] == [(0, 32, False), (32, 56, True)]
    assert first.history()["train_held"][-1].value == pytest.approx(0.5)

    project.train(**options)
    project.train(run="unbroken", **options)
    assert same_weights(project.weights(), project.weights("unbroken"))
    weights = project.weights()
    assert weights["5.weight"] is weights["3.weight"]

    # Three workers have 3, 2 and 2 examples, and so different numbers of batches.
    sharded = project.evaluate("toy/first@latest", strategy="fsdp", workers=3, batch_size=3, split="val").record
    assert sharded.examples == 7 and sharded.metrics == pytest.approx(project.run().latest.saved.metrics, rel=1e-5)
    assert project.evaluate("toy/first@latest", split="val").record.metrics == pytest.approx(sharded.metrics, rel=1e-5)


@pytest.mark.slow
def test_a_sharded_checkpoint_resumes_on_other_workers_and_under_ddp(project):
    steady = (
        SHARDED.replace("0.1", "0").replace("    def train_step", "    def unused")
        + """
    def train_step(self, batch):
        self.optimizer.zero_grad()
        nn.functional.cross_entropy(self.model(batch["x"]), batch["y"]).backward()
        self.optimizer.step()
"""
    )
    options = {"recipe": project.add(steady), "epochs": None}
    for steps, strategy, workers in [(4, "fsdp", 2), (8, "fsdp", 3), (12, "ddp", 2), (16, "fsdp", 2)]:
        project.train(steps=steps, strategy=strategy, workers=workers, **options)
    project.train(run="alone", steps=16, **options)
    torch.testing.assert_close(project.weights(), project.weights("alone"), rtol=1e-3, atol=1e-4)


ACCUMULATING = """
    class Params(Toy.Params):
        parts: int = 2
        mixed: bool = False
    def setup(self, run):
        self.model = run.prepare(nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2 * self.params.mixed), nn.Linear(16, 3)))
        if self.params.mixed:
            self.model = torch.compile(self.model, backend="aot_eager")
        self.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=3, enabled=self.params.mixed)
    def train_step(self, batch):
        for part, share in self.run.accumulate(batch, self.params.parts):
            with torch.autocast("cpu", torch.bfloat16, enabled=self.params.mixed):
                loss = nn.functional.cross_entropy(self.model(part["x"]), part["y"])
            self.scaler.scale(loss * share).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
"""


def test_uneven_micro_batches_add_up_to_the_whole_batch(project):
    recipe = project.add(ACCUMULATING)
    project.train(recipe=recipe, workers=2, epochs=1)
    project.train(recipe=recipe, run="whole", params__parts=1, epochs=1)
    torch.testing.assert_close(project.weights(), project.weights("whole"), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_accumulation_mixed_precision_and_compilation_resume_exactly(project):
    options = {"recipe": project.add(ACCUMULATING), "workers": 2, "params__mixed": True, "epochs": None}
    for run, steps in [("first", 7), ("first", 14), ("unbroken", 14)]:
        project.train(run=run, steps=steps, **options)
    assert same_weights(project.weights(), project.weights("unbroken"))
    assert project.weights(item="scaler")["scale"] == 64
    assert list(keepbest.resolve("toy/first", project.storage).state_dict()) == [
        "0.weight",
        "0.bias",
        "2.weight",
        "2.bias",
    ]
