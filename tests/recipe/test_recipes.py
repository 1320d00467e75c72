import collections
import math
import zlib
from pathlib import Path

import pytest
import torch

import keepbest
from keepbest.data import batches
from keepbest.data.fetching import BatchRequest, Fetcher
from keepbest.data.sampler import shuffled
from keepbest.errors import InputError
from tests.support.stores import steps


def test_checkpoints_are_named_by_their_true_step_and_hold_every_item(project):
    run = project.train(epochs=None, steps=17, checkpoint__every_steps=5, checkpoint__keep_last=None)
    (info,) = keepbest.runs("toy", project.storage)

    assert (run.folder / "checkpoints").names() == [f"step-{step:08d}" for step in (5, 10, 15, 17)]
    assert [(found.step, found.epoch) for found in info.checkpoints] == [(5, 1), (10, 1), (15, 2), (17, 2)]
    assert set(info.latest.items) == {"model", "optimizer", "scheduler", "seen"}
    assert list(info.history["train_loss"]) == list(range(1, 18))
    assert info.history["val_loss"] == {found.step: found.metrics["val_loss"] for found in info.checkpoints}
    assert (info.status, info.params["lr"]) == ("finished", 0.05)


def test_a_validated_step_is_always_saved_and_other_saves_have_no_score(project):
    run = project.train(checkpoint__every_steps=8, validation__every_epochs=1, checkpoint__keep_last=None)
    assert [(saved.step, bool(saved.metrics)) for saved in run.state.checkpoints] == [
        (8, False),
        (10, True),
        (16, False),
        (20, True),
    ]


def test_a_run_without_a_metric_needs_no_validation_data(project):
    recipe = project.add("    def dataset(self, split): return {'train': super().dataset('train')}[split]")
    run = project.train(recipe=recipe, checkpoint=None)
    assert (steps(run), run.best) == ([10, 20], None)


def test_an_overridden_fit_still_ends_with_a_checkpoint_and_may_save_twice(project):
    recipe = project.add("""
    def fit(self, run):
        for batch in run.batches():
            self.train_step(batch)
            if run.step == 3:
                run.save(); run.save(); run.validate(); run.save()
            if run.step == 7:
                break
""")
    run = project.train(recipe=recipe)
    assert [(saved.step, bool(saved.metrics)) for saved in run.state.checkpoints] == [(3, True), (7, False)]
    assert not run.best.verify()


def test_an_epoch_takes_each_example_at_most_once_and_epochs_differ(project):
    project.train()
    seen = project.weights(item="seen")["indices"]
    first, second = ([index for batch in epoch for index in batch] for epoch in (seen[:10], seen[10:]))
    assert len(set(first)) == len(set(second)) == 60 and first != second


def test_the_shuffle_never_changes():
    assert shuffled(10, seed=1, epoch=1).tolist() == [6, 9, 4, 5, 2, 0, 7, 8, 3, 1]
    assert zlib.crc32(shuffled(10**6, seed=1, epoch=1).astype("<i8").tobytes()) == 2016275489


def test_sample_order_and_collate_are_used(project):
    recipe = project.add("""
    def sample_order(self, epoch, generator): return [epoch] * 6 + [61] * 7
    def collate(self, examples): return super().collate(examples[::2])
""")
    project.train(recipe=recipe, checkpoint=None)
    assert project.weights(item="seen")["indices"] == [[1] * 3, [61] * 3, [2] * 3, [61] * 3]


def test_a_snapshot_is_taken_once_for_every_rank_and_resume(project):
    recipe = project.add("""
    def snapshot(self): return {"at": time.time_ns()}
    def train_step(self, batch): return super().train_step(batch) | {"at": self.run.snapshot["at"] % 2**20}
""")
    project.train(recipe=recipe, workers=2, epochs=1)
    run = project.train(recipe=recipe, workers=2)
    assert {point.value for point in run.history()["train_at"]} == {run.start.snapshot["at"] % 2**20}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("self.heads = [nn.Linear(1, 1)]", "self.heads holds a Linear that would not be saved"),
        ("self.by_name = {'a': (torch.optim.SGD(self.model.parameters()),)}", "self.by_name holds a SGD"),
        ("self.temperature = nn.Parameter(torch.ones(1))", "self.temperature holds a Parameter"),
        ("self.other = torch.optim.SGD(nn.Linear(1, 1).parameters())", "belongs to no module"),
        ("del self.model, self.optimizer, self.scheduler", "Refusing to save an empty checkpoint"),
        ("run.save()", "only inside fit"),
    ],
)
def test_state_that_would_silently_not_be_saved_is_refused(project, body, message):
    recipe = project.add(f"    def setup_training(self, run):\n        super().setup_training(run); {body}")
    with pytest.raises(InputError, match=message):
        project.train(recipe=recipe)
    assert not list(Path(project.storage).glob("*"))


