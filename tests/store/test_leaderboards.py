"""Runs are ranked only among their like, and which group counts is never decided by who ran last."""

import pytest
import torch

import keepbest
from keepbest.errors import InputError
from tests.support.commands import cli
from tests.support.stores import write_run


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("KEEPBEST_STORAGE", str(tmp_path / "store"))
    return tmp_path / "store"


def best(ref="toy@best"):
    return cli("resolve", ref, "--json").json["run"]


def names():
    return [run.name for run in keepbest.runs("toy")]


@pytest.mark.parametrize("outcome", ["finished", "stopped"])
def test_other_validation_data_leaves_no_best_until_somebody_says_which_counts(store, outcome):
    write_run(store, "real", [0.5], outcome, data="1000-a")
    write_run(store, "smoke", [0.1], data="6-b")
    with pytest.raises(
        InputError, match=r"(?s)validation data.*1,000 examples.*real.*6 examples.*keepbest rank toy/RUN"
    ):
        keepbest.resolve("toy@best")
    assert best("toy/smoke@best") == "smoke" and "Not ranked" in cli("ls", "toy").out
    boards = cli("rank", "toy/real", "--json").json["leaderboards"]
    assert [(one["runs"], one["current"], one["best"]["run"]) for one in boards] == [
        (["real"], True, "real"),
        (["smoke"], False, "smoke"),
    ]
    write_run(store, "better", [0.4], data="1000-a")
    write_run(store, "smoke2", [0.0], data="7-c")
    assert best() == best("toy@best:val_loss:min") == "better"


def test_another_direction_is_another_leaderboard(store):
    write_run(store, "low", [0.1])
    write_run(store, "high", [0.9], mode="max")
    assert "differ in their metric" in cli("resolve", "toy@best").err
    assert best("toy@best:val_loss:max") == "high"


def test_the_latest_finished_date_counts_whoever_ran_last(store):
    write_run(store, "tuesday", [0.5], data="9-t", as_of="2026-03-03")
    write_run(store, "backfill", [0.1], data="9-m", as_of="2026-03-02")
    write_run(store, "smoke", [0.1], data="2-s")
    write_run(store, "second-try", [0.1], data="3-s", as_of="2026-03-03")
    write_run(store, "died", [0.1], "failed", data="9-w", as_of="2026-03-04")
    assert best() == "tuesday"
    assert "backfill" not in cli("resolve", "toy@best").err  # Earlier nights are no news.
    write_run(store, "wednesday", [0.7], data="9-x", as_of="2026-03-04")
    assert best() == "wednesday"


def test_a_choice_holds_until_a_later_date_finishes(store):
    write_run(store, "monday", [0.5], data="9-m", as_of="2026-03-02")
    write_run(store, "bad-data", [0.1], data="9-t", as_of="2026-03-03")
    cli("rank", "toy/monday")
    write_run(store, "again", [0.1], data="9-t", as_of="2026-03-03")
    assert best() == "monday"
    write_run(store, "wednesday", [0.7], data="9-w", as_of="2026-03-04")
    assert best() == "wednesday"


def test_a_policy_spares_every_best_until_one_leaderboard_is_current(store):
    for name, loss, data in [("a1", 0.1, "9-a"), ("a2", 0.2, "9-a"), ("b1", 0.3, "5-b"), ("b2", 0.4, "5-b")]:
        write_run(store, name, [loss], data=data)
    cli("gc", "toy", "--keep-runs", 1, "--yes")
    assert names() == ["a1", "b1", "b2"]
    cli("rank", "toy/b2")
    cli("gc", "toy", "--keep-runs", 1, "--yes")
    assert names() == ["b1", "b2"] and best() == "b1"


def test_a_policy_spares_the_run_whose_date_makes_its_leaderboard_current(store):
    write_run(store, "first", [0.1], data="9-a", as_of="2026-03-01")
    write_run(store, "newest", [0.2], data="9-a", as_of="2026-03-05")
    write_run(store, "backfill", [0.0], data="9-b", as_of="2026-03-03")
    cli("gc", "toy", "--keep-runs", 1, "--yes")
    assert best() == "first"


def test_an_import_never_leaves_the_best_in_doubt(store, tmp_path):
    torch.save({"model": {"weight": torch.ones(2)}, "val_loss": 0.01}, tmp_path / "old.pt")
    write_run(store, "real", [0.5])
    done = cli("import", tmp_path / "old.pt", "toy/old", "--metric", "val_loss", "--mode", "min")
    assert done.status == 0, done.err
    assert len(cli("rank", "toy", "--json").json["leaderboards"]) == 2 and best() == "real"
    cli("rank", "toy/old")
    assert best() == "old"


def test_choosing_again_mends_a_damaged_choice(store):
    write_run(store, "a", [0.5], data="9-a")
    write_run(store, "b", [0.1], data="9-b")
    cli("rank", "toy/a")
    next((store / "toy/ranking").iterdir()).write_text("{")
    assert "keepbest rank toy/RUN" in cli("resolve", "toy@best").err
    assert cli("rank", "toy/a").status == 0 and best() == "a"


@pytest.mark.parametrize(("scope", "words"), [("toy/empty", "no checkpoint with a score"), ("toy/*", "one run")])
def test_only_a_scored_run_can_be_chosen(store, scope, words):
    write_run(store, "empty", [None])
    done = cli("rank", scope)
    assert done.status == 2 and words in done.err
