"""`accept` and `fork_from`: a change takes effect or is refused, and is recorded with its step."""

import json
import re
import subprocess

import pytest
import torch

import keepbest
from keepbest.config.loading import parse_overrides
from keepbest.errors import InputError, RecipeError
from keepbest.recipe.source import essence
from tests.support.commands import cli
from tests.support.projects import same_weights
from tests.support.views import mlflow_client, mlflow_runs

KEEP_ALL = {"checkpoint__keep_last": None, "checkpoint__every_steps": 7}


def rates(run):
    return [point.value for point in run.history()["train_lr"]]


def edit(project, old, new):
    file = project.folder / "toy.py"
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_comments_docstrings_and_formatting_are_no_change(project, said):
    project.train(epochs=1)
    edit(
        project, "def train_step(self, batch):", 'def train_step(  # A note.\n  self, batch,\n):\n        """Words."""'
    )
    edit(project, 'batch["y"]', "batch['y']")
    assert project.train().state.changes == ()
    project.evaluate("toy/first@step=10")
    assert "has changed" not in said()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("x = 1", "x = 1.0"),
        ("x = 'a'", "x = 'a '"),
        ("if a:\n b\nc", "if a:\n b\n c"),
        ("'A'\nf(__doc__)", "'B'\nf(__doc__)"),
    ],
)
def test_what_runs_otherwise_is_a_change(first, second):
    assert essence("a.py", first.encode()) != essence("a.py", second.encode())


@pytest.mark.slow
def test_a_refusal_prints_the_override_that_allows_it_and_each_checkpoint_keeps_its_own_settings(project, home):
    project.train(epochs=1, **KEEP_ALL)
    assert cli("sync", "--storage", project.storage).status == 0
    edit(project, 'return {\n            "loss": loss,', 'return {\n            "loss": loss + 100,')
    changed = {"params__lr": 0.01, "batch_size": 12, **KEEP_ALL}
    with pytest.raises(InputError) as refusal:
        project.train(**changed)
    override = parse_overrides(re.findall(r"accept=\S+", str(refusal.value)))
    assert sorted(override["accept"].split(",")) == ["batch_size", "code", "params.lr"]
    project.train(**changed, **override)
    run = project.train(epochs=3, **changed)  # It need not be said again.

    assert run.state.step == 20 and [change.step for change in run.state.changes] == [10]
    old, new = (keepbest.resolve(f"toy/first@step={step}", project.storage) for step in (7, 14))
    assert (old.params["lr"], new.params["lr"]) == (0.05, 0.01)
    for checkpoint in (old, new):
        record = project.evaluate(checkpoint.uri, recipe="stored", split="val").record
        assert record.params == checkpoint.params and record.metrics == pytest.approx(checkpoint.metrics, rel=1e-5)
    told = "after step 10: params.lr from 0.05 to 0.01, batch_size from 6 to 12, code"
    for words in (["show", "toy"], ["ls", "toy"], ["ls", "toy/first"]):
        assert told in " ".join(cli(*words, "--storage", project.storage).out.split())
    assert cli("sync", "--storage", project.storage).status == 0
    (mirrored,) = (found for found in mlflow_runs(mlflow_client(home)) if found.info.run_name == "first")
    assert (mirrored.data.params["lr"], mirrored.data.tags["keepbest.changes"]) == ("0.05", told)


def test_a_changed_number_reaches_a_buffer(project):
    recipe = project.add("""
    class Params(Toy.Params):
        factor: float = 0.5
    def setup(self, run):
        super().setup(run)
        self.loss = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(self.params.factor))
    def train_step(self, batch):
        return {"weight": self.loss.pos_weight}
""")
    project.train(recipe=recipe, epochs=1)
    history = project.train(recipe=recipe, params__factor=0.25, accept=["params"]).history()
    assert [point.value for point in history["train_weight"][9:11]] == [0.5, 0.25]


@pytest.mark.parametrize(
    "source",
    [
        "def setup(self, run): super().setup(run); self.now = keepbest.State(settings={'lr': self.params.lr})",
        "def fit(self, run):\n        optimizer = torch.optim.SGD(self.model.parameters(), self.params.lr, 0.9)\n"
        "        for batch in run.batches(): self.model(batch['x']).sum().backward(); optimizer.step()",
        "def setup(self, run): super().setup(run); self.lr = self.params.lr\n"
        "    def train_step(self, batch): self.lr *= 0.9; return super().train_step(batch)",
    ],
)
def test_a_rate_that_the_checkpoint_would_overwrite_is_refused(project, source):
    recipe = project.add(f"    {source}")
    before = project.train(recipe=recipe, epochs=1).state
    with pytest.raises(InputError, match="would be overwritten"):
        project.train(recipe=recipe, params__lr=0.01, accept=["params.lr"])
    after = project.run().state
    assert (after.status, after.params, after.changes) == ("finished", before.params, ())


def test_a_change_under_which_nothing_was_saved_still_takes_effect_or_is_forgotten(project, monkeypatch):
    for name, changes in (("first", {"params__lr": 0.01, "accept": ["params.lr"]}), ("back", {})):
        monkeypatch.setenv("TOY_FAULT", "raise:12")
        for options in ({}, {"params__lr": 0.01, "accept": ["params.lr"]}):
            with pytest.raises(RecipeError):
                project.train(run=name, **options)
        monkeypatch.delenv("TOY_FAULT")
        assert len(project.train(run=name, **changes).state.changes) == len(changes) // 2
    assert rates(project.run())[-1] == pytest.approx(rates(project.run("back"))[-1] / 5)


