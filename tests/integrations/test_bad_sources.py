"""An import refuses what is damaged, malformed or far larger than it looks, and leaves no run."""

import json
import os
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

import keepbest
from tests.support.commands import cli
from tests.support.oversized import circular, doubled

WEIGHTS = {"weight": torch.ones(50, 50)}
INDEX = "model.safetensors.index.json"


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("KEEPBEST_STORAGE", str(tmp_path / "store"))
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


def refusal(path):
    done = cli("import", path, "toy/old")
    assert done.status == 2 and not os.path.exists(os.environ["KEEPBEST_STORAGE"]), done.err
    return done.err


def flip_a_bit(file, member):
    with zipfile.ZipFile(file) as archive:
        content = archive.read(next(name for name in archive.namelist() if name.endswith(member)))
    data = bytearray(file.read_bytes())
    data[data.index(content) + content.find(b"weight") % len(content)] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("member", ["data/0", "data.pkl"])
@pytest.mark.parametrize("name", ["model.pt", "last.ckpt", "checkpoint.pth.tar", "checkpoint-5/pytorch_model.bin"])
def test_a_flipped_bit_is_refused(source, name, member):
    (file := source / name).parent.mkdir(exist_ok=True)
    torch.save(WEIGHTS, file)
    flip_a_bit(file, member)
    assert f"{file} is damaged" in refusal(source)


@pytest.mark.slow
@pytest.mark.parametrize("damaged", ["part.bin", "ema.pt", "optimizer.pt"])
def test_a_flipped_bit_in_any_file_of_a_transformers_model_is_refused(source, damaged):
    (source / "config.json").write_text('{"model_type": "own"}')
    (source / "pytorch_model.bin.index.json").write_text('{"weight_map": {"weight": "part.bin"}}')
    for name in {"part.bin", damaged}:
        torch.save(WEIGHTS, source / name)
    flip_a_bit(source / damaged, "data/0")
    assert f"{damaged} is damaged" in refusal(source)


def test_a_file_that_was_saved_without_checksums_is_taken(source):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(WEIGHTS, source / "model.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert cli("import", source, "toy/old").status == 0


class Unfilled:
    def __reduce__(self):
        return np.ndarray, ((2**31,), "u1")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: {"big.weight": torch.zeros(1).expand(10**5, 10**5)}, "would expand to 37.3 GiB"),
        (lambda: {"ema": {f"{n}.weight": torch.zeros(1).expand(2**26) for n in range(9)}}, "would expand to 2.3 GiB"),
        (lambda: {"windows": torch.zeros(10**5).unfold(0, 50_000, 1)}, "would expand"),
        (lambda: {"history": doubled(35)}, "would expand"),
        (lambda: {"names": ["x" * 10**5] * 10**5}, "would expand"),
        (lambda: {"table": Unfilled()}, "would expand"),
        (lambda: {"config": circular()}, "contains itself"),
        (lambda: {"optimizer": {"state": 1, "param_groups": 2}}, "values of another kind"),
        (lambda: {"pytorch-lightning_version": "2", "global_step": "7"}, "values of another kind"),
        (lambda: {"pytorch-lightning_version": "2", "epoch": None}, "values of another kind"),
        (lambda: {"pytorch-lightning_version": "2", "callbacks": [1]}, "values of another kind"),
    ],
)
def test_a_small_file_that_asks_for_too_much_or_misleads_is_refused(source, make, words):
    torch.save({"model": WEIGHTS} | make(), source / "model.pt")
    assert words in refusal(source / "model.pt")


def test_an_archive_that_unpacks_to_too_much_is_refused_unread(source, monkeypatch):
    monkeypatch.setattr("keepbest.integrations.importer.files._ALLOWANCE", 0)
    monkeypatch.setattr(torch, "load", pytest.fail)
    with zipfile.ZipFile(source / "model.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model/data/0", bytes(2**20))
    assert "would expand" in refusal(source / "model.pt")


