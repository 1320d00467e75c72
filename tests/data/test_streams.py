"""`dataset` may return a stream: each example once, an exact resume, and no hang."""

import json
from collections import Counter

import pytest

import keepbest
from keepbest.checkpoint.loading import read_state
from keepbest.errors import InputError, RecipeError
from tests.support.commands import cli
from tests.support.projects import same_weights

pytestmark = pytest.mark.filterwarnings("ignore")


def options(kind, workers=1, loaders=0, **more):
    return {"recipe": "streams.py:Streamed", "params__kind": kind, "workers": workers, "loader_workers": loaders} | more


def variant(project, source, kind="Plain", **more):
    recipe = project.add(source)
    file = project.folder / recipe.partition(":")[0]
    file.write_text(
        file.read_text().replace("from toy import Toy", "import streams\nfrom streams import Streamed as Toy")
    )
    return options(kind, **more) | {"recipe": recipe}


def seen(project, run="first"):
    """Each step's examples, of all workers."""
    latest = project.run(run).latest
    ranks = [read_state(latest, "seen", rank)["indices"] for rank in range(latest.manifest.workers)]
    return [[index for part in parts for index in part] for parts in zip(*ranks, strict=True)]


@pytest.mark.parametrize(
    ("kind", "workers", "loaders"),
    [
        ("generator", 1, 0),
        ("Once", 1, 0),
        ("Augmented", 2, 0),
        ("Augmented", 1, 2),
        ("OwnEpochs", 2, 0),
        ("Stateful", 1, 0),
        ("Lagging", 1, 0),
        pytest.param("LikeMosaic", 2, 0, marks=pytest.mark.slow),
        pytest.param("Sharded", 3, 0, marks=pytest.mark.slow),
        pytest.param("Sharded", 2, 2, marks=pytest.mark.slow),
        pytest.param("ByLoader", 2, 2, marks=pytest.mark.slow),
        pytest.param("hugging_face", 1, 2, marks=pytest.mark.slow),
        pytest.param("hugging_face_shuffled", 2, 0, marks=pytest.mark.slow),
        ("torchdata", 1, 0),
    ],
)
def test_each_example_comes_once_an_epoch_and_a_resume_is_exact(project, said, kind, workers, loaders):
    given = options(kind, workers, loaders, checkpoint__metric=None, checkpoint__mode=None)
    project.train(run="unbroken", epochs=3, **given)
    for steps in (5, 8, 15):  # Within an epoch, at its end, and before its last step.
        project.train(epochs=None, steps=steps, **given)
    assert project.train(epochs=3, **given).state.step == 24

    assert same_weights(project.weights(), project.weights("unbroken")) and seen(project) == seen(project, "unbroken")
    assert project.weights(item="epochs")["of_steps"] == [1] * 8 + [2] * 8 + [3] * 8
    epochs = [[index for step in seen(project)[start : start + 8] for index in step] for start in (0, 8, 16)]
    assert [len(set(epoch)) for epoch in epochs] == [48] * 3
    assert (epochs[0] != epochs[1]) == (
        kind in ("Augmented", "OwnEpochs", "Stateful", "LikeMosaic", "hugging_face_shuffled")
    )
    assert ("did not lead back" in said()) == (kind in ("Lagging", "hugging_face_shuffled"))
    assert "cannot be saved" not in said() and "each time" not in said()


@pytest.mark.parametrize("kind", ["Stateful", "hugging_face"])
def test_a_stateful_stream_does_not_read_again_what_it_has_passed(project, monkeypatch, tmp_path, kind):
    given = options(kind, epochs=None, checkpoint__metric=None, checkpoint__mode=None)
    project.train(steps=4, **given)
    monkeypatch.setenv("STREAM_LOG", str(tmp_path / "read"))
    project.train(steps=6, **given)
    assert [*map(int, (tmp_path / "read").read_text().split())] == list(range(24, 42))  # One step ahead.


