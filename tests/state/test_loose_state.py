"""The snapshot, loose state and the undoing of a pass, on bare objects."""

import collections
import datetime
import importlib
import sys
import types
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
import torchmetrics
from omegaconf import OmegaConf
from sklearn.preprocessing import StandardScaler

import keepbest
from keepbest.checkpoint.digest import digest
from keepbest.checkpoint.encoding import Encoder, decode
from keepbest.checkpoint.items import capture
from keepbest.checkpoint.merging import copied
from keepbest.errors import InputError
from keepbest.state import copies
from keepbest.state.authors import OwnCode
from keepbest.state.loose import LooseState
from keepbest.state.snapshot import Scope, Snapshot
from keepbest.state.traces import Traces

CPU = torch.device("cpu")


class Holder:
    def __init__(self, **values):
        vars(self).update(values)


def watched(holder, saved=None):
    loose = LooseState({"self": holder, "classes": [Holder, Point]}, dict, Scope(OwnCode(), code=False))
    assert not loose.restore(saved or {}, CPU).nowhere
    return loose


def resumed(make, change):
    """A fresh object with the loose state of one that was changed, and what was lost."""
    loose = watched(first := make())
    change(first)
    stored = (encoder := Encoder("")).encode(loose.collect())
    watched(second := make(), decode(stored, copied(encoder.tensors)))
    return second, stored.get("lost", [])


Point = collections.namedtuple("Point", "x y")


@pytest.mark.parametrize(
    "value",
    [
        datetime.datetime(2020, 1, 2, 3, 4, 5, 6, datetime.UTC),
        datetime.timedelta(1, 2, 3),
        collections.deque([[1], [2]], 2),
        collections.defaultdict(list, a=[1]),
        collections.Counter("aab"),
        {(1, "a"): {2.5}},
        Point(1, [2]),
        types.SimpleNamespace(a=[1]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_new_value_comes_back_as_what_it_was(value):
    second, lost = resumed(lambda: Holder(value=None), lambda first: setattr(first, "value", value))
    assert (type(second.value), repr(second.value), lost) == (type(value), repr(value), [])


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


def test_what_was_shared_is_shared_again():
    def change(first):
        first.row, first.head, first.array = first.rows[1500], first.bank[2:4], first.bank.numpy()
        first.ring = Holder(log=[])
        first.ring.next, first.log = first.ring, first.ring.log

    second, lost = resumed(lambda: Holder(rows=[{"n": n} for n in range(2000)], bank=torch.zeros(8)), change)
    second.bank += 1
    assert second.row is second.rows[1500] and (second.head.tolist(), second.array.sum(), lost) == ([1, 1], 8, [])
    assert second.ring.next is second.ring and second.log is second.ring.log


def test_a_dict_that_knows_parameters_by_their_ids_knows_the_new_ones():
    def make():
        return Holder(weight=(weight := torch.nn.Parameter(torch.ones(1))), steps={id(weight): 0})

    second, _ = resumed(make, lambda first: first.steps.update({id(first.weight): 3}))
    assert second.steps == {id(second.weight): 3}


def test_what_a_metric_has_gathered_comes_back():
    def make():
        alike = [torchmetrics.Precision("binary"), torchmetrics.Recall("binary")]  # These come to share their state.
        return Holder(
            both=torchmetrics.MetricCollection([torchmetrics.MeanMetric(), torchmetrics.CatMetric()]),
            alike=torchmetrics.MetricCollection(alike),
        )

    def change(holder, guess=1):
        holder.both.update(torch.tensor([1.0, 2.0]))
        holder.alike.update(torch.tensor([guess]), torch.tensor([1]))

    second, lost = resumed(make, change)
    change(second, 0)
    assert (second.both.compute()["CatMetric"].tolist(), lost) == ([1, 2, 1, 2], [])
    assert second.alike.compute() == {"BinaryPrecision": 1, "BinaryRecall": 0.5}


class Annealed(torch.nn.Linear):
    @property
    def heat(self):
        return self._heat


def test_a_private_attribute_of_the_users_own_class_comes_back():
    def make():
        (module := Annealed(1, 1))._heat = 1.0
        return Holder(module=module)

    assert resumed(make, lambda first: setattr(first.module, "_heat", 0.5))[0].module.heat == 0.5


def big():
    table = pd.DataFrame({"label": [0, 1], "name": ["a", "b"], "day": pd.date_range("2020", periods=2, tz="UTC")})
    arrays = {"counts": np.zeros(3_000_000, np.float32), "records": np.zeros(3, [("id", "i4")])}
    return Holder(
        objects=[Holder(loss=0.0) for _ in range(1500)],
        table=table,
        spare=1,
        config=OmegaConf.create({"lr": 1}),
        **arrays,
    )


@pytest.mark.parametrize(
    ("change", "read"),
    [
        (lambda first: setattr(first.objects[1400], "loss", 1.0), lambda found: found.objects[1400].loss),
        (lambda first: first.objects.append(Holder(loss=1.0)), lambda found: found.objects[-1].loss),
        (lambda first: first.counts.put(1_234_567, 1), lambda found: found.counts.sum()),
        (lambda first: delattr(first, "spare"), lambda found: not hasattr(found, "spare")),
    ],
)
def test_one_change_in_much_data_comes_back(change, read):
    second, lost = resumed(big, change)
    assert (read(second), lost) == (1, [])


@pytest.mark.parametrize(
    ("change", "lost"),
    [
        (lambda first: first.table.iloc.__setitem__((1, 0), 7), "self.table"),
        (lambda first: first.table.iloc.__setitem__((1, 1), "c"), "self.table"),
        (lambda first: setattr(first.config, "lr", 2), "self.config"),
        (lambda first: first.records["id"].fill(5), "self.records"),
        (lambda first: setattr(first.objects[3], "loss", iter([])), "self.objects[3].loss"),
        (lambda first: setattr(first, "spare", "\udc80"), "self.spare"),
    ],
)
def test_a_change_that_cannot_be_saved_is_named(change, lost):
    assert resumed(big, change)[1] == [lost]


class Cycling:
    """The documented way to keep a second loader: its `state_dict` answers for the iterator inside it."""

    def __init__(self):
        self.taken, self.rows = 0, None

    def take(self):
        self.rows, self.taken = self.rows or iter(range(self.taken, 99)), self.taken + 1
        return next(self.rows)

    def state_dict(self):
        return {"place": self.taken}

    def load_state_dict(self, state):
        self.taken, self.rows = state["place"], None


def test_an_object_with_a_state_dict_is_taken_at_its_word():
    second, lost = resumed(lambda: Holder(cycle=Cycling()), lambda first: first.cycle.take())
    assert (second.cycle.take(), lost) == (1, [])


def test_no_memory_is_held_that_the_recipe_has_let_go():
    loose = watched(holder := Holder(shadow={"weight": torch.ones(4)}))
    old, holder.shadow = weakref.ref(holder.shadow["weight"]), {"weight": torch.zeros(4)}
    assert old() is None and loose.collect()


def test_a_value_that_is_replaced_at_the_same_address_is_noticed():
    def change(first):
        for _ in range(50):  # Python soon gives a new tensor and a new tuple the ids of dead ones.
            first.pair, first.by_name["weight"] = (first.pair[0] + 1,), first.by_name["weight"] + 1

    second, _ = resumed(lambda: Holder(pair=(torch.zeros(1),), by_name={"weight": torch.zeros(1)}), change)
    assert second.pair[0] == second.by_name["weight"] == 50


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([-1] * 2000, [-1] * 1999 + [-2]),
        ([{"a": (1, "x")}] * 5000, [{"a": (1, "x")}] * 4999 + [{"a": (1, "y")}]),
        ({"a": [1], "b": [2, 3]}, {"a": [1, 2], "b": [3]}),
        ([None, 1.0, torch.zeros(2)], [None, 1.0, torch.ones(2)]),
        (torch.eye(3).to_sparse(), 2 * torch.eye(3).to_sparse()),
        (torch.zeros(4, 6)[:, ::2].clone(), torch.ones(4, 6)[:, ::2]),
    ],
)
def test_a_hash_follows_the_content(before, after):
    assert digest(copied(before)) == digest(before) != digest(after)


def test_any_amount_of_plain_data_is_one_object_of_a_snapshot():
    rows = [{"id": n, "tokens": [n]} for n in range(100_000)]
    assert len(Snapshot({"self": Holder(rows=rows)}, Scope(OwnCode(), code=False)).nodes) == 2


def test_an_unchanged_value_of_a_state_is_encoded_once():
    state = keepbest.State(rows=[{"id": n} for n in range(100)], step=0)
    first = capture({"state": state})["state"].state
    state.step += 1
    second = capture({"state": state})["state"].state
    state.rows[99]["id"] = -1
    third = capture({"state": state})["state"].state
    assert second["rows"] is first["rows"] and (second["step"], third["rows"][99]) == (1, {"id": -1})


def test_a_library_is_no_code_of_the_users_wherever_it_lies(tmp_path, monkeypatch):
    for folder, name in (
        ("project", "mine"),
        ("project", "sibling"),
        ("project/site-packages", "installed"),
        ("else", "far"),
    ):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / f"own_{name}.py").write_text("class Thing: pass")
        monkeypatch.syspath_prepend(tmp_path / folder)
        monkeypatch.setitem(sys.modules, f"own_{name}", importlib.import_module(f"own_{name}"))
    own = OwnCode(sys.modules["own_mine"].Thing)
    assert [own.has_module(f"own_{name}") for name in ("mine", "sibling", "installed", "far")] == [1, 1, 0, 0]


