"""Every example that is due arrives, or the job fails and names the one that did not."""

import multiprocessing
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import keepbest
from keepbest.data import tables
from keepbest.data.fetching import BatchRequest, Fetcher, Ways, fetch_all
from keepbest.jobs import predict
from keepbest.store.location import Location
from tests.support.commands import cli

# FAULT is `place:split:error`. Of the 62 training examples an epoch leaves out two, and 17 is not among those.
FAULTY = """
    def strike_at(self, place, split, indices):
        where, which, error = os.environ.get("FAULT", "::").split(":")
        if (where, which) == (place, split) and 17 in indices:
            raise {"stop": StopIteration, "os": OSError("the file is cut"), "key": KeyError("label")}[error]

    def dataset(self, split):
        inner, recipe = super().dataset(split), self

        class Files:
            def __len__(self): return len(inner)
            def __getitem__(self, index):
                recipe.strike_at("example", split, [index])
                return inner[index] | {"split": split}

        return Files()

    def fingerprint(self, split):
        return split  # So that no example is fetched before its batch is due.

    def collate(self, examples):
        self.strike_at("collate", examples[0]["split"], [example["index"] for example in examples])
        return super().collate(examples)

    def train_step(self, batch):
        self.strike_at("step", "train", batch["index"].tolist())
        return super().train_step(batch)

    def eval_step(self, batch):
        self.strike_at("step", batch["split"][0], batch["index"].tolist())
        return super().eval_step(batch)

    def predict_step(self, batch):
        self.strike_at("step", "test", batch["index"].tolist())
        return super().predict_step(batch)
"""

# CUT is `split:rank`. `map` takes a StopIteration of its function for its own end.
STREAM = """
    def dataset(self, split):
        inner, run = super().dataset(split), self.run

        def parse(index):
            is_cut = os.environ.get("CUT") in (f"{split}:{run.rank}", f"{split}:all")
            if is_cut and index == int(os.environ.get("AT", 40)):
                if os.environ.get("BY") == "error":
                    raise OSError("the file is cut")
                next(iter(()))
            return inner[index]

        class Lines(torch.utils.data.IterableDataset):
            def __iter__(self):
                return map(parse, range(len(inner)))

        if os.environ.get("DECLARED") == "length":
            Lines.__len__ = lambda self: len(inner)
        return Lines()

    def example_ids(self, split):
        return list(range(self.params.scored)) if os.environ.get("DECLARED") == "ids" else None
"""


def named(message, split):
    """The examples that a message blames."""
    [found] = re.findall(rf'It was raised .*examples? (.*) of "{split}"', message)
    first, to, last = found.partition(" to ")
    return list(range(int(first), int(last) + 1)) if to else [int(one) for one in found.split(", ")]


@pytest.mark.parametrize("loaders", [0, 1])
@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize("place", ["example", "collate", "step"])
def test_stop_iteration_fails_training_and_names_the_example(project, monkeypatch, place, split, loaders):
    monkeypatch.setenv("FAULT", f"{place}:{split}:stop")
    with pytest.raises(keepbest.KeepbestError, match="StopIteration was raised") as caught:
        project.train(recipe=project.add(FAULTY), loader_workers=loaders)
    blamed = named(str(caught.value), split)
    assert 17 in blamed and len(blamed) == (1 if place == "example" else 6)
    assert not project.run().checkpoints


@pytest.mark.parametrize("loaders", [0, 1])
def test_stop_iteration_fails_scoring_and_leaves_no_result(project, monkeypatch, tmp_path, loaders):
    recipe = project.add(FAULTY)
    for run in ("first", "second"):
        project.train(recipe=recipe, run=run, steps=1, epochs=None)
    commands = [["evaluate"], ["predict", "--out", tmp_path / "out"], ["compare", "toy/second"]]
    for place in ("example", "collate", "step"):
        monkeypatch.setenv("FAULT", f"{place}:test:stop")
        for name, *more in commands:
            done = cli(name, "toy/first", *more, f"loader_workers={loaders}", "--inline", "--storage", project.storage)
            assert done.status == 1 and 17 in named(done.err, "test"), (place, name)
    assert not (tmp_path / "out").exists() and not list(tmp_path.rglob("evaluation.json"))