def test_an_endless_stream_has_the_same_global_batches_at_any_number_of_workers_and_loaders(project):
    given = options("Endless", epochs=None, checkpoint__every_steps=5)
    project.train(steps=7, **given)
    project.train(**given | {"steps": 12, "workers": 2, "loader_workers": 2})
    assert seen(project)[7:] == [list(range(start, start + 6)) for start in range(42, 72, 6)]
    assert [point.step for point in project.run().history()["val_loss"]] == [5, 7, 10, 12]


def test_a_stream_that_divides_itself_begins_its_epoch_again_on_other_workers_only_if_accepted(project, said):
    project.train(**options("Sharded", 2, epochs=None, steps=3))
    with pytest.raises(InputError, match="Go on with workers=2"):
        project.train(**options("Sharded", 1, epochs=1))
    assert project.train(**options("Sharded", 1, epochs=1, accept="state")).state.step == 11
    assert "begins again" in said()


@pytest.mark.parametrize(
    ("kind", "workers", "loaders"),
    [
        ("Once", 1, 0),
        ("Stateful", 2, 0),
        ("Sharded", 3, 0),
        ("Sharded", 2, 2),
        ("hugging_face", 2, 2),
        ("LikeMosaic", 3, 0),
        ("torchdata", 1, 1),
    ],
)
def test_scoring_counts_each_example_once(project, kind, workers, loaders):
    run = project.train(**options("Plain", epochs=1))
    found = project.evaluate(
        split="val", params__scored_kind=kind, workers=workers, loader_workers=loaders, batch_size=7
    )
    assert found.record.examples == 50
    assert found.record.metrics == pytest.approx(run.best.saved.metrics, rel=1e-5)


def test_validation_reads_the_same_examples_each_time_and_predictions_have_their_positions(project, tmp_path):
    import pyarrow.parquet as pq

    from keepbest.store.location import Location

    run = project.train(**options("Plain", 2, params__scored_kind="OwnEpochs", epochs=3))
    assert len(run.checkpoints) == 3 and len({saved.data for saved in run.state.checkpoints}) == 1
    project.predict(Location(str(tmp_path / "out")), workers=2, batch_size=8)
    assert sorted(pq.read_table(tmp_path / "out")["id"].to_pylist()) == list(range(50))


def test_a_stream_that_each_worker_shuffles_is_not_scored(project):
    source = """
    def dataset(self, split):
        order = random.Random(self.run.rank).sample(range(50), 50)
        return map(streams.example, order) if split == "val" else super().dataset(split)
"""
    with pytest.raises(InputError, match="cannot be counted once each"):
        project.train(**variant(project, source, workers=2))
    assert project.run() is None


@pytest.mark.parametrize("kind", ["Plain", "Stateful"])
def test_other_data_is_refused_until_it_is_accepted(project, monkeypatch, kind):
    project.train(**options(kind, epochs=None, steps=3))
    monkeypatch.setenv("TOY_DATA", "1")
    with pytest.raises(InputError, match=r"accept=data"):
        project.train(**options(kind, epochs=None, steps=5))
    assert project.run().status == "finished"
    project.train(**options(kind, epochs=None, steps=5, accept=["data"]))
    assert Counter(index for step in seen(project) for index in step) == Counter(range(30))
    assert [(change.step, [*change.what]) for change in project.run().state.changes] == [(3, ["data"])]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Plain", "Stateful"])
