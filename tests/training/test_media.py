"""Text, images and histograms: what they are made of, and how the store keeps them."""

import io
import math
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch

import keepbest
from keepbest.errors import InputError, RecipeError
from keepbest.store.location import Location
from keepbest.store.media import Bins
from keepbest.store.runs import read_run
from keepbest.system.logs import Warnings
from keepbest.training import media
from tests.support.commands import cli
from tests.support.stores import flip_a_bit

RGB = np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8)


def made(value):
    return media.on_host("name", value, Warnings())


def contents(run, name):
    return {one.step: one.read(run.folder) for one in run.logged().media if one.name == name}


@pytest.mark.parametrize(
    "picture",
    [
        RGB,
        RGB / 255,
        RGB[::-1].copy()[::-1],
        RGB.transpose(2, 0, 1),
        RGB.tolist(),
        torch.tensor(RGB),
        (torch.tensor(RGB).permute(2, 0, 1) / 255).requires_grad_(),
        torch.tensor(RGB)[None],
        PIL.Image.fromarray(RGB),
    ],
    ids=range(9),
)
def test_every_usual_form_of_an_image_gives_the_same_pixels(picture):
    assert np.array_equal(made(keepbest.Image(picture)), RGB)


def test_where_both_ends_could_be_channels_a_tensor_has_them_first_and_an_array_last():
    assert made(keepbest.Image(torch.zeros(3, 9, 4))).shape == (9, 4, 3)
    assert made(keepbest.Image(np.zeros((3, 9, 4)))).shape == (3, 9, 4)
    assert made(keepbest.Image(np.eye(3, dtype=bool)))[..., 0].tolist() == (255 * np.eye(3)).tolist()


def test_a_batch_becomes_a_grid_in_reading_order():
    grid = made(keepbest.Image(torch.arange(3).view(3, 1, 1, 1).expand(3, 1, 1, 2)))[..., 0]
    assert grid.tolist() == [[0, 0, 128, 1, 1], [128] * 5, [2, 2, 128, 128, 128]]


def test_values_outside_the_range_are_named_with_the_remedy(said):
    signed = torch.tensor([[-1.0, 0, 1]])
    assert made(keepbest.Image(signed, value_range=(-1, 1))).ravel().tolist() == [0, 128, 255] and not said()
    assert made(keepbest.Image(signed)).ravel().tolist() == [0, 0, 255] and "value_range=(-1, 1)" in said()


def test_a_figure_is_drawn():
    from matplotlib.figure import Figure

    assert made(keepbest.Image(Figure((2, 1), dpi=50, facecolor="red")))[49, 99].tolist() == [255, 0, 0, 255]


def test_later_changes_to_the_values_change_nothing():
    values = torch.full((2, 2), 7, dtype=torch.uint8)
    image, histogram = keepbest.Image(values), keepbest.Histogram(values)
    values.zero_()
    assert made(image).max() == made(histogram).high == 7


def test_a_histogram_agrees_with_numpys_and_counts_what_is_not_finite(monkeypatch):
    monkeypatch.setattr(media, "_VALUES_AT_ONCE", 300)
    values = np.random.default_rng(0).normal(size=1000)
    counts, edges = np.histogram(values, 64)
    found = made(keepbest.Histogram([math.nan, *values, math.inf, -math.inf]))
    assert (found.counts, found.not_finite) == (counts.tolist(), 3) and found.edges == pytest.approx(edges)
    assert made(keepbest.Histogram([2, 2])) == Bins(low=2, high=2, counts=[2], not_finite=0)
    assert made(keepbest.Histogram([math.nan])) == Bins(low=0, high=0, counts=[0], not_finite=1)
    assert made(keepbest.Histogram(torch.tensor([-3e38, 1e30, 3e38]))).counts[::32] == [1, 1]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: keepbest.Image(torch.zeros(1).expand(10**4, 3, 999, 999)), "Scale it down"),
        (lambda: keepbest.Image(torch.zeros(1, 16_001)), "16,000 on a side"),
        (lambda: keepbest.Image(torch.zeros(16, 28, 28)), r"shape \[16, 28, 28\]"),
        (lambda: keepbest.Image(torch.zeros(0, 3, 8, 8)), "shape"),
        (lambda: keepbest.Image(torch.zeros(8)), "shape"),
        (lambda: keepbest.Image("cat.png"), "not this str"),
        (lambda: keepbest.Image(RGB, value_range=(1, 1)), "a low number and a higher one"),
        (lambda: keepbest.Histogram([]), "at least one value"),
        (lambda: keepbest.Histogram(None), "not this NoneType"),
        (lambda: keepbest.Histogram(torch.eye(2).to_sparse()), "to_dense"),
    ],
)
def test_what_cannot_be_shown_is_refused_as_it_is_made(make, cause):
    with pytest.raises(InputError, match=cause):
        make()


