import itertools
import shutil

import pytest
import torch

import keepbest
from keepbest.store.location import Location
from keepbest.store.pool import Pool
from keepbest.store.upkeep.rm import plan_removal
from tests.support.commands import cli
from tests.support.faults import at_operation
from tests.support.projects import same_weights
from tests.support.stores import adapted, bytes_in, flip_a_bit, own_run

BASE = 128 * 128 * 4
FROZEN = """
    def setup(self, run):
        super().setup(run)
        frozen = [nn.Embedding.from_pretrained(torch.full((128, 128), n + 1.0)) for n in range(4)]
        self.base = run.prepare(nn.Sequential(*frozen, nn.LayerNorm(1)))
"""


def pool_of(storage):
    return Pool(Location(storage) / "toy")


def test_runs_store_a_base_once_and_outlive_each_other(storage):
    runs = [own_run(storage, f"toy/{seed}", 0.1, model=adapted(seed)) for seed in range(3)]
    assert len(pool_of(storage).paths()) == 1 and bytes_in(storage) < 1.6 * BASE
    for gone, run in enumerate(runs, 1):
        assert cli("rm", run, "--yes", "--storage", storage).status == 0
        assert all(not other.latest.verify() for other in runs[gone:])
    assert Location(storage).walk() == []


def test_recipes_share_a_base_across_worker_counts_and_forks(project):
    recipe = project.add(FROZEN)
    project.train(recipe=recipe, epochs=1, workers=2)
    first = pool_of(project.storage).paths()
    project.train(recipe=recipe, run="other", epochs=1, seed=2)
    project.train(recipe=recipe, run="fork", epochs=2, workers=2, fork_from="toy/first@latest")
    assert pool_of(project.storage).paths() == first and len(first) == 2
    cli("rm", "toy/first", "--yes", "--storage", project.storage)
    assert same_weights(project.weights("fork", "base"), project.weights("other", "base"))
    assert project.weights("other", "base")["3.weight"].unique().tolist() == [4]


def test_a_damaged_base_does_not_spread(tmp_path):
    own_run(tmp_path, "toy/first", 0.1)
    flip_a_bit(pool_of(str(tmp_path)).folder / pool_of(str(tmp_path)).paths().pop())
    assert not own_run(tmp_path, "toy/second", 0.1).latest.verify()


def test_a_base_that_is_thawed_leaves_the_pool(tmp_path):
    model = adapted()
    with keepbest.open_run("toy/first", storage=tmp_path, keep_last=1) as run:
        run.restore(model=model)
        run.save(1, model=model)
        run._writer.wait()
        assert pool_of(str(tmp_path)).paths()
        torch.nn.init.normal_(model[0].weight)
        run.save(2, model=model)
    assert not pool_of(str(tmp_path)).paths() and bytes_in(tmp_path) < 1.5 * BASE


def test_a_copied_folder_works_alone(tmp_path):
    own_run(tmp_path / "store", "toy/first", 0.1)
    shutil.copytree(own_run(tmp_path / "store", "toy/second", 0.1).folder.uri, tmp_path / "alone")
    shutil.rmtree(tmp_path / "store")
    assert cli("verify", tmp_path / "alone/checkpoints/step-00000001").status == 0


def test_a_run_copied_from_a_bucket_says_what_it_lacks_and_copy_brings_it(bucket, tmp_path):
    run = own_run(bucket, "toy/first", 0.1)
    for path in run.folder.walk():
        (Location(str(tmp_path / "by-hand")) / path).replace((run.folder / path).read())
    error = cli("verify", tmp_path / "by-hand/checkpoints/step-00000001").err
    assert pool_of(bucket).paths().pop() in error and "keepbest copy" in error

    copied = cli("copy", "toy/first", tmp_path / "other", "--storage", bucket, "--json").json
    assert "already has" in cli("copy", "toy/first", tmp_path / "other", "--storage", bucket).err
    assert copied["best"]["id"] == run.best.saved.id and not (tmp_path / "other/toy/shared").exists()
    resumed = own_run(tmp_path / "other", "toy/first", 0.2)
    assert (
        list(keepbest.runs("toy", tmp_path / "other")[0].history["train_loss"]) == [1, 2]
        and not resumed.latest.verify()
    )


@pytest.mark.slow
@pytest.mark.parametrize("paused", ["the remover", "the writer"])
def test_a_base_is_never_deleted_under_a_run_that_takes_it(tmp_path, monkeypatch, paused):
    monkeypatch.setattr(Location, "link_as", lambda *_: None)  # As in a bucket.
    for number in itertools.count():
        own_run(store := str(tmp_path / str(number)), "toy/old", 0.1)
        plan, made = plan_removal("toy/old", Location(store)), []
        actions = [plan.carry_out, lambda: made.append(own_run(store, "toy/new", 0.1))]  # noqa: B023
        slow, quick = actions if paused == "the remover" else reversed(actions)
        with at_operation(number, quick) as happened:
            slow()
        if not happened:
            break
        assert not made[0].latest.verify(), number
    assert number > 20