def test_what_the_recipe_tells_its_stream_comes_at_the_same_example_after_a_resume(project, monkeypatch, kind):
    source = f"""
    class Scaled(streams.{kind}):
        def __init__(self): super().__init__(); self.scale = 1.0
        def __iter__(self): return (found | {{"x": found["x"] * self.scale}} for found in super().__iter__())
    def setup_training(self, run): super().setup_training(run); self.data = self.Scaled()
    def dataset(self, split): return self.data if split == "train" else super().dataset(split)
    def after_validation(self, metrics): self.data.scale *= 0.8
"""
    given = variant(project, source, epochs=2, checkpoint__every_steps=2)
    project.train(run="unbroken", **given)
    for step in (5, 7, 9, 13):
        monkeypatch.setenv("TOY_FAULT", f"raise:{step}")
        with pytest.raises(RecipeError):
            project.train(**given)
    monkeypatch.delenv("TOY_FAULT")
    project.train(**given)
    assert same_weights(project.weights(), project.weights("unbroken"))
    assert "data" not in keepbest.resolve("toy/first", project.storage).items


@pytest.mark.parametrize("where", ["setup_training", "after_validation"])
def test_total_steps_counts_a_stream_when_it_is_asked_for(project, where):
    source = f"""
    def {where}(self, given):
        super().{where}(given)
        assert self.run.total_steps == 16
"""
    run = project.train(**variant(project, source, "Sharded", workers=2, checkpoint__every_steps=5))
    assert run.state.step == 16 and len({index for step in seen(project)[:8] for index in step}) == 48


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("iter([])", "is empty"),
        ("map(streams.example, range(5))", "fewer examples than batch_size 6"),
        ("self.once", "can be read only once"),
        ("torch.utils.data.DataLoader(streams.Plain(), 4)", "iterable of single examples"),
    ],
)
def test_a_stream_that_cannot_serve_is_refused_with_the_cause(project, returned, message):
    source = f"""
    once = streams.generator()
    def dataset(self, split): return {returned} if split == "train" else super().dataset(split)
"""
    with pytest.raises(InputError, match=message):
        project.train(**variant(project, source))


@pytest.mark.slow
def test_check_rehearses_a_stream(project):
    result = cli(
        "check", project.config, f"recipe={project.folder}/streams.py:Streamed", "params.kind=Stateful", "--json"
    )
    found = json.loads(result.out)
    assert found["estimate"]["steps"] == 16
    (overlap,) = found["findings"]  # The recipe validates on the stream that it trains on.
    assert overlap["what"].startswith("50 of 50 validation examples are also in the training data")