def test_long_text_is_refused_in_the_step_that_logs_it(project):
    recipe = project.add("    def train_step(self, batch): return {'story': 'x' * (99_998 + self.run.step)}")
    with pytest.raises(InputError, match='"story" has 100,001 characters'):
        project.train(recipe=recipe)
    with keepbest.open_run("toy/own", storage=project.storage) as run, pytest.raises(InputError, match="100,000"):
        run.log(1, {"story": "x" * 100_001})


def test_each_is_kept_once_from_the_lowest_rank_that_logged_it(project):
    recipe = project.add("""
    def train_step(self, batch):
        self.run.log({"all": f"rank {self.run.rank}"})
        if self.run.rank and self.run.step == 4:
            self.run.log({"second": keepbest.Image(torch.ones(2, 3))})
        return super().train_step(batch)
""")
    run = project.train(recipe=recipe, workers=2, epochs=1)
    assert contents(run, "all") == dict.fromkeys(range(1, 11), b"rank 0")
    assert PIL.Image.open(io.BytesIO(contents(run, "second")[4])).size == (3, 2)


def test_a_loop_of_your_own_logs_them_without_secrets(storage, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_a1b2c3d4e5f6g7h8")
    with keepbest.open_run("toy/own", storage=storage) as run:
        run.log(1, {"loss": 0.5, "note": "first", "grid": keepbest.Image(RGB), "h": keepbest.Histogram([1, 2])})
        run.log(1, {"note": "with hf_a1b2c3d4e5f6g7h8, \ud800 and 損失"})
        with pytest.raises(InputError, match=r"Give the step"):
            run.log({"note": "when?"})
    stored = read_run(Location(run.uri))
    assert contents(stored, "note") == {1: "with ${secret:HF_TOKEN}, \\ud800 and 損失".encode()}
    assert np.array_equal(PIL.Image.open(io.BytesIO(contents(stored, "grid")[1])), RGB)
    assert sum(Bins.parse(contents(stored, "h")[1], "").counts) == 2 and stored.history()["train_loss"]


def test_a_logger_that_outruns_the_store_waits_for_it(tmp_path, monkeypatch):
    monkeypatch.setattr("keepbest.checkpoint.curves._BACKLOG_BYTES", 3 * RGB.nbytes)
    monkeypatch.setattr("keepbest.checkpoint.curves.Watcher.run", lambda self: None)
    with keepbest.open_run("toy/own", storage=tmp_path) as run:
        for step in range(1, 10):
            run.log(step, {"grid": keepbest.Image(RGB)})
            assert len(list(Path(run.uri).glob("media/*"))) == step // 4 * 4


def test_du_copy_gc_and_rm_know_them(project, tmp_path, monkeypatch):
    recipe = project.add("""
    def train_step(self, batch):
        return super().train_step(batch) | {"note": f"{self.run.step} {os.environ.get('TOY_FAULT')}"}
""")
    with monkeypatch.context() as broken, pytest.raises(RecipeError):
        broken.setenv("TOY_FAULT", "raise:14")
        broken.setattr("keepbest.training.pacing._FLUSH_SECONDS", 0)
        broken.setattr("keepbest.training.pacing._CHECK_SECONDS", 0)
        project.train(recipe=recipe)
    run, given = project.train(recipe=recipe), ("--storage", project.storage, "--json")
    files, notes = list(Path(run.folder.uri).glob("media/*")), contents(run, "note")
    assert len(files) == 23 and (notes[10], notes[11], len(notes)) == (b"10 raise:14", b"11 None", 20)
    assert cli("du", "toy/first", *given).json["kinds"]["media"] == sum(file.stat().st_size for file in files)

    flip_a_bit(Location(str(manifest := Path(run.folder.uri, run.latest.saved.manifest))))
    cli("repair", "toy", *given)
    assert cli("gc", "--yes", *given).status == 0 and all(file.exists() for file in files)  # It may be listed again.
    flip_a_bit(Location(str(manifest)))
    cli("repair", "toy", *given)
    assert cli("gc", "--yes", *given).status == 0 and sum(file.exists() for file in files) == 20
    assert cli("copy", "toy/first", tmp_path / "other", *given).status == 0
    assert contents(read_run(Location(str(tmp_path / "other/toy/runs/first"))), "note") == notes
    assert cli("rm", "toy/first", "--yes", *given).status == 0 and not Path(run.folder.uri).exists()


def test_sampling_from_a_model_with_buffers_under_ddp_is_no_change_to_it(project, said):
    recipe = project.add("""
    def after_validation(self, metrics):
        with torch.no_grad():
            self.run.log({"outputs": keepbest.Histogram(self.model.eval()(torch.eye(8)))})
        self.model.train()
""")
    assert len(project.train(recipe=recipe, workers=2).logged().media) == 2 and "scored again" not in said()
