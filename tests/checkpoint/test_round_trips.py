import collections
import copy
import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler, swa_utils

import keepbest
from keepbest.checkpoint import layout, pieces
from keepbest.checkpoint.encoding import Encoder, decode
from keepbest.checkpoint.saving import Saver
from keepbest.errors import DamagedCheckpointError, InputError
from tests.support.models import Tied, save_wrapped
from tests.support.projects import same_weights
from tests.support.ranks import on_ranks
from tests.support.stores import Writer, cut_in_half, flip_a_bit, save_items, tensor_file

keys = st.text(max_size=3) | st.just("$") | st.integers() | st.tuples(st.integers(), st.text(max_size=2))
leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
values = st.recursive(
    leaves, lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner), max_leaves=12
)


@settings(derandomize=True, database=None, max_examples=150, deadline=None)
@given(values)
def test_any_plain_state_survives_strict_json(value):
    text = json.dumps(Encoder("item").encode(value), allow_nan=False)
    assert repr(decode(json.loads(text), {})) == repr(value)


def test_what_json_lacks_comes_back_with_its_type(tmp_path):
    state = {
        "counter": collections.Counter({3: 1}),
        "ordered": collections.OrderedDict(b=1, a=2),
        "default": collections.defaultdict(int, x=1),
        "deque": collections.deque([1.0, -math.inf], maxlen=3),
        "others": [{2}, frozenset("a"), range(3), 1j, torch.Size([2]), torch.bfloat16, Path("a/b"), 2**100, 1e-320],
        "numpy": [np.float32(0.1), np.arange(200.0).reshape(2, 100).T, np.array(["é"]), np.zeros((0, 2))],
    }
    loaded = keepbest.resolve(save_items(tmp_path, state=keepbest.State(**state))).state_dict("state")
    assert repr(loaded) == repr(state)


@pytest.mark.parametrize("background", [True, False])
def test_every_dtype_and_shape_comes_back_in_files_of_bounded_size(tmp_path, monkeypatch, background):
    monkeypatch.setattr(layout, "FILE_BYTES", 1024)
    monkeypatch.setattr(pieces, "_BLOCK_BYTES", 640)
    tensors = {name: torch.rand(37, 19).mul(100).to(dtype) for name, dtype in layout.DTYPES.items()}
    tensors |= {"scalar": torch.tensor(3), "empty": torch.zeros(0, 4), "turned": torch.rand(30, 20).T}
    tensors |= {"stepped": torch.arange(9)[::2], "stretched": torch.ones(1).expand(5), "column": torch.rand(1, 3)[:, 0]}
    writer = Writer(tmp_path)
    saver = Saver(writer.folder, 1, writer.attempt.commit, background=background)
    saver.save(1, {"state": keepbest.State(**tensors)})
    saver.wait()

    loaded = keepbest.resolve("toy@latest", tmp_path).state_dict("state")
    for name, tensor in tensors.items():
        assert (loaded[name].dtype, loaded[name].tolist()) == (tensor.dtype, tensor.tolist())
    files = list(tmp_path.rglob("*.safetensors"))
    assert len(files) > 30
    assert all(sum(tensor.nbytes for tensor in load_file(file).values()) <= 1024 for file in files)


def test_the_store_holds_only_safetensors_and_strict_json(project):
    project.train(params__losses=[math.nan, 0.5])

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    files = [path for path in Path(project.storage).rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".safetensors", ".py"}
    for path in files:
        if path.suffix == ".json":
            json.loads(path.read_text(), parse_constant=refuse)
    best = project.run().best
    assert same_weights(load_file(tensor_file(best).uri), project.weights())
    assert set(project.weights(item="optimizer")["state"]) >= {"model.0.weight", "model.4.bias"}


@pytest.mark.slow
def test_a_model_saved_under_ddp_and_compile_loads_into_a_plain_one(tmp_path):
    expected, _ = on_ranks(2, save_wrapped, str(tmp_path))
    plain = Tied()
    checkpoint = keepbest.load_checkpoint("toy@latest", storage=tmp_path, model=plain)

    assert torch.equal(plain(torch.arange(5)), expected)
    assert plain.head.weight is plain.embedding.weight
    state = checkpoint.state_dict("model")
    assert list(state) == list(plain.state_dict()) and "module.weight" in state
    assert state["head.weight"] is state["embedding.weight"]


def test_a_mismatch_names_the_keys_and_changes_nothing(tmp_path):
    uri = save_items(tmp_path, a=nn.Linear(2, 2), model=nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
    fitting, other = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(2, 2))
    before = copy.deepcopy(fitting.state_dict())

    with pytest.raises(InputError, match=r"lacks 2.weight, 2.bias.*no place for 1.weight.*0.weight \(stored \[2, 2\]"):
        keepbest.load_checkpoint(uri, a=fitting, model=other)
    assert same_weights(fitting.state_dict(), before)
    with pytest.raises(InputError, match=r'no item "modle". Did you mean "model"'):
        keepbest.load_checkpoint(uri, modle=other)