UNTIDY = {
    "the recipe's generator, which the steps draw on too": """
    def setup(self, run): super().setup(run); self.rng = np.random.default_rng(0)
    def train_step(self, batch): return super().train_step(batch | {"x": batch["x"] + self.rng.random()})
    def rows(self): return (streams.example(int(self.rng.integers(50))) for _ in range(50))
""",
    "the recipe's list, shuffled in place by the epoch": """
    def setup(self, run): super().setup(run); self.order = list(range(50))
    def rows(self):
        random.Random(self.run.epoch).shuffle(self.order)
        yield from map(streams.example, self.order)
""",
    "a generator over a stateful stream that the recipe holds": """
    def setup(self, run): super().setup(run); self.raw = streams.hugging_face()
    def rows(self): yield from self.raw
""",
    "a dict that the recipe shares with a stream that it keeps": """
    class Noisy(streams.Plain):
        def __init__(self, settings): self.settings, self.rng = settings, random.Random(0)
        def __iter__(self):
            return (row | {"x": row["x"] * self.settings["scale"] + self.rng.random()} for row in super().__iter__())
    def setup(self, run): super().setup(run); self.settings = {"scale": 1.0}
    def rows(self): self.kept = self.Noisy(self.settings); return self.kept
    def train_step(self, batch):
        assert self.kept.settings is self.settings
        self.settings["scale"] = 1.0 + self.run.step // 3
        return super().train_step(batch)
""",
    "a counter that the state leaves out": """
    class Counting(streams.Stateful):
        given = 0
        def __iter__(self):
            for row in super().__iter__():
                self.given += 1
                yield row | {"x": row["x"] * (1 + (self.given % 17 == 0))}
    def rows(self): return self.Counting()
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("habit", UNTIDY)
def test_untidy_streams_resume_exactly(project, said, habit):
    source = UNTIDY[habit] + "    def dataset(self, split): return self.rows()"
    given = variant(project, source, epochs=None, checkpoint__metric=None, checkpoint__mode=None)
    project.train(run="unbroken", steps=19, **given)
    for steps in (5, 8, 11, 19):
        project.train(steps=steps, **given)
    assert same_weights(project.weights(), project.weights("unbroken")) and "exact" not in said()


def test_accepted_data_is_not_replaced_by_what_the_stream_had_made_of_the_old(project, monkeypatch):
    given = options("OwnEpochs", epochs=1)
    project.train(**given)
    file = project.folder / "streams.py"
    file.write_text(file.read_text().replace("0, list(range(SIZE)),", "0, list(range(60)),"))
    project.train(**given | {"epochs": 2, "accept": ["code", "data"]})
    assert {index for step in seen(project)[8:] for index in step} == set(range(60))


def test_a_long_stream_that_each_worker_shuffles_is_refused_after_the_pass(project):
    project.train(**options("Plain", epochs=1))
    order = "random.Random(self.run.rank).sample(range(1100), 1100)"
    source = f"    def dataset(self, split): return map(streams.example, {order})"
    with pytest.raises(InputError, match="cannot be counted once each"):
        project.evaluate(recipe=variant(project, source)["recipe"], workers=2, batch_size=500)


def test_objects_of_the_recipes_own_class_show_that_a_stream_divides_itself(project):
    source = """
    class Row:
        def __init__(self, found): self.found = found
    def dataset(self, split): return map(self.Row, streams.Sharded())
    def collate(self, rows): return super().collate([row.found for row in rows])
"""
    project.train(**variant(project, source, workers=2, epochs=1, checkpoint__metric=None, checkpoint__mode=None))
    assert len({index for step in seen(project) for index in step}) == 48


SHARED_EPOCH = """
    class Own(streams.Sharded):
        def __init__(self): self.epoch = torch.tensor(0).share_memory_()
        def set_epoch(self, epoch): self.epoch.fill_(epoch)
    class Slow(streams.Plain):
        # As Hugging Face's set_epoch does, it adds the difference, but with time for another process to do so too.
        def __init__(self, *parts): self.parts = parts
        def set_epoch(self, epoch):
            change = epoch - int(self.parts[0].epoch)
            time.sleep(0.1)
            self.parts[0].set_epoch(int(self.parts[0].epoch) + change)
            time.sleep(0.1)
        def __iter__(self): return (row | {"index": int(self.parts[0].epoch)} for row in self.parts[0])
    class Mixture(streams.Plain):
        class Entry:
            def __init__(self, rows): self.rows = rows
        def __init__(self, rows): self.entries = [(self.Entry(rows), 1.0)]
        def set_epoch(self, epoch): self.entries[0][0].rows.set_epoch(epoch)
        def __iter__(self): return iter(self.entries[0][0].rows)
    class Persistent(Mixture):
        def __init__(self, rows):
            super().__init__(rows)
            self.loader = torch.utils.data.DataLoader(rows, None, num_workers=1, persistent_workers=True)
        def __iter__(self): return iter(self.loader)
    made_on_import = Slow(Own())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stream", "workers", "loaders"),
    [
        ("self.Mixture(self.Slow(streams.hugging_face()))", 1, 2),
        ("self.Slow(self.Own())", 1, 2),
        ("self.made_on_import", 2, 0),
        ("self.Persistent(self.Slow(streams.hugging_face()))", 1, 0),
    ],
)
def test_an_epoch_in_shared_memory_is_the_right_one_in_every_process(project, stream, workers, loaders):
    source = f"{SHARED_EPOCH}    def dataset(self, split): return {stream}"
    unscored = {"checkpoint__metric": None, "checkpoint__mode": None}
    project.train(**variant(project, source, workers=workers, loaders=loaders, epochs=3, **unscored))
    assert seen(project) == [[epoch] * 6 for epoch in range(3) for _ in range(8)]
