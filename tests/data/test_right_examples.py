"""Data that would train or score on other examples than were meant is refused, and an overlap is told."""

import pytest

from keepbest.errors import InputError
from keepbest.recipe import data_stamps
from tests.support.commands import cli

SHARE = """
    def dataset(self, split):
        whole = super().dataset(split)
        return torch.utils.data.Subset(whole, range(self.run.rank, 24, 2)) if split == "{}" else whole
"""
UNSEEDED_NOISE = """
    def dataset(self, split):
        whole = super().dataset(split)
        class Noisy:
            def __len__(_): return len(whole)
            def __getitem__(_, n): return whole[n] | {"x": whole[n]["x"] + random.SystemRandom().random() / 1e6}
        return Noisy()
    def fingerprint(self, split): return "the same" if split == "train" else None
"""
STREAM = """
    def dataset(self, split):
        whole = super().dataset(split)
        return whole if split == "train" else (whole[n] for n in {})
"""


@pytest.mark.parametrize("split", ["train", "val"])
def test_a_data_set_that_the_recipe_divides_by_rank_is_refused(project, split):
    with pytest.raises(InputError, match=rf'dataset\("{split}"\) differs between the workers'):
        project.train(recipe=project.add(SHARE.format(split)), workers=2)
    assert project.run() is None


def test_noise_that_cannot_be_seeded_leaves_the_other_fields_to_tell_the_data(project, monkeypatch):
    recipe = project.add(UNSEEDED_NOISE)
    first, second = (project.train(recipe=recipe, epochs=1, run=f"on{n}", workers=n) for n in (1, 2))
    monkeypatch.setenv("TOY_DATA", "5")
    other = project.train(recipe=recipe, epochs=1, run="other")
    assert first.latest.saved.data == second.latest.saved.data != other.latest.saved.data


def test_validation_data_of_which_nothing_repeats_needs_a_fingerprint(project):
    recipe = project.add("""
    def dataset(self, split):
        class Noise:
            def __len__(_): return 5
            def __getitem__(_, n): return random.SystemRandom().random()
        return Noise() if split == "val" else super().dataset(split)
""")
    with pytest.raises(InputError, match=r"differ each time that they are fetched.*define fingerprint"):
        project.train(recipe=recipe)


@pytest.mark.parametrize(
    "share",
    [
        "torch.utils.data.DistributedSampler(range(7), 2, self.run.rank, shuffle=False)",
        "[[0, 1, 2, 3], [4, 5, 6, 6]][self.run.rank]",
    ],
)
def test_a_padded_stream_is_refused_before_training(project, share):
    with pytest.raises(InputError, match="would be scored twice"):
        project.train(recipe=project.add(STREAM.format(share)), workers=2)
    assert project.run() is None


def test_equal_shares_with_no_padding_are_scored(project):
    assert project.train(recipe=project.add(STREAM.format("range(self.run.rank, 8, 2)")), workers=2, epochs=1).best


CUT = """
    def dataset(self, split):
        whole, order = super().dataset("val"), np.random.default_rng().permutation(25).tolist()
        return {kind}(whole[n] for n in {part}) if split == "val" else whole
"""


@pytest.mark.parametrize("kind", ["list", "type('Stream', (), {'__init__': keep, '__iter__': again})"])
def test_a_validation_split_that_is_cut_anew_each_time_is_refused_and_a_shuffled_one_is_not(project, kind):
    kind = kind.replace("keep", "lambda s, x: setattr(s, 'x', list(x))").replace("again", "lambda s: iter(s.x)")
    with pytest.raises(InputError, match="other examples each time that it is called"):
        project.train(recipe=project.add(CUT.format(kind=kind, part="order[:10]")))
    assert project.train(recipe=project.add(CUT.format(kind=kind, part="order")), epochs=1).best


@pytest.mark.parametrize("training", ["list", "iter"])
def test_an_overlap_shows_in_the_summary(project, training):
    recipe = project.add(f"""
    def dataset(self, split):
        train, val = ([data[n] for n in range(20)] for data in (Toy.dataset(self, "test"), Toy.dataset(self, "val")))
        return {training}(train) if split == "train" else val[:7] + train[:3]
""")
    shown = cli("train", project.config, f"recipe={project.folder / recipe}", "--storage", project.storage, "--inline")
    assert "3 of 10 validation examples are also in the training data" in shown.out
    assert project.run().to_json()["overlap"]["positions"] == [7, 8, 9]
    assert project.train(run="clean", epochs=1).state.overlap.examples == 0


LABELS = """
    def dataset(self, split):
        points = super().dataset(split)
        def labels(): return [int(word) for word in open(os.environ["LABELS"]).read().split()]
        def stream(): yield from (points[n % 62] | {"y": y} for n, y in enumerate(labels()))
        class Large:
            y = labels()
            def __len__(data): return len(data.y)
            def __getitem__(data, n): return points[n % 62] | {"y": data.y[n]}
        return points if split != "train" else stream() if os.environ["STREAMED"] else Large()
"""


@pytest.mark.parametrize("streamed", ["", "yes"])
def test_a_corrected_label_that_no_sample_holds_is_noticed_by_its_file(project, tmp_path, monkeypatch, streamed):
    monkeypatch.setenv("LABELS", str(file := tmp_path / "labels.txt"))
    monkeypatch.setenv("STREAMED", streamed)
    options = {"recipe": project.add(LABELS), "epochs": None}
    file.write_text("0 " * 50_000)
    project.train(steps=2, **options)
    file.write_text("0 " * 50_000)  # Written again, as a fresh checkout does.
    project.train(steps=3, **options)
    file.write_text("0 " * 49_999 + "1 ")
    with pytest.raises(InputError, match=r"labels\.txt has changed"):
        project.train(steps=4, **options)
    assert "data" in project.train(steps=4, accept="data", **options).state.changes[-1].what
    assert project.train(steps=5, **options).state.step == 5


def test_a_very_large_file_is_compared_by_blocks_spread_over_it(tmp_path, monkeypatch):
    monkeypatch.setattr(data_stamps, "_WHOLE_BYTES", 2**16)
    monkeypatch.setattr(data_stamps, "_BLOCKS", 4)
    (file := tmp_path / "tokens.bin").write_bytes(bytes(2**21))
    stamps = data_stamps.stamps_of([str(file)], tmp_path, ())
    file.write_bytes(bytes(2**20) + b"x" + bytes(2**20 - 1))
    assert data_stamps.changed_since(stamps, tmp_path) == ["tokens.bin"]


def test_workers_that_each_shuffle_the_whole_stream_cannot_count_epochs(project):
    recipe = project.add("""
    def dataset(self, split):
        whole = super().dataset(split)
        order = random.Random(self.run.rank).sample(range(62), 62)
        return (Toy.dataset(self, "test")[n % 25] | {"index": n} for n in order) if split == "train" else whole
""")
    with pytest.raises(InputError, match="more than once an epoch"):
        project.train(recipe=recipe, workers=2)
    assert project.train(recipe=recipe, workers=2, epochs=None, steps=2).state.step == 2


def test_a_stream_that_never_repeats_resumes_within_an_epoch_only_when_accepted(project):
    recipe = project.add("""
    def dataset(self, split):
        whole = super().dataset(split)
        return (whole[n] for n in random.SystemRandom().sample(range(62), 62)) if split == "train" else whole
""")
    project.train(recipe=recipe, epochs=None, steps=3)
    with pytest.raises(InputError, match=r"(?s)place in this epoch cannot be found.*accept=state"):
        project.train(recipe=recipe, epochs=1)
    assert project.train(recipe=recipe, epochs=1, accept="state").state.step == 10
