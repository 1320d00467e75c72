"""The recipes in examples/ and the configs in configs/. RoBERTa needs Ray Data, and runs in flows/test_cluster.py."""

import gzip

import numpy as np
import pytest
import torch

import keepbest
from keepbest.config.loading import load_config
from keepbest.config.params import settle_params
from keepbest.recipe.importing import UsersCode
from keepbest.recipe.inspection import build, load_recipe
from keepbest.recipe.source import find_code
from keepbest.store.location import Location
from tests.support.commands import REPOSITORY, cli
from tests.support.language import write_corpus

CONFIGS = REPOSITORY / "configs"


@pytest.mark.parametrize("file", sorted(CONFIGS.glob("*.yaml")), ids=lambda file: file.name)
def test_every_config_is_valid_for_its_recipe(file):
    loaded = load_config(file, {"params.data": "data"} if "params.data=" in file.read_text() else {})
    with (code := UsersCode(find_code(loaded.config.recipe, CONFIGS))).entered():
        recipe = load_recipe(code, ["dataset", "train_step", "eval_step"])
    assert set(settle_params(recipe.Params, loaded.config.params, loaded.origins)) == set(recipe.Params.model_fields)


@pytest.mark.slow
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


@pytest.mark.slow
def test_the_gan_keeps_both_networks_and_is_chosen_by_sample_quality(project):
    project.config = CONFIGS / "gan.yaml"
    run = project.train(steps=300, checkpoint__every_steps=50)
    scores = [point.value for point in run.history()["val_frechet"]]
    best = keepbest.resolve("gan@best", project.storage)

    assert set(best.items) == {"generator", "critic", "generator_optimizer", "critic_optimizer"}
    assert best.metrics["val_frechet"] == min(scores) < scores[0]
    assert [one.step for one in run.logged().media if one.name == "samples"] == [*range(50, 301, 50)]
    record = project.evaluate("gan@best", split="val", workers=3).record
    assert record.metrics == pytest.approx(best.metrics, rel=1e-4) and record.intervals == {"val_frechet": None}


@pytest.mark.slow
def test_the_language_model_warms_up_learns_its_text_and_resumes_to_the_same_samples(project, tmp_path):
    (tmp_path / "book.txt").write_text("".join(f"The {number} cats. " for number in range(1000)))
    project.config = CONFIGS / "characters.yaml"
    small = {
        "params": {"data": tmp_path / "book.txt", "length": 16, "width": 32, "layers": 1, "warm_up": 10, "lr": 0.02}
    }
    given = small | {"steps": 60, "device": "cpu", "checkpoint__every_steps": 30, "workers": 2}
    runs = [
        project.train(run="whole", **given),
        project.train(run="fork", fork_from="characters/whole@step=30", **given),
    ]

    [whole, fork] = ([one.read(run.folder) for one in run.logged().media if one.name == "sample"] for run in runs)
    assert whole[1:] == fork and whole[1].count(b" cats. The ") > 5
    rates = [point.value for point in runs[0].history()["lr/optimizer"]]
    assert rates[0] == pytest.approx(0.002) and rates.index(max(rates)) == 9


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_lora_run_resumes_forks_and_exports_both_ways(project, tmp_path):
    import peft
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(write_corpus(tmp_path))
    sizes = transformers.GPT2Config(vocab_size=len(tokenizer), n_embd=16, n_layer=1, n_head=2)
    for part in (transformers.GPT2LMHeadModel(sizes), tokenizer):
        part.save_pretrained(tmp_path / "base")
    project.config = CONFIGS / "lora.yaml"
    given = {"params__data": tmp_path, "params__base": str(tmp_path / "base"), "params__length": 16, "steps": 60}
    first = project.train(run="first", **given)
    for name, rate in (("same", 1e-3), ("slower", 1e-4)):
        project.train(run=name, fork_from="lora/first@step=30", params__lr=rate, **given)
    same, slower = (keepbest.resolve(f"lora/{name}@latest", project.storage) for name in ("same", "slower"))
    assert same.metrics == first.latest.saved.metrics and same.metrics["val_loss"] < slower.metrics["val_loss"]

    tokens = torch.tensor(tokenizer((tmp_path / "valid.txt").read_text(), add_special_tokens=False).input_ids)
    blocks, load = tokens[: len(tokens) // 16 * 16].view(-1, 16), transformers.AutoModelForCausalLM.from_pretrained
    assert cli("export", slower.uri, tmp_path / "adapter").status == 0
    assert cli("export", slower.uri, tmp_path / "merged", "--merge").status == 0
    for model in (
        peft.PeftModel.from_pretrained(load(tmp_path / "base"), tmp_path / "adapter"),
        load(tmp_path / "merged"),
    ):
        assert model(blocks, labels=blocks).loss.item() == pytest.approx(slower.metrics["val_loss"], abs=1e-5)


@pytest.mark.slow
def test_the_regressor_learns_from_a_table_with_categories_and_gaps(project, tmp_path):
    from sklearn.datasets import load_diabetes

    table = load_diabetes(as_frame=True, scaled=False).frame
    table["sex"] = table["sex"].map({1: "one", 2: "other"})
    table.loc[::9, ["sex", "bp"]] = None
    table.to_csv(tmp_path / "table.csv", index=False, encoding="utf-8-sig")
    project.config = CONFIGS / "diamonds.yaml"
    project.train(params__data=tmp_path / "table.csv", params__target="target", batch_size=32, epochs=8)
    assert project.evaluate("diamonds@best").record.metrics["test_r2"] > 0.25


def test_a_tables_rows_keep_their_split_and_their_ids_when_it_grows_by_a_row_of_gaps(tmp_path):
    from keepbest.examples.table import Regressor

    def ids():
        recipe = build(Regressor, {"data": file, "target": "price"})
        return [recipe.example_ids(split) for split in ("train", "val", "test")]

    rows = "".join(f"{row % 7},{row % 2 == 0},{row // 2},{row}\n" for row in range(200))
    (file := tmp_path / "homes.csv").write_text(f"rooms,garden,area,price\n{rows}")
    before = ids()
    file.write_text(f"{file.read_text()},,,260.5\n")
    assert all(then and now[: len(then)] == then for then, now in zip(before, ids(), strict=True))


@pytest.mark.slow
def test_the_ranker_is_scored_by_query(project):
    project.config = CONFIGS / "retrieval.yaml"
    project.train(epochs=2)
    found = project.evaluate("retrieval@best").to_json()
    assert found["groups"] * 20 == found["examples"] and found["intervals"]["test_ndcg"][0] > 0.8


@pytest.mark.slow
def test_the_speller_is_scored_by_what_it_generates(project, tmp_path):
    project.config = CONFIGS / "spelling.yaml"
    project.train(steps=300)
    assert project.evaluate("spelling@best").record.intervals["test_bleu"][0] > 0.8
    (tmp_path / "asked.csv").write_text("number\n2417\n")
    result = project.predict(Location(str(tmp_path / "out")), "spelling@best", str(tmp_path / "asked.csv"), "jsonl")
    assert "two thousand four hundred" in (tmp_path / "out" / result["files"][0]).read_text()
