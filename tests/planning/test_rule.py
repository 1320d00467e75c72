"""An alias keeps its rule, and decides on the newest data."""

import pytest

from keepbest.store.location import Location
from tests.support.commands import cli
from tests.support.nights import day

UNTRAINED = ("epochs=1", "params.lr=1e-6")


def decisions():
    return cli("ls", "daily@champion", "--json").json


def test_only_a_config_or_an_override_changes_the_rule_and_the_change_is_recorded(nights):
    nights.add(1, 2, 3, 4, 5)
    nights.train("good")
    nights.train("junk", None, *UNTRAINED, "promote.mode=max", "promote.floors.test_accuracy=null")
    assert nights.run("promote", "daily/good")["rule"]["decisions"] == 365
    refused = nights.run("promote", "daily/junk", "--fail-if-rejected", status=3)
    assert "has its own rule" in nights.last.err and refused["rule"]["mode"] == "min" and not refused["rule_change"]
    assert refused["champion"]["metrics"]["test_accuracy"] > 0.8 and "The champion has test_loss" in refused["message"]

    tried = nights.run("promote", "daily/junk", "mode=max", "floors.test_accuracy=null", "--dry-run")
    assert tried["promoted"] and "would become" in tried["message"]
    assert len(decisions()) == 2 and nights.named("champion") == "good"

    assert nights.run("promote", "daily/junk", "margin=0.5")["rule_change"] == {"margin": {"then": 0, "now": 0.5}}
    assert nights.run("promote", "daily/junk")["rule"]["margin"] == 0.5
    assert "margin from 0.5 to 0" in nights.run("promote", "daily/junk", "--config", "daily.yaml")["message"]
    assert "The rule changes" in cli("ls", "daily@champion").out


@pytest.mark.slow
def test_a_later_runs_metric_does_not_change_a_rule_that_named_none(nights):
    nights.add(1, 2, 3, 4, 5)
    nights.train("good", None, "promote=null")
    nights.train("junk", None, *UNTRAINED, "promote=null", "checkpoint.mode=max")
    nights.run("promote", "daily/good")
    assert not nights.run("promote", "daily/junk")["promoted"]


@pytest.mark.slow
def test_a_forced_champions_block_is_the_rule_and_a_rejected_first_candidates_is_not(nights):
    nights.add(1, 2, 3, 4, 5)
    nights.train("junk", None, *UNTRAINED, "promote.mode=max", "promote.floors.test_accuracy=0.999")
    nights.train("good")
    assert not nights.run("promote", "daily/junk")["promoted"]
    assert nights.run("promote", "daily/good", "--dry-run")["promoted"]
    nights.run("promote", "daily/good", "--force")
    assert nights.run("promote", "daily/junk")["rule"]["mode"] == "min"


def test_a_decision_is_never_made_on_earlier_data_than_the_champions(nights):
    nights.add(1, 2, 3)
    nights.add(4, 5, 6, 7, 8, turn=180)
    nights.night(9)
    nights.train("old", 4)
    decision = nights.run("promote", "daily/old")
    assert not decision["promoted"] and decision["as_of"] == "2026-03-09T02:00:00+00:00"
    assert "never made on earlier data" in nights.run("promote", "daily/old", f"as_of={day(4)}", status=2)["error"]


@pytest.mark.slow
def test_without_dates_the_challenger_must_win_on_the_champions_data_too(nights):
    nights.add(1, 2, 3, turn=180)
    (nights.folder / "days").rename(nights.folder / "last-month")
    (nights.folder / "days").mkdir()
    nights.add(4, 5, 6)
    nights.train("tonight", None, "promote.floors.test_accuracy=null")
    nights.run("promote", "daily/tonight")
    nights.train("old", None, "params.days=last-month")
    decision = nights.run("promote", "daily/old")
    assert not decision["promoted"] and "that is on the champion's" in decision["reason"]
    assert decision["champion"]["metrics"]["test_accuracy"] > 0.8


@pytest.mark.slow
def test_the_report_shows_the_comparison_that_decided(nights):
    nights.add(1, 2, 3, 4)
    nights.night(4, *UNTRAINED, "promote.floors.test_accuracy=null")
    report = Location(nights.night(5)["evaluate"]["report"]).read().decode()
    assert "It became daily@champion." in report and "with daily/n04@step=" in report and "2026-03-04.parquet" in report


def test_monitor_goes_by_the_aliases_rule_and_changes_nothing_of_it(nights):
    nights.add(1, 2, 3, 4, 5)
    nights.night(6)
    nights.config.write_text(nights.config.read_text().replace("0.8", "0.999"))
    assert nights.run("monitor", "daily@champion", "--config", "daily.yaml")["healthy"]
    strict = nights.run("monitor", "daily@champion", "floors.test_accuracy=0.999", status=3)
    assert strict["missed_floors"] == ["test_accuracy"] and len(strict["history"]) == 1
    assert nights.run("monitor", "daily@champion")["healthy"] and len(decisions()) == 1
    assert "watches an alias" in nights.run("monitor", "daily@best", status=2)["error"]