def test_an_item_made_during_fit_is_refused(project):
    recipe = project.add("    def train_step(self, batch): self.late = nn.Linear(1, 1)")
    with pytest.raises(InputError, match=r"self\.late was created during fit"):
        project.train(recipe=recipe)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("class R: pass", "is not a recipe"),
        ("class Rr(keepbest.Recipe): pass", 'has no "R".* It defines: Rr'),
        ("class R(keepbest.Recipe):\n def setup(self, run): pass", "has no dataset or train_step or eval_step method"),
        ("import no_such_library", r'(?s)mine.py", line 2.*No module named .no_such_library.'),
        ("def (:", "mine.py:2: not valid Python"),
    ],
)
def test_a_broken_recipe_is_refused_before_the_run_is_claimed(project, source, message):
    (project.folder / "mine.py").write_text(f"import keepbest\n{source}")
    with pytest.raises(InputError, match=message):
        project.train(recipe="mine.py:R")
    assert project.run() is None


@pytest.mark.slow
def test_a_recipe_in_a_package_is_stored_with_what_it_imports(project):
    package = project.folder / "mypackage"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "unused.py").touch()
    (package / "base.py").write_text("from toy import Toy as Base")
    (package / "main.py").write_text("from .base import Base\nclass R(Base): pass")
    project.config.write_text(project.config.read_text().replace("toy.py:Toy", "mypackage.main:R"))

    code = project.train(forked=True, epochs=1).start.code
    assert set(code.files) == {"mypackage/__init__.py", "mypackage/base.py", "mypackage/main.py", "toy.py"}


def test_batches_keep_their_structure_and_text():
    Pair = collections.namedtuple("Pair", "x names")
    batch = {"pair": Pair(torch.arange(4), ["a", "b", "c", "d"]), "rest": [torch.tensor(7), "text", None]}
    part = batches.rows(batch, 1, 3, 4)
    assert (part["pair"].x.tolist(), part["pair"].names, part["rest"]) == ([1, 2], ["b", "c"], [7, "text", None])


def test_micro_batches_cut_ragged_lists_by_example():
    ragged = [torch.ones(5), torch.ones(3)]
    sequences, labels = batches.rows([ragged, torch.arange(2)], 1, 2, 2)
    assert ([len(one) for one in sequences], labels.tolist()) == ([3], [1])
    with pytest.raises(InputError, match="each of its 4 examples"):
        batches.rows({"packed": torch.ones(9)}, 0, 2, 4)


def test_a_packed_sequence_moves_itself():
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)])
    moved = batches.to_device({"packed": packed, "x": torch.ones(1)}, torch.device("meta"))
    assert moved["x"].is_meta and moved["packed"].data.is_meta and moved["packed"].batch_sizes.is_cpu


def test_workers_that_bypass_ddp_are_refused_before_they_save_a_mixture(project):
    recipe = project.add("""
    def train_step(self, batch):
        self.optimizer.zero_grad()
        self.model.get_submodule("module.0")(batch["x"]).square().mean().backward()
        self.optimizer.step()
""")
    with pytest.raises(InputError, match=r"model\.0\.weight differs between the workers"):
        project.train(recipe=recipe, workers=2)
    assert not project.run().checkpoints


def test_a_prepared_module_behaves_as_the_plain_one_and_scoring_undoes_its_own_eval(project):
    recipe = project.add("""
    def setup(self, run):
        class Net(nn.Linear):
            temperature, merged = 0, False
            def train(self, mode=True):
                self.merged = not mode
                return super().train(mode)
        self.model = run.prepare(Net(8, 3))
        self.alias = keepbest.State(bias=self.model.bias)
    def train_step(self, batch):
        self.model.temperature = self.run.step
        assert self.model.module.temperature == self.run.step and not self.model.merged
        return super().train_step(batch)
""")
    project.train(recipe=recipe, workers=2, epochs=1)
    assert not project.train(recipe=recipe, workers=2).state.damaged


def test_a_change_after_the_loop_is_scored_and_saved(project):
    recipe = project.add("""
    def fit(self, run):
        super().fit(run)
        self.model[4].weight.data.zero_(), self.model[4].bias.data.zero_()
        run.save()
""")
    run = project.train(recipe=recipe)
    assert steps(run) == [10, 20, 20] and not project.weights()["4.weight"].any()
    assert run.checkpoints[1].saved.metrics["val_loss"] < 1  # The weights before the change scored better, and stay.
    assert run.latest.saved.metrics["val_loss"] == pytest.approx(math.log(3))


def test_tensors_in_memory_give_the_batch_that_collating_their_examples_would():
    data = torch.utils.data.TensorDataset(torch.rand(5, 9).T, torch.arange(9))
    request, collate = BatchRequest([7, 0, 7], ""), keepbest.Recipe().collate
    quick, general = (Fetcher(dataset, collate)[request].batch for dataset in (data, list(data)))
    assert type(quick) is type(general)
    torch.testing.assert_close(quick, general, rtol=0, atol=0, check_stride=True)