def test_tied_weights_count_once_and_a_modest_expanded_buffer_is_kept(source):
    shared, positions = torch.ones(2**18), torch.arange(512).expand(64, -1)
    torch.save({f"{n}.weight": shared for n in range(1100)} | {"ids": positions}, source / "model.pt")
    assert cli("import", source, "toy/old").status == 0
    assert torch.equal(keepbest.resolve("toy/old@latest").state_dict("model")["ids"], positions)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        (INDEX, [], "the whole is []"),
        (INDEX, {}, "weight_map is missing"),
        (INDEX, {"weight_map": None}, "weight_map is None"),
        (INDEX, {"weight_map": {}}, "weight_map is {}"),
        (INDEX, {"weight_map": {"weight": 1}}, "weight_map.weight is 1"),
        (INDEX, {"weight_map": {"weight": ""}}, "weight_map.weight is ''"),
        (INDEX, {"weight_map": {"weight": "a/.."}}, "weight_map.weight is 'a/..'"),
        (INDEX, {"weight_map": {"weight": "\ud800"}}, "weight_map.weight is"),
        (INDEX, {"weight_map": {"weight": "x" * 300}}, "File name too long"),
        (INDEX, {"weight_map": {"weight": INDEX}}, "not a file that torch.save wrote"),
        (INDEX, {"weight_map": {"weight": "a.safetensors", "bias": "a.safetensors"}}, "lists bias, which none"),
        ("trainer_state.json", [1], "the whole is [1]"),
        ("trainer_state.json", {"epoch": 1}, "global_step is missing"),
        ("trainer_state.json", {"global_step": "late"}, "global_step is 'late'"),
        ("trainer_state.json", {"global_step": -1}, "global_step is -1"),
        ("trainer_state.json", {"global_step": 10**30}, "global_step is 1000"),
        ("trainer_state.json", {"global_step": 1, "epoch": float("nan")}, "epoch is nan"),
        ("trainer_state.json", {"global_step": 1, "log_history": [3]}, "log_history.0 is 3"),
        ("trainer_state.json", {"global_step": 1, "best_model_checkpoint": 3}, "best_model_checkpoint is 3"),
        ("trainer_state.json", {"global_step": 1, "log_history": [{"step": 1, "eval_\n": 1}]}, "cannot name a metric"),
        ("config.json", None, "the whole is None"),
        ("adapter_config.json", 3, "the whole is 3"),
        ("checkpoint_manager_snapshot.json", [], "the whole is []"),
        ("checkpoint_manager_snapshot.json", {"checkpoint_results": [{}]}, "checkpoint_dir_name is missing"),
        ("result.json", [], "result.json:1 is not as"),
        ("result.json", {"checkpoint_dir_name": 3}, "checkpoint_dir_name is 3"),
    ],
)
def test_json_of_another_shape_is_refused_by_its_key(source, name, content, words):
    safetensors.torch.save_file(WEIGHTS, source / "a.safetensors")
    (source / name).write_text(json.dumps(content))
    assert words in refusal(source)


def test_a_bad_score_in_a_later_checkpoint_leaves_no_half_run(source):
    for step, name in enumerate(["eval_loss", "eval_\n"], 1):
        (folder := source / f"checkpoint-{step}").mkdir()
        safetensors.torch.save_file(WEIGHTS, folder / "model.safetensors")
        state = {"global_step": step, "log_history": [{"step": step, name: 1, "eval_huge": 10**400}]}
        (folder / "trainer_state.json").write_text(json.dumps(state))
    assert "cannot name a metric" in refusal(source)


@pytest.mark.parametrize("content", [{"\ud800.weight": torch.ones(2)}, {"model": WEIGHTS, "note": "caf\udce9"}])
def test_half_a_character_in_a_checkpoint_is_refused(source, content):
    torch.save(content, source / "model.pt")
    assert "half of a character" in refusal(source)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"architectures": 3}, "architectures is 3"),
        ({"architectures": ["BertModel"], "hidden_size": "x"}, "cannot make"),
        ({"architectures": ["BertModel"], "vocab_size": 10**9}, "far more than there are"),
    ],
)
def test_a_config_that_transformers_cannot_use_is_refused(source, config, words):
    safetensors.torch.save_file(WEIGHTS, source / "model.safetensors")
    (source / "config.json").write_text(json.dumps({"model_type": "bert"} | config))
    assert words in refusal(source)
