"""The recipes in examples/ and the configs in configs/. RoBERTa needs Ray Data, and runs in flows/test_cluster.py."""

import gzip

import numpy as np
import pytest

import keepbest
from keepbest.config.loading import load_config
from keepbest.config.params import settle_params
from keepbest.recipes.importing import UsersCode
from keepbest.recipes.inspection import load_recipe
from keepbest.recipes.source import find_code
from tests.support.commands import REPOSITORY

CONFIGS = REPOSITORY / "configs"


@pytest.mark.parametrize("file", sorted(CONFIGS.glob("*.yaml")), ids=lambda file: file.name)
def test_every_config_is_valid_for_its_recipe(file):
    loaded = load_config(file, {"params.data": "data"} if "params.data=" in file.read_text() else {})
    with (code := UsersCode(find_code(loaded.config.recipe, CONFIGS))).entered():
        recipe = load_recipe(code, ["dataset", "train_step", "eval_step"])
    assert set(settle_params(recipe.Params, loaded.config.params, loaded.origins)) == set(recipe.Params.model_fields)


def test_the_cnn_learns_from_idx_files(project, tmp_path):
    generator = np.random.default_rng(0)
    for name, count in (("train", 360), ("t10k", 50)):
        labels = generator.integers(10, size=count, dtype=np.uint8)
        images = generator.integers(60, size=(count, 28, 28), dtype=np.uint8)
        images[np.arange(count), 2 * labels + 3] = 255  # Each class has a bright row of its own.
        (tmp_path / f"{name}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images.tobytes()))
        (tmp_path / f"{name}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.tobytes()))
    project.config = CONFIGS / "fashion_mnist.yaml"
    project.train(params__data=tmp_path, epochs=4, batch_size=30, device="cpu")

    record = project.evaluate("fashion@best").record
    assert record.examples == 50 and record.metrics["test_accuracy"] > 0.9


def test_the_gan_keeps_both_networks_and_is_chosen_by_sample_quality(project):
    project.config = CONFIGS / "gan.yaml"
    run = project.train(steps=300, checkpoint__every_steps=50)
    scores = [point.value for point in run.history()["val_frechet"]]
    best = keepbest.resolve("gan@best", project.storage)

    assert set(best.items) == {"generator", "critic", "generator_optimizer", "critic_optimizer"}
    assert best.metrics["val_frechet"] == min(scores) < scores[0]
    record = project.evaluate("gan@best", split="val", workers=3).record
    assert record.metrics == pytest.approx(best.metrics, rel=1e-4) and record.intervals == {"val_frechet": None}