def edit_one_element(state):
    state.bank.data[1] += 1


def traced(thing):
    recipe = keepbest.Recipe()
    vars(recipe).update(run=types.SimpleNamespace(rank=0), thing=thing)
    return Traces(recipe)


@pytest.mark.parametrize(
    ("make", "change", "read"),
    [
        (lambda: keepbest.State(bank=torch.zeros(5_000_000)), edit_one_element, lambda state: state.bank.sum().item()),
        (lambda: {"rows": []}, lambda buffer: buffer["rows"].append(1), lambda buffer: len(buffer["rows"])),
        (lambda: pd.DataFrame({"n": [0]}), lambda table: table.loc.__setitem__(len(table), 1), len),
        (
            StandardScaler,
            lambda scaler: scaler.partial_fit(np.random.rand(4, 1)),
            lambda scaler: [np.sum(getattr(scaler, name, 0)) for name in ("mean_", "n_samples_seen_")],
        ),
        (torchmetrics.SumMetric, lambda metric: metric.update(1), lambda metric: metric.sum_value.item()),
    ],
)
def test_a_pass_leaves_no_trace_in_what_training_changes_too(make, change, read):
    traces, first = traced(thing := make()), read(thing)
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


def test_a_change_that_is_too_large_to_undo_is_refused(monkeypatch):
    monkeypatch.setattr(copies, "MOST_COPIED", 100)
    (traces := traced(bank := np.zeros(100))).before_step()
    with traces.of_validation():
        bank += 1  # Only scoring has changed it so far, so it stays.
    traces.before_step()
    bank += 1
    with pytest.raises(InputError, match=r"Scoring changed self\.thing"), traces.of_validation():
        bank += 1
