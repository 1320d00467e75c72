"""A checkpoint runs with the code that it was trained with, wherever that came from and whatever has become of it."""

import json
import os
import shutil
import sys

import pytest

from keepbest.recipe.relocation import in_a_clone

NEGATED = ("torch.tensor(x),", "-torch.tensor(x),")


def accuracy(nights, *words):
    return nights.run("evaluate", "daily/good", *words)["metrics"]["test_accuracy"]


def test_an_edit_is_for_the_next_model(nights):
    nights.add(1, 2, 3, 4, 5)
    nights.train("good")
    before = accuracy(nights)
    nights.edit(*NEGATED)
    assert accuracy(nights, "--force") == before and "its own copy runs" in nights.last.err
    assert accuracy(nights, "recipe=current") < 0.5 and "today's version runs" in nights.last.err
    for out, words in (("stored", ()), ("current", ("recipe=current",))):
        assert nights.run("predict", "daily/good", "--out", out, *words)["code"] == out
        assert json.loads((nights.folder / out / "_keepbest.json").read_text())["code"] == out


@pytest.mark.parametrize("folder", ["src", "lib/site-packages"])
def test_an_installed_package_is_kept_with_its_run(nights, monkeypatch, folder):
    (package := nights.folder / folder / "shop").mkdir(parents=True)
    (package / "__init__.py").write_text("")
    (package / "signs.py").write_text("SIGN = 1\n")
    (package / "late.py").write_text("")
    (package.parent / "a_library.py").write_text("")
    nights.edit("torch.tensor(x),", 'SIGN * torch.tensor(x) if importlib.import_module("shop.late") else None,')
    nights.edit("import keepbest\n", "import importlib, keepbest, a_library\nfrom shop.signs import SIGN\n")
    nights.recipe.rename(package / "daily.py")
    monkeypatch.syspath_prepend(package.parent)
    nights.add(1, 2, 3, 4, 5)
    run = nights.train("good", None, "recipe=shop.daily:Daily")
    kept = {name for _, _, names in os.walk(f"{run['uri']}/code") for name in names}
    assert {"daily.py", "signs.py"} <= kept and ("a_library.py" in kept) == (folder == "src")
    before = accuracy(nights)
    (package / "signs.py").write_text("SIGN = -1\n")
    for name in [name for name in sys.modules if name.partition(".")[0] == "shop"]:  # As in a new process.
        del sys.modules[name]
    assert accuracy(nights, "--force") == before and accuracy(nights, "recipe=current") < 0.5


@pytest.mark.slow
def test_nothing_is_promoted_on_the_edited_codes_word_alone(nights):
    (nights.folder / "scale.txt").write_text("1")
    (nights.folder / "scale.txt").chmod(0o600)  # So the run keeps no copy.
    nights.edit("FEATURES =", 'SCALE = float(open("scale.txt").read())\nFEATURES =')
    nights.edit("torch.tensor(x),", "SCALE * torch.tensor(x),")
    nights.add(1, 2, 3, 4, 5)
    nights.night(6)
    (nights.folder / "scale.txt").write_text("-1")
    error = nights.night(7, status=2)["error"]
    assert "cannot be scored with its own code" in error and "--force" in error and nights.named("champion") == "n06"


@pytest.mark.slow
def test_a_project_that_is_cloned_anew_for_each_job_still_works(nights, monkeypatch, tmp_path):
    def clone(name):
        nights.folder = shutil.move(nights.folder, tmp_path / name)
        nights.recipe = nights.folder / "daily.py"
        monkeypatch.chdir(nights.folder)

    nights.edit('days: str = "days"', "days: Path")
    nights.edit("import PurePosixPath", "import Path, PurePosixPath")
    nights.add(1, 2, 3, 4, 5)
    nights.train("good", 6, "epochs=2")
    before = accuracy(nights)
    clone("second")
    assert accuracy(nights, "--force") == before
    assert nights.train("good", 6)["step"] == 90
    clone("third")
    assert nights.night(6)["skipped"] and nights.named("champion") == "good"
    nights.edit(*NEGATED)
    nights.add(6)
    assert nights.night(7)["promote"]["champion"]["metrics"]["test_accuracy"] > 0.8


def test_nothing_is_written_into_a_clone_that_is_about_to_be_removed(nights, tmp_path):
    nights.add(1, 2, 3)
    with in_a_clone():
        assert "Prefect removes" in nights.train("good", None, "storage=store", status=2)["error"]
        nights.train("good", None, "epochs=1")
        assert "Prefect removes" in nights.run("predict", "daily", "--out", "out", status=2)["error"]
        assert nights.run("predict", "daily", "--out", tmp_path / "out")["rows"] == 1000
