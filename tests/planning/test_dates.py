"""Dated runs: what `as_of` reaches, what keeps it, and what a night or a backfill does with it."""

import json
import shutil
from datetime import UTC, date, datetime, timedelta

import pytest

import keepbest
from keepbest.config import dates
from keepbest.config.loading import load_config
from keepbest.planning.sweeps.trials import plan_sweep
from keepbest.store.resolution import resolve
from tests.support.commands import cli
from tests.support.nights import day

TWO = datetime(2026, 3, 6, 2, tzinfo=UTC)


def scheduled(time=TWO):
    return dates.standing_at(time, is_scheduled=True)


def last_test_file(ref):
    return resolve(ref).checkpoint.start.snapshot["test"][0]["path"].rpartition("/")[2]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("2026-03-06", TWO.replace(hour=0)),
        (date(2026, 3, 6), TWO.replace(hour=0)),
        (20260306, TWO.replace(hour=0)),
        ("2026-03-06 02:00", TWO),
        ("2026-03-06T03:00+01:00", TWO),
        ("Now", TWO),
        (None, None),
    ],
)
def test_as_of_as_people_write_it(nights, given, expected):
    with dates.standing_at(TWO, is_scheduled=False):
        assert load_config("daily.yaml", {"as_of": given}).config.date == expected


@pytest.mark.parametrize(("given", "words"), [("06/03/2026", "a date such as"), ("2926-03-06", "in the future")])
def test_a_date_that_cannot_be_meant_is_refused(nights, given, words):
    assert words in nights.run("train", "daily.yaml", f"as_of={given}", status=2)["error"]


def test_a_schedule_dates_a_run_and_starts_a_new_sweep_each_time(nights):
    sweep = {"sweep.space": {"params.lr": [0.1, 0.01]}}
    with scheduled():
        assert load_config("daily.yaml").config.date == TWO
        assert load_config("daily.yaml", {"run": "night-{as_of}"}).config.run == "night-2026-03-06"
        assert plan_sweep("daily.yaml", sweep).design.name == "sweep-2026-03-06-020000"
        assert plan_sweep("daily.yaml", sweep | {"sweep.name": "lr-{as_of}"}).design.name == "lr-2026-03-06"
    assert plan_sweep("daily.yaml", sweep).design.name == "sweep"


def test_a_resume_keeps_its_date_and_checks_its_files(nights):
    nights.add(1, 2, 3, 4, 5)
    first = nights.train("a", 5, "epochs=1")
    assert first["as_of"] == "2026-03-05T00:00:00+00:00" and last_test_file("daily/a") == "2026-03-04.parquet"
    assert [file["path"][-18:-8] for file in cli("show", "daily/a", "--json").json["data"]] == [
        str(day(n)) for n in (1, 2, 3, 4)
    ]
    assert nights.train("a", None, "epochs=2", "as_of=now")["as_of"] == first["as_of"]
    assert "accept=data" in nights.train("a", 6, "epochs=3", status=2)["error"]
    nights.add(3, turn=90)  # The validation day, which no sample of the training data would show.
    assert "2026-03-03.parquet" in nights.train("a", None, "epochs=3", status=2)["error"]
    moved = nights.train("a", 6, "epochs=3", "accept=data")
    assert moved["as_of"][:10] == "2026-03-06" and last_test_file("daily/a@latest") == "2026-03-05.parquet"
    assert resolve("daily/a@step=40").checkpoint.start.as_of.date() == day(5)
    shutil.rmtree(resolve("daily/a").checkpoint.run.folder.uri + "/journal")
    assert cli("repair", "daily/a").status == 0 and keepbest.runs("daily")[0].as_of.date() == day(6)


def test_an_evaluation_has_its_runs_date_and_a_prediction_the_present(nights):
    nights.add(1, 2, 3, 4, 5)
    nights.train("a", 4, "epochs=1")
    own, newest = nights.run("evaluate", "daily"), nights.run("evaluate", "daily", "as_of=now")
    assert own["as_of"][:10] == "2026-03-04" and own["data"] != newest["data"]
    assert nights.run("predict", "daily", "--out", "out/{as_of}", "as_of=2026-03-05")["out"].endswith("out/2026-03-05")
    assert nights.run("predict", "daily", "--out", "today")["as_of"] > "2026-03-06"
    for time in (TWO, TWO + timedelta(hours=1)):
        with scheduled(time):
            assert nights.run("predict", "daily", "--out", "hourly")["out"].endswith(f"hourly/{dates.stamp(time)}")
    assert json.loads((nights.folder / "out/2026-03-05/_keepbest.json").read_text())["as_of"][:10] == "2026-03-05"


@pytest.mark.slow
def test_only_a_night_with_nothing_new_is_skipped(nights):
    nights.add(1, 2, 3)
    nights.train("by-hand", 4)
    died = nights.night(5)  # As after a night that trained, and never got to its decision.
    assert died["skipped"] and died["promote"]["promoted"]
    nights.edit("import keepbest\n", "import keepbest  # A comment is no change.\n")
    assert nights.night(6)["promote"] is None
    assert not nights.night(7, "epochs=2")["skipped"]
    assert not nights.night(8, "epochs=2", "params.lr=0.01")["skipped"]
    nights.edit("nn.ReLU()", "nn.Tanh()")
    assert not nights.night(9, "epochs=2", "params.lr=0.01")["skipped"]
    nights.add(3, turn=5)
    assert not nights.night(10, "epochs=2", "params.lr=0.01")["skipped"]
    assert nights.night(11, "epochs=2", "params.lr=0.01")["skipped"]


def test_a_night_that_could_not_work_is_refused_before_it_trains(nights):
    assert "needs a metric" in nights.night(5, "checkpoint=null", "promote=null", status=2)["error"]
    nights.edit("def snapshot(", "def unused(")
    assert "new data would go unseen" in nights.night(5, status=2)["error"]


@pytest.mark.slow
def test_a_backfill_makes_up_only_for_missing_days_and_promotes_nothing(nights):
    nights.add(1, 2, 3, 4, 5, 6)
    nights.night(5, "epochs=1")
    words = ("backfill", "daily.yaml", "epochs=1", "run=d-{as_of}", "--from", day(4), "--to", day(7))
    assert [run["run"] for run in nights.run(*words)["runs"]] == ["d-2026-03-04", "d-2026-03-06", "d-2026-03-07"]
    assert nights.run(*words) == {"runs": []} and len(cli("ls", "daily@champion", "--json").json) == 1
    assert last_test_file("daily/d-2026-03-06") == "2026-03-05.parquet"
    assert "0 days" in nights.run("backfill", "daily.yaml", "--from", day(7), "--to", day(4), status=2)["error"]
