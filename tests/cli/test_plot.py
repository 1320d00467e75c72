import math
from xml.etree import ElementTree

import PIL.Image
import pytest
import torch

import keepbest
from tests.support.commands import cli


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    monkeypatch.setenv("KEEPBEST_STORAGE", str(tmp_path / "store"))
    monkeypatch.chdir(tmp_path)
    for name, slope in (("down", -1), ("up", 1)):
        with keepbest.open_run(f"toy/{name}", metric="val_error", mode="min") as run:
            for step in range(1, 701):
                run.log(step, {"loss": slope * step, "$<b>[1]": 1, "broken": math.nan})
            run.save(700, {"val_error": slope}, model=torch.nn.Linear(1, 1))


def test_in_a_pipe_each_run_has_a_letter_and_its_own_line():
    out = cli("plot", "toy", "--metric", "train_loss").out
    rows = [line for line in out.splitlines() if line.endswith("│")]
    assert rows[0].endswith("b│") and rows[-1].endswith("a│") and "\033" not in out
    assert "a toy/down: -700 at step 700" in out and "b toy/up: 700 at step 700" in out


def test_on_a_terminal_they_have_colours(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.delenv("NO_COLOR", raising=False)
    out = cli("plot", "toy", "--metric", "train_loss").out
    assert out.count("38;5;33m") > 5 < out.count("38;5;208m")


def test_the_runs_metric_comes_first_and_the_others_are_named():
    outcome = cli("plot", "toy/up", "toy@best")
    assert outcome.out.startswith("val_error\n") and "No value is finite" in outcome.out
    assert "With --metric: system/cpu" in outcome.out
    found = cli("plot", "toy/d*", "--metric", "train_b*", "--metric", "train_$<b>[1]", "--json").json["curves"]
    assert list(found) == ["train_broken", "train_$<b>[1]"] and found["train_broken"]["toy/down"]["700"] is None


def test_a_picture_has_every_run_and_its_names_stay_text():
    assert cli("plot", "toy", "--out", "a.PNG").status == cli("plot", "toy", "--out", "a.svg").status == 0
    assert {(31, 119, 180), (255, 127, 14)} < {colour[:3] for _, colour in PIL.Image.open("a.PNG").getcolors(10**6)}
    assert {"toy/down", "toy/up", "train_$<b>[1]"} < {
        text.strip() for text in ElementTree.parse("a.svg").getroot().itertext()
    }


def test_mistakes_are_refused_with_the_way_out():
    for words, cause in [
        (["toy", "--metric", "train_los"], 'Did you mean "train_loss"'),
        (["toy/dwn"], 'Did you mean "down"'),
        (["toy", "--out", "a.gif"], ".png, .svg or .pdf"),
        (["toy", "--out", "absent/a.png"], "Cannot write"),
        ([], "1 to 20 runs"),
    ]:
        outcome = cli("plot", *words)
        assert outcome.status == 2 and cause in outcome.err, outcome.err
