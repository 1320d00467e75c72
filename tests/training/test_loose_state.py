"""The walk for loose state, and the undoing of a pass, on bare objects."""

import datetime
import types

import numpy as np
import pandas as pd
import pytest
import torch
import torchmetrics
from sklearn.preprocessing import StandardScaler

import keepbest
from keepbest.recipes import changes
from keepbest.recipes.changes import copied, signature
from keepbest.recipes.loose import LooseState
from keepbest.recipes.reach import Search
from keepbest.recipes.traces import Traces


class Holder:
    def __init__(self, **values):
        vars(self).update(values)


def watched(holder):
    return LooseState(lambda: {"self": holder}, dict, lambda **options: Search(code=False, **options))


def resumed(make, change):
    """A fresh object with the loose state of one that was changed, and what was lost."""
    loose = watched(first := make())
    change(first)
    entries = copied(loose.collect())
    watched(second := make()).restore(entries, torch.device("cpu"))
    return second, loose.lost


def test_records_of_numpy_can_be_walked():
    rows = np.zeros(3, [("id", "i4"), ("weight", "f4")])
    loose = watched(Holder(row=rows[0], some=[rows[1]], by_name={"last": rows[2]}))
    assert (loose.collect(), loose.lost) == ({}, [])
    rows["id"][1] = 5
    assert (loose.collect(), loose.lost) == ({}, ["self.some"])


def test_a_time_comes_back_and_so_do_the_counters_beside_it():
    now = datetime.datetime(2020, 1, 2, 3, 4, 5, 6, datetime.UTC)
    values = {"count": 3, "began": now, "last": now, "took": datetime.timedelta(1, 2, 3)}
    second, lost = resumed(
        lambda: Holder(count=0, began=None, last=datetime.datetime.min), lambda first: vars(first).update(values)
    )
    assert (vars(second), lost) == (values, [])


def test_a_switch_to_another_object_or_function_of_the_recipe_comes_back():
    def make():
        losses, heads = [torch.abs, torch.square], [Holder(uses=0), Holder(uses=0)]
        return Holder(loss=losses[0], head=heads[0], losses=losses, heads=heads)

    def change(first):
        first.loss, first.head = first.losses[1], first.heads[1]
        first.head.uses = 4

    second, lost = resumed(make, change)
    assert (second.loss, second.head, lost) == (torch.square, second.heads[1], [])
    assert [head.uses for head in second.heads] == [0, 4]


def test_what_a_metric_has_gathered_comes_back():
    def make():
        return Holder(both=torchmetrics.MetricCollection([torchmetrics.MeanMetric(), torchmetrics.CatMetric()]))

    second, lost = resumed(make, lambda first: first.both.update(torch.tensor([1.0, 2.0])))
    second.both.update(torch.tensor([6.0]))
    found = second.both.compute()
    assert (found["MeanMetric"], found["CatMetric"].tolist(), lost) == (3, [1, 2, 6], [])


class Annealed(torch.nn.Module):
    @property
    def heat(self):
        return self._heat


def test_a_private_attribute_that_only_a_property_reads_comes_back():
    def make():
        (module := Annealed())._heat = 1.0
        return Holder(module=module)

    assert resumed(make, lambda first: setattr(first.module, "_heat", 0.5))[0].module.heat == 0.5


@pytest.mark.parametrize(
    ("change", "lost"),
    [
        (lambda first: setattr(first.records[1400], "loss", 1.0), ["the rest of self.records"]),
        (lambda first: first.records.append(Holder(loss=0.0)), ["the rest of self.records"]),
        (lambda first: first.table.iloc.__setitem__((1, 0), 7), ["self.table"]),
        (lambda first: first.table.iloc.__setitem__((1, 1), "c"), ["self.table"]),
        (lambda first: delattr(first, "spare"), ["self.spare"]),
        (lambda first: setattr(first.records[3], "loss", 1.0), []),
    ],
)
def test_a_change_that_cannot_be_saved_is_named(change, lost):
    def make():
        table = pd.DataFrame({"label": [0, 1], "name": ["a", "b"], "day": pd.date_range("2020", periods=2, tz="UTC")})
        return Holder(records=[Holder(loss=0.0) for _ in range(1500)], table=table, spare=1)

    assert resumed(make, change)[1] == lost


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([-1] * 2000, [-1] * 1999 + [-2]),
        ([{"a": (1, "x")}] * 5000, [{"a": (1, "x")}] * 4999 + [{"a": (1, "y")}]),
        ({"a": [1], "b": [2, 3]}, {"a": [1, 2], "b": [3]}),
        ([None, 1.0, torch.zeros(2)], [None, 1.0, torch.ones(2)]),
    ],
)
def test_a_signature_follows_the_content(before, after):
    assert signature(copied(before)) == signature(before) != signature(after)


def test_a_walk_does_not_visit_each_entry_of_large_data(monkeypatch):
    visits, of_one, is_data = [], changes._of_one, Search._is_data
    monkeypatch.setattr(changes, "_of_one", lambda *arguments: visits.append(1) or of_one(*arguments))
    monkeypatch.setattr(Search, "_is_data", lambda *arguments: visits.append(1) or is_data(*arguments))
    tokens = [[n] * 1000 for n in range(1000)]
    watched(Holder(tokens=tokens, rows=[{"id": n} for n in range(200_000)], documents=[Holder(t=t) for t in tokens]))
    assert len(visits) < 10_000


class Buffer:
    def __init__(self):
        self.rows = []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def edit_one_element(state):
    state.bank.data[1] += 1


@pytest.mark.parametrize(
    ("make", "change", "read"),
    [
        (lambda: keepbest.State(bank=torch.zeros(5_000_000)), edit_one_element, lambda state: state.bank.sum().item()),
        (Buffer, lambda buffer: buffer.rows.append(1), len),
        (
            StandardScaler,
            lambda scaler: scaler.partial_fit(np.random.rand(4, 1)),
            lambda scaler: [np.sum(getattr(scaler, name, 0)) for name in ("mean_", "n_samples_seen_")],
        ),
        (torchmetrics.SumMetric, lambda metric: metric.update(1), lambda metric: metric.sum_value.item()),
    ],
)
def test_a_pass_leaves_no_trace_in_what_training_changes_too(make, change, read):
    recipe = keepbest.Recipe()
    vars(recipe).update(run=types.SimpleNamespace(rank=0), thing=(thing := make()))
    traces, first = Traces(recipe), read(thing)
    with traces.none_left():
        change(thing)
    assert read(thing) == first
    traces.before_step()
    change(thing)
    trained = read(thing)
    with traces.of_validation():
        change(thing)
    traces.settle()
    assert read(thing) == trained != first