def test_separate_weights_are_not_silently_tied(tmp_path):
    untied = Tied()
    untied.head.weight = nn.Parameter(torch.rand(11, 4))
    with pytest.raises(InputError, match="are tied here"):
        keepbest.load_checkpoint(save_items(tmp_path, model=untied), model=Tied())


def test_weights_load_into_another_dtype_memory_format_or_a_lazy_module(tmp_path):
    saved = nn.Conv2d(3, 4, 3)
    uri = save_items(tmp_path, model=saved)
    for target in (
        nn.Conv2d(3, 4, 3).double(),
        nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last),
        nn.LazyConv2d(4, 3),
    ):
        keepbest.load_checkpoint(uri, model=target)
        assert torch.equal(target.weight.float(), saved.weight)


def training_objects():
    model = nn.Linear(3, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    return {
        "model": model,
        "optimizer": optimizer,
        "average": swa_utils.AveragedModel(model),
        "steps": lr_scheduler.MultiStepLR(optimizer, [2, 5, 7]),
        "plateau": lr_scheduler.ReduceLROnPlateau(optimizer, patience=3, factor=0.5),
        "noise": torch.Generator(),
        "numpy": np.random.default_rng(),
        "python": random.Random(),
    }


def take_steps(objects, count):
    rates = []
    for _ in range(count):
        x = torch.randn(4, 3, generator=objects["noise"]) + objects["numpy"].random() + objects["python"].random()
        objects["optimizer"].zero_grad()
        objects["model"](x).square().mean().backward()
        objects["optimizer"].step()
        objects["average"].update_parameters(objects["model"])
        objects["steps"].step()
        objects["plateau"].step(1.0)
        rates.append(objects["optimizer"].param_groups[0]["lr"])
    return rates


def test_averages_schedulers_and_generators_come_back_behaving_the_same(tmp_path):
    original, restored = training_objects(), training_objects()
    take_steps(original, 3)
    keepbest.load_checkpoint(save_items(tmp_path, **original), **restored)

    rates = take_steps(original, 7)
    assert take_steps(restored, 7) == rates and len(set(rates)) > 3
    assert same_weights(restored["average"].state_dict(), original["average"].state_dict())


def test_optimizer_state_follows_names_when_parameters_are_reordered(tmp_path):
    def make(order):
        model = nn.ModuleDict({name: nn.Linear(2, 2) for name in order})
        return model, torch.optim.Adam(model.parameters())

    model, optimizer = make("ab")
    (model["a"](torch.ones(2)).sum() + 5 * model["b"](torch.ones(2)).sum()).backward()
    optimizer.step()
    other, other_optimizer = make("ba")
    keepbest.load_checkpoint(
        save_items(tmp_path, model=model, optimizer=optimizer), model=other, optimizer=other_optimizer
    )

    assert torch.equal(
        other_optimizer.state[other["b"].weight]["exp_avg"], optimizer.state[model["b"].weight]["exp_avg"]
    )


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ({}, "there are no items"),
        ({"model": nn.ReLU(), "notes": keepbest.State(a=1)}, "hold no tensors"),
        ({"state": keepbest.State(x=torch.ones(1), hook={"f": print})}, r"state\['hook'\]\['f'\].*only pickle"),
        ({"model": {"weight": torch.ones(1)}}, "has no state_dict"),
    ],
)
def test_what_cannot_be_a_checkpoint_is_refused_before_anything_is_written(tmp_path, items, message):
    writer = Writer(tmp_path)
    with pytest.raises(InputError, match=message):
        writer.saver.save(1, items)
    assert not (writer.folder / "checkpoints").walk()


@pytest.mark.parametrize("damage", [cut_in_half, flip_a_bit, lambda file: file.delete()])
def test_every_load_checks_every_file_and_names_a_damaged_one(storage, damage):
    writer = Writer(storage, keep_last=None)
    for pick in (
        tensor_file,
        lambda c: c.run.folder / c.item("model").index,
        lambda c: c.run.folder / c.saved.manifest,
    ):
        checkpoint = writer.save()
        damage(file := pick(checkpoint))
        for load in (lambda c: c.state_dict(), lambda c: keepbest.load_checkpoint(c, model=nn.Linear(2, 1))):
            with pytest.raises(DamagedCheckpointError, match=file.name):
                load(keepbest.resolve(checkpoint.uri))


def test_optimizer_state_keeps_its_parameters_memory_format(tmp_path):
    model = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(torch.rand(1, 3, 5, 5)).sum().backward()
    optimizer.step()
    before = optimizer.state[model.weight]["exp_avg"].clone()
    keepbest.load_checkpoint(save_items(tmp_path, model=model, optimizer=optimizer), model=model, optimizer=optimizer)
    after = optimizer.state[model.weight]["exp_avg"]
    assert after.equal(before) and after.stride() == model.weight.stride()
