"""`sample_order` may give whole batches, of any size and any number."""

import pytest
import torch

from keepbest.errors import InputError, RecipeError
from tests.support.projects import same_weights

# No dropout, batch norm or noise, so that the number of workers makes no difference.
BUDGETS = """
    def setup(self, run): self.model = run.prepare(nn.Sequential(nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 3)))
    def setup_training(self, run):
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.5)
        self.seen = keepbest.State(losses=[], total=run.total_steps)
    def sample_order(self, epoch, generator):
        sizes = [[1, 25, 7, 29], [3, 30, 2, 9, 18], [61, 1]][epoch - 1]
        return torch.randperm(62, generator=generator).split(sizes)
    def train_step(self, batch):
        total = 0
        for part, share in self.run.accumulate(batch, 2):
            loss = nn.functional.cross_entropy(self.model(part["x"]), part["y"]) * share
            loss.backward()
            total += loss.item()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {"loss": total}
"""


@pytest.mark.parametrize(
    ("workers", "more"),
    [pytest.param(2, {"loader_workers": 1}, marks=pytest.mark.slow), (2, {"strategy": "fsdp"}), (3, {})],
)
def test_uneven_batches_resume_exactly_and_train_as_on_one_worker(project, workers, more):
    recipe = project.add(BUDGETS)
    alone = project.train(run="alone", recipe=recipe, epochs=3)
    given = {"recipe": recipe, "workers": workers, "timeouts__collective_seconds": 20, **more}
    project.train(run="unbroken", epochs=3, **given)
    project.train(epochs=None, steps=6, **given)
    run = project.train(epochs=3, **given)

    assert [(saved.step, saved.epoch) for saved in alone.state.checkpoints] == [(4, 1), (9, 2), (11, 3)]
    assert project.weights("alone", "seen")["total"] == 11
    assert same_weights(project.weights(), project.weights("unbroken"))
    torch.testing.assert_close(project.weights(), project.weights("alone"))
    losses = [[point.value for point in found.history()["train_loss"]] for found in (run, alone)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_batches_that_follow_the_losses_resume_exactly(project):
    recipe = project.add("""
    def sample_order(self, epoch, generator):
        size = 5 + int(self.model[0].weight.abs().sum() * 1000) % 9
        return [list(range(start, start + size)) for start in range(0, 62 - size, size)]
""")
    project.train(run="unbroken", recipe=recipe, epochs=3)
    for steps in (2, 9):
        project.train(recipe=recipe, epochs=None, steps=steps)
    project.train(recipe=recipe, epochs=3)
    assert same_weights(project.weights(), project.weights("unbroken"))


@pytest.mark.parametrize("order", ["[[0, 1], 2]", "[[0, 62]]", "[[0.5]]", "[[]]", "[]"])
def test_what_is_no_order_is_refused(project, order):
    with pytest.raises(InputError, match="whole numbers from 0 to 61, or a list of them for each batch"):
        project.train(recipe=project.add(f"    def sample_order(self, epoch, generator): return {order}"))


def test_batches_from_one_reused_list_and_a_generator_of_the_recipes_own(project):
    recipe = project.add("""
    def setup(self, run): super().setup(run); self.rng = np.random.default_rng(0)
    def sample_order(self, epoch, generator):
        batch = []
        for index in self.rng.permutation(62):
            batch.append(index)
            if len(batch) > 1 and self.rng.random() < 0.15:
                yield batch
                batch.clear()
    def train_step(self, batch):
        if self.run.step == int(os.environ.get("FAIL_AT", 0)): raise ValueError
        return super().train_step(batch | {"x": batch["x"] * (1 + self.run.step / self.run.total_steps)})
""")
    given = {"recipe": recipe, "epochs": 3, "checkpoint__every_steps": 2}
    project.train(run="unbroken", **given)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RecipeError):
        patch.setenv("FAIL_AT", "11")
        project.train(**given)
    project.train(**given)
    first, second = project.weights(item="seen")["indices"][:2]
    assert same_weights(project.weights(), project.weights("unbroken")) and not set(first) & set(second)
