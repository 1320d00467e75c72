import itertools
import json
import math
import shutil
import warnings

import pytest

import keepbest
from keepbest.errors import InputError, StoreError
from keepbest.store.documents import checksum
from keepbest.store.journal import RunJournal
from tests.support.commands import cli, command
from tests.support.stores import Writer, flip_a_bit, tensor_file, write_run


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("KEEPBEST_STORAGE", str(tmp_path / "store"))
    return str(tmp_path / "store")


def where(ref):
    checkpoint = keepbest.resolve(ref)
    return checkpoint.run, checkpoint.step


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(("mode", "winner"), [("min", 0.3), ("max", 0.5)])
def test_a_finite_score_wins_wherever_the_bad_one_is(store, bad, mode, winner):
    for number, losses in enumerate(itertools.permutations([bad, 0.5, 0.3])):
        write_run(store, f"order-{number}", losses, mode=mode, keep_best=1, keep_last=1)
        assert keepbest.resolve(f"toy/order-{number}@best").metrics == {"val_loss": winner}


def test_with_no_finite_score_nothing_is_best(store):
    write_run(store, "first", [math.nan, math.inf])
    with pytest.raises(InputError, match=r"finite val_loss.*toy/first@latest"):
        keepbest.resolve("toy@best")
    assert cli("resolve", "toy/first@latest", "--json").json["metrics"] == {"val_loss": None}


def test_best_is_never_silently_latest(store):
    write_run(store, "first", [None, None], metric=None)
    with pytest.raises(InputError, match=r"no checkpoint\.metric"):
        keepbest.resolve("toy")


def test_every_kind_of_reference(storage, monkeypatch):
    monkeypatch.setenv("KEEPBEST_STORAGE", storage)
    write_run(storage, "lr-a", [0.1, 0.9])
    write_run(storage, "lr-b", [0.5, 0.4])
    write_run(storage, "other", [0.7, 0.05, 0.8])

    assert where("toy") == where("toy@best") == ("other", 2)
    assert where("toy/lr-*@best") == ("lr-a", 1)  # Not the run whose last score is better.
    assert where("toy/lr-b") == where("toy/lr-b@latest") == ("lr-b", 2)
    assert where("toy/lr-b@step=1") == ("lr-b", 1)
    assert where("toy@best:val_loss:max") == ("lr-a", 2)
    assert where("toy@latest") == ("other", 3)
    assert where(f"{storage}/toy/runs/lr-a/checkpoints/step-00000002") == ("lr-a", 2)


def test_ties_go_to_the_earlier_checkpoint(store):
    write_run(store, "z-older", [0.5, 0.2, 0.2])
    write_run(store, "a-newer", [0.2])
    assert where("toy") == ("z-older", 2)


def test_another_metric_warns_when_a_pruned_checkpoint_was_better(store):
    writer = Writer(store, keep_best=1, keep_last=1)
    for loss, accuracy in [(0.5, 0.99), (0.1, 0.8), (0.3, 0.9)]:
        writer.save(loss, val_accuracy=accuracy)

    with pytest.warns(UserWarning, match=r"toy/first@step=1 had a better val_accuracy \(0.99\) but was pruned"):
        assert where("toy@best:val_accuracy:max") == ("first", 3)
    with warnings.catch_warnings(action="error"):
        assert where("toy@best") == ("first", 2)


def test_scores_on_other_data_are_left_out_and_named(store):
    write_run(store, "easy-data", [0.01], data="1-easy")
    write_run(store, "newest-finished", [0.5])
    write_run(store, "unscored", [None], metric=None)
    write_run(store, "unfinished", [0.02], "stopped", data="1-other")

    cli("rank", "toy/newest-finished")
    answer = cli("resolve", "toy")
    assert answer.out == f"{store}/toy/runs/newest-finished/checkpoints/step-00000001\n"
    assert "other validation data than toy/newest-finished: easy-data, unfinished" in answer.err
    assert "no finite val_loss: unscored" in answer.err


@pytest.mark.parametrize(
    ("ref", "message"),
    [
        ("toyy", 'Did you mean "toy"'),
        ("toy/frist", 'Did you mean "first"'),
        ("toy@best:val_los:min", "Recorded metrics: val_loss"),
        ("toy@best:val_loss", "needs a direction"),
        ("toy@step=1", "needs one run"),
        ("toy/first@step=7", "Steps kept: 1, 2"),
        ("toy/first@", "is not a reference"),
        ("toy/../first", "cannot name a run"),
        ("..@best", "cannot name an experiment"),
        ("/some/folder", "is not a checkpoint's URI"),
        ("/some/folder/checkpoints/step-1", "There is no run at /some/folder"),
    ],
)
def test_a_bad_reference_gets_its_cause_and_status_2(store, ref, message):
    write_run(store, "first", [0.5, 0.4])
    for verb in ("resolve", "evaluate"):
        outcome = cli(verb, ref)
        assert (outcome.status, outcome.out) == (2, "")
        assert message in outcome.err and len(outcome.err.splitlines()) == 1