@pytest.mark.parametrize("loaders", [0, 1])
@pytest.mark.parametrize(("error", "last"), [("os", "OSError: the file is cut"), ("key", "KeyError: 'label'")])
def test_any_error_names_its_example_and_stays_the_last_line(project, monkeypatch, error, last, loaders):
    monkeypatch.setenv("FAULT", f"example:train:{error}")
    with pytest.raises(keepbest.KeepbestError) as caught:
        project.train(recipe=project.add(FAULTY), loader_workers=loaders)
    assert named(str(caught.value), "train") == [17] and str(caught.value).splitlines()[-1] == last
    assert last.startswith(type(caught.value.__cause__).__name__)
    assert not multiprocessing.active_children()


class Rows:
    def __init__(self, many, broken=None):
        self.many, self.broken = many, broken

    def __getitem__(self, index):
        return next(iter([] if index == self.broken else [index]))

    def __getitems__(self, indices):
        return self.many(self, indices)


@pytest.mark.parametrize(
    ("rows", "words", "blamed"),
    [
        (Rows(lambda rows, indices: list(map(rows.__getitem__, indices)), 5), "StopIteration", [5]),
        (Rows(lambda rows, indices: [rows[index] for index in indices], 5), "StopIteration", [5]),
        (Rows(lambda rows, indices: indices[1:]), "gave 3 of 4 examples", [4, 5, 6, 7]),
        (Rows(lambda rows, indices: next(iter(()))), "StopIteration", [4, 5, 6, 7]),
    ],
)
def test_a_batch_that_is_fetched_in_one_go_is_counted(rows, words, blamed):
    with pytest.raises((RuntimeError, ValueError), match=words) as caught:
        Fetcher(rows, list, "train", ways=Ways(in_one_go=True))[BatchRequest(range(4, 8), "")]
    assert named(caught.value.__notes__[0], "train") == blamed


class EndsWhenUnpickled:
    def __reduce__(self):
        return next, (iter(()),)


def test_a_loader_that_ends_for_any_reason_is_noticed():
    fetcher = Fetcher(range(9), lambda some: EndsWhenUnpickled() if 4 in some else some, "test")
    requests = (BatchRequest(range(at, at + 3), "") for at in (0, 3, 6))
    with pytest.raises(keepbest.KeepbestError, match='delivered examples 3 to 5 of "test"'):
        list(fetch_all(fetcher, requests, 1, torch.device("cpu")))


@pytest.mark.parametrize("loaders", [0, 1])
@pytest.mark.parametrize(("split", "length"), [("train", 62), ("val", 50)])
def test_a_stream_must_reach_the_length_that_it_declares(project, monkeypatch, split, length, loaders):
    monkeypatch.setenv("DECLARED", "length")
    given = {"recipe": project.add(STREAM), "params__scored": 50, "loader_workers": loaders, "epochs": 1}
    assert project.train(run="whole", **given).state.step == 10
    monkeypatch.setenv("CUT", f"{split}:all")
    with pytest.raises(keepbest.InputError, match=f"ended after 40 examples, and its __len__ is {length}"):
        project.train(**given)
    assert not project.run().checkpoints


@pytest.mark.parametrize(
    ("variables", "workers", "words"),
    [
        ({"CUT": "test:all", "DECLARED": "ids"}, 1, "gave 40 examples, but has 50 example_ids"),
        ({"CUT": "test:1"}, 2, "ended after 40 examples in one process and went on in another"),
        ({"CUT": "test:1", "AT": "17"}, 2, "ended after 17 examples in one process and went on in another"),
        ({"CUT": "test:all", "BY": "error"}, 1, 'by example 40 of .*dataset\\("test"\\)'),
    ],
)
def test_a_scored_stream_is_held_to_whatever_is_known_of_it(project, monkeypatch, variables, workers, words):
    project.train(recipe=project.add(STREAM), params__scored=50, steps=1, epochs=None)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(keepbest.KeepbestError, match=words):
        project.evaluate(workers=workers)


def test_parquet_files_that_shrink_after_they_were_counted_fail_a_prediction(project, monkeypatch, tmp_path):
    project.train(steps=1, epochs=None)
    file, table = tmp_path / "rows.parquet", pa.table({"x": [[0.0] * 8] * 9})
    pq.write_table(table, file)

    def count_and_shrink(*arguments):
        counts = tables.survey(*arguments)
        pq.write_table(table[:4], file)
        return counts

    monkeypatch.setattr(predict, "survey", count_and_shrink)
    done = cli("predict", "toy", "--input", file, "--out", tmp_path / "out", "--inline", "--storage", project.storage)
    assert done.status == 2 and "gave 4 examples, but has 9 rows" in done.err
    assert not Location(str(tmp_path / "out")).names()
