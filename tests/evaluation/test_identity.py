"""A score belongs to exactly the stored weights, code and data."""

import functools
import shutil

import numpy as np
import pytest

from keepbest.errors import InputError
from tests.support.stores import steps

SCALED = """
    def eval_step(self, batch):
        from pathlib import Path
        return super().eval_step(batch | {{"x": batch["x"] * float({})}})
"""


def loss(evaluation):
    return evaluation.record.metrics["test_loss"]


@pytest.mark.parametrize("opening", ['(Path(__file__).parent / "scale.txt").read_text()', 'open("scale.txt").read()'])
def test_a_small_file_beside_the_code_is_stored_and_is_part_of_the_recipe(project, monkeypatch, said, opening):
    monkeypatch.chdir(project.folder)
    recipe, file = project.add(SCALED.format(opening)), project.folder / "scale.txt"
    file.write_text("1")
    assert list(project.train(recipe=recipe, epochs=1).latest.manifest.opened) == ["scale.txt"]
    before = project.evaluate()
    assert project.evaluate(reuse=True) == before

    file.write_text("-1")
    assert project.evaluate(reuse=True) == before and "scale.txt, which the recipe reads," in said()
    assert loss(project.evaluate(recipe="current", reuse=True)) > loss(before) + 0.5
    assert project.evaluate(recipe="stored", reuse=True) == before
    assert loss(project.evaluate(recipe="stored")) == loss(before)
    with pytest.raises(InputError, match=r"scale\.txt, which the recipe reads, has changed"):
        project.train(recipe=recipe)


def test_secrets_logs_data_and_the_config_do_not_keep_a_run_from_resuming(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    names = [".env", "hf_token.txt", "log.txt", "rows.csv", "large.bin", "config.yaml"]
    recipe = project.add("""
    def setup(self, run):
        super().setup(run)
        for name in (".env", "hf_token.txt", "log.txt", "large.bin", "config.yaml"):
            open(name, "rb").close()
        open("log.txt", "a").close()
    def dataset(self, split):
        open("rows.csv").close()
        return super().dataset(split)
""")
    for name in names[:-1]:
        (project.folder / name).write_bytes(b"x" * (2**20 + 1 if name == "large.bin" else 1))
    assert set(project.train(recipe=recipe, epochs=1).latest.manifest.opened) == {"rows.csv", "config.yaml"}
    for name in names:
        (project.folder / name).write_bytes((project.folder / name).read_bytes() + b"\n")
    assert project.train(recipe=recipe).state.step == 20


def test_included_files_are_stored_and_travel_with_the_code(project, tmp_path):
    (project.folder / "prompts/deep").mkdir(parents=True)
    for name in ("prompts/scale.txt", "prompts/deep/other.txt", "prompts/.hidden"):
        (project.folder / name).write_text("1")
    recipe = project.add(SCALED.format('(Path(__file__).parent / "prompts/scale.txt").read_text()'))
    project.config.write_text(project.config.read_text()[:-1] + ', "include": ["prompts"]}')
    run = project.train(recipe=recipe, epochs=1)
    assert set(run.start.code.files) == {"prompts/scale.txt", "prompts/deep/other.txt", "toy.py", "variant0.py"}
    before = project.evaluate()
    assert before.record.code.digest == run.start.code.digest

    (project.folder / "prompts/deep/other.txt").write_text("2")
    with pytest.raises(InputError, match=r"(?s)other\.txt \(then\).*-1.*\+2"):
        project.train(recipe=recipe)
    for pattern, message in [("prompt/*", "matches no file"), ("../home", "outside the recipe's folder")]:
        with pytest.raises(InputError, match=message):
            project.train(recipe=recipe, include=[str(project.folder / pattern)])
    shutil.rmtree(project.folder)
    assert loss(project.evaluate(recipe="stored")) == loss(before)


def test_the_stored_copy_finds_large_data_beside_the_original(project):
    np.save(project.folder.parent / "scale.npy", np.ones(2**18))
    project.train(recipe=project.add(SCALED.format('np.load(Path(__file__).parents[1] / "scale.npy")[0]')), epochs=1)
    assert loss(project.evaluate(recipe="stored")) == loss(project.evaluate())


@pytest.mark.parametrize(
    "change",
    [
        SCALED.format('os.environ["N"]'),
        # Only the last batch reads the file, which lies elsewhere.
        SCALED.format('open(os.environ["FILE"]).read() if len(batch["y"]) == 1 else 1'),
        """
    def example_ids(self, split): return list(range(25))
    def dataset(self, split):
        data = super().dataset(split)
        if os.environ["N"] == "2":
            data.x[[20, 21]] = data.x[[21, 20]]
        return data
""",
        """
    def fingerprint(self, split): return "v1"
    def dataset(self, split):
        data = super().dataset(split)
        data.y[-1] = int(os.environ["N"])
        return data
""",
    ],
    ids=["environment", "file", "same ids", "same fingerprint"],
)
def test_a_stored_evaluation_serves_only_while_nothing_has_changed(project, monkeypatch, tmp_path, change):
    def give(value):
        monkeypatch.setenv("N", value)
        (tmp_path / "n").write_text(value)

    monkeypatch.setenv("FILE", str(tmp_path / "n"))
    give("1")
    project.train(recipe=project.add(change), epochs=1)
    evaluate = functools.partial(project.evaluate, accept="state")  # The canary would refuse the first change.
    before = evaluate()
    assert evaluate(reuse=True) == before
    give("2")
    assert loss(evaluate(reuse=True)) != loss(before)


@pytest.mark.parametrize(
    "generator", ["np.random.default_rng().random", "random.Random(0).random", "random.SystemRandom().random"]
)
def test_validation_data_with_noise_of_its_own_is_ranked_together(project, generator):
    recipe = project.add(f"""
    def dataset(self, split):
        data, draw = super().dataset(split), {generator}
        class Noisy:
            def __len__(self): return len(data)
            def __getitem__(self, index): return data[index] | {{"x": data[index]["x"] + draw()}}
        return Noisy() if split == "val" else data
""")
    options = {"params__losses": [0.5, 0.1, 0.7, 0.6], "checkpoint__keep_best": 1, "checkpoint__keep_last": 1}
    project.train(recipe=recipe, epochs=3, **options)
    run = project.train(recipe=recipe, epochs=4, **options)
    assert (run.best.saved.step, steps(run)) == (20, [20, 40])


def test_the_batches_that_keep_sharded_workers_in_step_are_not_counted(project):
    recipe = project.add("""
    def metrics(self, split):
        import torchmetrics
        self.count, self.indices = torchmetrics.SumMetric(), torchmetrics.CatMetric()
        self.indices.compute = lambda: sum(map(len, self.indices.value))
        return {"count": self.count, "indices": self.indices}
    def eval_step(self, batch):
        self.count.update(len(batch["y"])), self.indices.update(batch["index"])
        return super().eval_step(batch)
""")
    scores = project.train(recipe=recipe, workers=2, strategy="fsdp", epochs=1, params__scored=7).best.saved.metrics
    assert (scores["val_count"], scores["val_indices"]) == (7, 7)