def test_the_same_data_has_the_same_digest_however_slowly_it_is_read(project, monkeypatch):
    recipe = project.add("""
    def dataset(self, split): return Slow() if split == "train" else super().dataset(split)
class Slow:
    def __len__(self): return 3000
    def __getitem__(self, index):
        time.sleep(float(os.environ["PAUSE"]))
        return {"x": torch.ones(8) * index / 3000, "y": 0, "index": index, "name": ""}
""")
    samples = []
    for pause in ("0", "0.0012"):
        monkeypatch.setenv("PAUSE", pause)
        samples.append(project.train(run=f"r{pause}", recipe=recipe, epochs=None, steps=1).state.training_data)
    assert samples[0] == samples[1] and samples[0].sampled == 1024


def test_more_data_is_accepted_in_mid_epoch(project, monkeypatch):
    recipe = project.add("""
    def dataset(self, split):
        data = super().dataset(split)
        return torch.utils.data.Subset(data, range(int(os.environ["ROWS"]))) if split == "train" else data
""")
    monkeypatch.setenv("ROWS", "30")
    project.train(recipe=recipe, epochs=None, steps=7)
    monkeypatch.setenv("ROWS", "60")
    with pytest.raises(InputError, match=r"30 examples then, 60 now(.|\n)*accept=data"):
        project.train(recipe=recipe, epochs=3)
    run = project.train(recipe=recipe, epochs=3, accept=["data"])
    assert run.state.step == 5 + 10 + 10 and run.to_json()["changes"][0]["what"]["data"]["now"]["length"] == 60
    assert project.train(recipe=recipe, epochs=4).state.step == 35


@pytest.mark.parametrize(("workers", "step"), [(1, 14), (2, 7), (1, 20)])
def test_an_unchanged_fork_ends_at_its_parents_bits(project, monkeypatch, workers, step):
    project.train(seed=None, workers=workers, **KEEP_ALL)
    given = {"run": "fork", "seed": None, "workers": workers, "fork_from": f"toy/first@step={step}"}
    if step == 7:
        for failing in (8, 12):  # Before its first save, and after.
            monkeypatch.setenv("TOY_FAULT", f"raise:{failing}")
            with pytest.raises(RecipeError):
                project.train(**given)
        monkeypatch.delenv("TOY_FAULT")
    fork = project.train(**given)

    assert same_weights(project.weights(), project.weights("fork")) and fork.state.changes == ()
    assert project.weights("fork", "seen") == project.weights(item="seen") and fork.best
    assert f"forked from toy/first@step={step}" in cli("ls", "toy/fork", "--storage", project.storage).out


def test_a_fork_may_have_another_seed_and_outlasts_its_parents_patience(project):
    early = {"params__losses": [1.0] * 9, "early_stopping__patience": 1, "epochs": 9}
    assert project.train(**early).state.step == 20
    forks = [project.train(run=f"s{seed}", seed=seed, fork_from="toy/first@latest", **early) for seed in (2, 3)]
    assert [fork.state.step for fork in forks] == [30, 30]
    assert not same_weights(project.weights("s2"), project.weights("s3"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"fork_from": "toy/frist"}, 'fork_from: .*Did you mean "first"'),
        ({"fork_from": "toy/own@latest"}, "no place to go on from"),
        ({"fork_from": "toy/first@latest", "epochs": 1}, "past the end of this run.*raise epochs"),
        ({"accept": ["lr"]}, "as in params.lr"),
    ],
)
def test_bad_input_leaves_nothing(project, overrides, message):
    project.train()
    with keepbest.open_run("toy/own", storage=project.storage) as own:
        own.save(1, model=torch.nn.Linear(1, 1))
    with pytest.raises(InputError, match=message):
        project.train(run="new", **overrides)
    assert project.run("new") is None


def test_a_run_records_what_it_imports_and_says_when_versions_differ(project, said):
    recipe = project.add("    def setup(self, run): from sklearn import datasets; super().setup(run)")
    run = project.train(recipe=recipe, epochs=1)
    assert {"scikit-learn", "scipy"} <= set(run.start.packages) and "pytest" not in run.start.packages
    project.evaluate()
    assert "other versions" not in said()

    record = json.loads((run.folder / run.state.start).read())
    record["packages"]["scipy"] = "0.9"
    (run.folder / run.state.start).replace(json.dumps(record).encode())
    project.evaluate()
    project.train(recipe=recipe)
    assert len(re.findall(r"other versions.*scipy 0\.9 \(now 1", said())) == 2


def test_a_run_keeps_the_diff_of_a_dirty_tree_without_secrets(project):
    def git(*words, **options):
        settings = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        subprocess.run(["git", *settings, *words], cwd=project.folder, check=True, capture_output=True, **options)

    files = {"notes é.txt": "new\n", ".env": "KEY=hunter2\n", "large.csv": "1,2\n" * 300_000}
    for name in files:
        (project.folder / name).write_text("old\n")
    for words in (["init"], ["add", "."], ["commit", "-m", "all"]):
        git(*words)
    for name, text in files.items():
        (project.folder / name).write_text(text)
    project.train(epochs=1, include=[str(project.folder / name) for name in ("notes é.txt", "large.csv")])

    recorded = cli("show", "toy", "--storage", project.storage, "--json").json["git"]
    assert recorded["left_out"] == [".env", "large.csv"] and "hunter2" not in recorded["diff"]
    git("checkout", ".")
    git("apply", input=recorded["diff"].encode())
    assert (project.folder / "notes é.txt").read_text() == "new\n"