def test_a_run_folder_works_wherever_it_is_moved(store, tmp_path):
    shutil.move(write_run(store, "first", [0.5]).folder.uri, tmp_path / "moved")
    checkpoint = keepbest.resolve(tmp_path / "moved/checkpoints/step-00000001")
    assert (checkpoint.experiment, checkpoint.run, checkpoint.state_dict()["bias"].item()) == ("toy", "first", 1)


def forge_manifest(run, data):
    """As someone would who also corrects the checksum in the journal."""
    (run.folder / run.latest.saved.manifest).replace(data)
    forged = (run.latest.saved.but(id=checksum([data])),)
    RunJournal(run.folder).append("commit", lambda state: state.but(checkpoints=forged))


@pytest.mark.parametrize("path", ["../../other/weights.safetensors", "/etc/passwd", "a/../../b"])
def test_a_manifest_whose_paths_leave_the_run_is_refused(store, path):
    run = write_run(store, "first", [0.5])
    manifest = run.latest.manifest.model_dump(mode="json")
    manifest["items"]["model"]["files"][path] = {"size": 1, "checksum": "0"}
    forge_manifest(run, json.dumps(manifest).encode())
    with pytest.raises(StoreError, match="leaves the run's folder"):
        keepbest.resolve("toy").state_dict()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: b'{"params":' + b"[" * 100_000, "not a valid keepbest file"),
        (lambda: b" " * (65 << 20), "over 64 MiB"),
        (lambda: b'{"format": 4}', "Upgrade keepbest"),
    ],
)
def test_an_endless_huge_or_newer_manifest_is_refused(store, make, message):
    forge_manifest(write_run(store, "first", [0.5]), make())
    with pytest.raises(keepbest.KeepbestError, match=message):
        keepbest.resolve("toy").state_dict()


def test_ls_lists_experiments_runs_best_first_and_checkpoints_by_step(store):
    write_run(store, "worse", [0.5, 0.6])
    write_run(store, "better", [0.3, 0.1, 0.2])
    write_run(store, "empty", [], "failed")

    assert cli("ls", "--json").json == [{"experiment": "toy", "runs": 3}]
    runs = cli("ls", "toy", "--json").json
    assert [(run["run"], run["status"], run["step"]) for run in runs] == [
        ("better", "finished", 3),
        ("worse", "finished", 2),
        ("empty", "failed", 0),
    ]
    assert runs[0]["best"] == {
        key: value for key, value in cli("resolve", "toy", "--json").json.items() if key != "notes"
    }
    assert set(runs[0]["best"]) == {"uri", "id", "experiment", "run", "step", "epoch", "metrics", "params"}
    assert [found["step"] for found in cli("ls", "toy/better", "--json").json] == [1, 2, 3]
    assert cli("ls", "toy").out.splitlines()[1].split()[:4] == ["better", "finished", "3", "0.1000"]
    assert cli("ls", "toy/better").out.splitlines()[3].endswith("best")
    assert "failed" in cli("show", "toy/empty").out


def test_verify_passes_a_whole_checkpoint_and_names_a_damaged_file(storage):
    file = tensor_file(write_run(storage, "first", [0.5]).latest)
    assert cli("verify", "toy", "--storage", storage, "--json").json["ok"]
    assert cli("show", "toy", "--storage", storage, "--json").json["items"]["model"]["kind"] == "module"

    flip_a_bit(file)
    outcome = cli("verify", "toy", "--storage", storage)
    assert outcome.status == 1 and f"{file} has the wrong checksum" in outcome.err


def test_a_usage_error_has_status_2():
    outcome = cli("resolve", "toy", "--stroage", "x")
    assert outcome.status == 2 and "keepbest resolve --help" in outcome.err


def test_reading_imports_nothing_heavy(store):
    write_run(store, "first", [0.5])
    script = """
import sys, keepbest
from keepbest.cli.main import run
keepbest.resolve("toy").items, keepbest.runs("toy")[0].history
assert [run([verb, "toy"]) for verb in ("ls", "show", "resolve", "verify")] == [0] * 4
heavy = {"torch", "ray", "prefect", "mlflow", "numpy", "matplotlib", "plotext", "PIL", "tensorboard"}
sys.exit(str(heavy & set(sys.modules) or "light"))
"""
    assert command("-c", script, program="python").err.strip() == "light"
