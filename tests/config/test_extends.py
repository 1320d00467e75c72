import json
import re
import shutil
from pathlib import Path

import pytest
from pydantic import Field, model_validator

import keepbest
from keepbest.config.loading import load_config, parse_overrides
from keepbest.config.params import settle_params
from keepbest.errors import InputError
from keepbest.planning.jobs import find_checkpoint, plan_evaluation, plan_training
from keepbest.planning.sweeps.trials import TrialJobs, plan_sweep
from tests.support.commands import cli

BASE = """\
experiment: toy
recipe: toy.py:Toy
epochs: 1
batch_size: 6
checkpoint:
  every_epochs: 1
  metric: val_loss
  mode: min
promote: {metric: test_loss, mode: min, floors: {test_accuracy: 0.9}}
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return name


def load(child, base="", *overrides):
    """The base's own lines start at 10, and the child's at 2."""
    write("project/base.yaml", BASE + base)
    return load_config(write("tries/child.yaml", f"extends: ../project/base.yaml\n{child}"), parse_overrides(overrides))


def refusal(*arguments):
    with pytest.raises(InputError) as caught:
        load(*arguments)
    return str(caught.value).replace("project/", "").replace("tries/", "")


def settled(model, loaded):
    return settle_params(model, loaded.config.params, loaded.origins)


def test_later_bases_win_then_the_file_and_then_the_overrides():
    write("base.yaml", BASE + "params: {a: base, b: base, c: base, d: base, e: base, list: [1, 2], deep: {x: 1}}")
    write("more/first.yaml", "extends: ../base.yaml\nparams: {b: first, c: first, d: first, e: first}")
    write("second.yaml", "params: {c: second, d: second, e: second, list: [3]}\ncheckpoint: {}")
    write("child.yaml", "params: {d: child, e: child, deep: {y: 2}}\nextends: [more/first.yaml, second.yaml]")
    config = load_config("child.yaml", {"params.e": "typed"}).config

    winners = {"a": "base", "b": "first", "c": "second", "d": "child", "e": "typed"}
    assert config.params == winners | {"list": [3], "deep": {"x": 1, "y": 2}}
    assert config.checkpoint.metric == "val_loss" and "extends" not in config.as_given()


def test_a_base_that_two_files_share_undoes_neither():
    write("base.yaml", BASE)
    write("long.yaml", "extends: base.yaml\nepochs: 9\nseed: 3")
    write("wide.yaml", "extends: base.yaml\nworkers: 2")
    config = load_config({"extends": ["long.yaml", "wide.yaml"]}).config
    assert (config.epochs, config.seed, config.workers) == (9, 3, 2)


@pytest.mark.parametrize("path", ["project/base.yaml", Path("project/base.yaml"), "~/base.yaml", "${BASES}/base.yaml"])
def test_a_mapping_extends_from_the_current_folder_or_the_home_or_a_variable(path, tmp_path, monkeypatch):
    write("project/base.yaml", BASE + "storage: store")
    for name in ("HOME", "BASES"):
        monkeypatch.setenv(name, str(tmp_path / "project"))
    config = load_config({"extends": path, "fork_from": "./a/checkpoints/step-00000001"}).config
    assert (config.storage, config.fork_from) == (
        f"{tmp_path}/project/store",
        f"{tmp_path}/a/checkpoints/step-00000001",
    )


def test_each_relative_path_starts_at_the_file_that_holds_it_and_a_default_at_the_recipes(tmp_path):
    class Params(keepbest.Params):
        data: Path
        own: Path = Field(alias="own-data")
        cache: Path = Path("cache")

    base = "storage: store\nparams: {data: data}\ninit_from: ./a/checkpoints/step-00000001\nevaluate: {recipe: a.py:A}"
    loaded = load("params: {own-data: mine}\ninit_from: {optional: true}\nevaluate: {workers: 2}", base)
    config, project = loaded.config, tmp_path / "project"

    assert (config.storage, config.evaluate.recipe) == (f"{project}/store", f"{project}/a.py:A")
    assert config.init_from.optional and config.init_from.ref == f"{project}/a/checkpoints/step-00000001"
    expected = {"data": f"{project}/data", "own-data": f"{tmp_path}/tries/mine", "cache": f"{project}/cache"}
    assert settled(Params, loaded) == expected


def test_a_short_form_merges_as_the_mapping_that_it_stands_for():
    config = load("workers: {max: 6}\npromote: {floors: {test_accuracy: {at_most: 0.99}}}", "workers: 2").config
    assert config.sizes == [2, 3, 6] and dict(config.promote.floors["test_accuracy"]) == {
        "at_least": 0.9,
        "at_most": 0.99,
    }


def test_null_takes_a_bases_value_away_and_stays_null_where_that_is_a_value():
    class Params(keepbest.Params):
        lr: float = 0.5
        clip: float | None = 1.0

    cluster = "cluster: {address: head, runtime_env: {pip: %s, env_vars: {A: %s, B: b}}}\n"
    loaded = load(
        "epochs: null\nsteps: 5\nworkers: null\npromote: null\nparams: {lr: null, clip: null, foreign: null}\n"
        "checkpoint: {every_epochs: null, every_steps: 2, keep_best: null}\n" + cluster % ("null", "null"),
        "workers: 2\nparams: {lr: 0.1, clip: 2, foreign: 1}\n" + cluster % ("[a]", "a"),
    )
    config = loaded.config
    assert (config.epochs, config.steps, config.workers, config.promote) == (None, 5, 1, None)
    assert (config.checkpoint.every_epochs, config.checkpoint.keep_best) == (None, None)
    assert config.cluster.runtime_env == {"env_vars": {"B": "b"}}
    assert settled(Params, loaded) == {"lr": 0.5, "clip": None}
    with pytest.raises(InputError, match=r'child.yaml:2: unknown key "params.rl"'):
        settled(Params, load("params: {rl: null}", "params: {lr: 0.1}"))


@pytest.mark.parametrize(
    ("child", "base", "message"),
    [
        ("seed: 1", "device: tpu", r"base.yaml:10: device should be"),
        ("device: tpu", "device: cpu", r"child.yaml:2: device should be"),
        ("validation: {detached: true}", "validation:\n  evry: 1", r'base.yaml:11: unknown key "validation.evry"'),
        ("seed: 1", "seed: [", r"base.yaml:10: not valid YAML"),
        ("seed: 1", "storage: $UNSET/store", r"base.yaml:10: .*UNSET is not set"),
        ("seed: 1", "as_of: 2999-01-01", r"base.yaml:10: as_of .*in the future"),
        ("seed: 1", "workers: 4", r"base.yaml:4: batch_size 6 .* workers is from base.yaml:10\.$"),
        ("steps: 5", "", r"child.yaml:2: give either epochs or steps \(null.* epochs is from base.yaml:3\.$"),
        ("function: a.py:b", "", r"child.yaml:2: give either recipe.* recipe is from base.yaml:2\.$"),
        ("recipe: null\nfunction: a.py:b", "", r"child.yaml:3: .*checkpoint.every_epochs is from base.yaml:6\.$"),
        ("checkpoint:\n  every_steps: 5", "", r"child.yaml:3: checkpoint: .*every_epochs is from base.yaml:6\.$"),
        ("workers: {min: 3}", "workers: {min: 1, max: 2}", r"child.yaml:2: .* workers.max is from base.yaml:10\.$"),
        ("validation: {detached: true}", "validation:\n  splits: [a, a]", r"base.yaml:11: validation: splits must"),
        ("sweep: {space: {seed: [1]}}", "sweep:\n  space:\n    params.lr: []", r"base.yaml:12: sweep.space: params.lr"),
        ("experiment: null", "", r'child.yaml:2: "experiment" is missing'),
        ("checkpoint:\n#  keep_best: 1", "", r'child.yaml:2: checkpoint has nothing under it.*base.yaml:5.*null"'),
        ("extend: a.yaml", "", r'child.yaml:2: unknown key "extend". Did you mean "extends"'),
        ("checkpoint: {metric: val_accuracy}", "", r"child.yaml:2: .*still min.* in base.yaml:8. Give mode: min or"),
        ("promote: {metric: test_accuracy}", "", r"child.yaml:2: promote.metric .*still min.* in base.yaml:9"),
        ("timeouts:\n  stop_seconds: -1\n  <<: {stop_seconds: 1}", "", r"child.yaml:3: timeouts.stop_seconds"),
    ],
    ids=range(20),
)
def test_an_error_names_the_file_and_line_of_the_value(child, base, message):
    assert re.match(message, found := refusal(child, base)), found


def test_an_error_of_the_recipes_own_names_the_files_of_the_parameters():
    class Params(keepbest.Params):
        low: int
        high: int

        @model_validator(mode="after")
        def _in_order(self):
            if self.low > self.high:
                raise ValueError("low is above high")
            return self

    with pytest.raises(InputError, match=r"^project/base.yaml:11: params.low should be a valid integer"):
        settled(Params, load("params: {high: 1}", "params:\n  low: two"))
    with pytest.raises(InputError, match=r"^tries/child.yaml:2: .*above high. params.low is from project/base.yaml:11"):
        settled(Params, load("params: {high: 1}", "params:\n  low: 2"))


def test_another_metric_needs_a_mode_from_its_own_file_or_a_later_place():
    other = "checkpoint: {metric: val_accuracy}"
    assert load(other, "", "checkpoint.mode=max").config.checkpoint.mode == "max"
    assert load_config({"extends": "tries/child.yaml", "checkpoint": {"mode": "max"}}).config.checkpoint.mode == "max"
    with pytest.raises(InputError, match=r"child.yaml:2: .*still min"):
        load_config({"extends": "tries/child.yaml", "checkpoint": {"keep_best": 1}})
    load("checkpoint: {metric: val_error, mode: min}")
    load("checkpoint: {metric: val_loss}")
    assert "Give promote.mode=min or" in refusal("", "", "promote.metric=test_accuracy")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("gone.yaml", r'"gone.yaml", but there is no file /.*/gone.yaml. Correct the path'),
        (".", "there is no file"),
        ('"a\\0b"', "there is no file"),
        ("$UNSET/base.yaml", "UNSET is not set"),
        ("child.yaml", "a circle: child.yaml -> middle.yaml -> child.yaml. Remove"),
        ("link.yaml", "a circle"),
        *((value, "should be the path") for value in ("5", "true", "''", "{a: b}", "[[a]]", "[null]", "s3://b/a.yaml")),
    ],
)
def test_a_bad_extends_is_refused_at_its_line(value, message):
    write("middle.yaml", f"seed: 1\nextends: {value}")
    Path("link.yaml").symlink_to("middle.yaml")
    with pytest.raises(InputError, match=f"^middle.yaml:2: .*{message}"):
        load_config(write("child.yaml", "extends: middle.yaml"))


def test_bases_are_limited_in_number_and_in_what_they_hold_together():
    write("0.yaml", BASE)
    for number in range(1, 102):
        write(f"{number}.yaml", f"extends: {number - 1}.yaml")
        write(f"twice{number}.yaml", f"extends: [twice{number - 1}.yaml, twice{number - 1}.yaml]")
    write("twice0.yaml", f"params: {{a: {[0] * 2000}}}")

    assert load_config("100.yaml").config.epochs == 1
    assert load_config({"extends": ["0.yaml", "twice60.yaml"]}).config.params["a"] == [0] * 2000
    with pytest.raises(InputError, match=r"\.yaml:1: with this extends, 101.yaml has over 100 bases"):
        load_config("101.yaml")
    copies = [str(shutil.copy("twice0.yaml", f"copy{number}.yaml")) for number in range(60)]
    with pytest.raises(InputError, match="with its bases, the config has over 100000 values"):
        load_config({"extends": copies})


def test_extends_is_no_override():
    assert "extends cannot be an override" in refusal("", "", "extends=other.yaml")


def test_a_sweeps_entries_merge_however_they_are_spelled_and_keep_their_folders(project):
    base = "sweep:\n  trials: 2\n  space:\n    params.data: [a]\n    params.lr: {low: 1, high: 9}\n    params.gone: [1]"
    loaded = load("sweep:\n  space:\n    params: {own: [b], lr: {high: 2}, gone: null}", base + "\nstorage: store")
    lr = {"low": 1, "high": 2, "log": False}
    assert loaded.config.sweep.space == {"params.data": ["a"], "params.lr": lr, "params.own": ["b"]}

    trial = TrialJobs(plan_sweep("tries/child.yaml", {})).of(0, {"params.data": "a", "params.own": "b"})
    assert [Path(trial.origins[f"params.{name}"].folder).name for name in ("data", "own")] == ["project", "tries"]
    assert trial.origins["params.data"].label == "project/base.yaml:13: sweep.space"
    assert load("sweep: {space: {params: null, seed: [1, 2]}}", base).config.sweep.space == {"seed": [1, 2]}


def test_a_run_stores_the_merged_config_so_it_notices_a_changed_base_and_needs_none(project):
    base = "storage: ../store\ndevice: cpu\ninclude: toy.py\n"
    load("run: first", base + "params: {lr: 0.01}")
    keepbest.train("tries/child.yaml")
    stored = project.run().start.config
    assert (stored["params"]["lr"], stored["batch_size"]) == (0.01, 6) and "extends" not in stored

    load("run: first\nepochs: 2", base + "params: {lr: 0.02}")
    with pytest.raises(InputError, match=r"params.lr.*0.01.*0.02"):
        keepbest.train("tries/child.yaml")

    Path("project/base.yaml").unlink()
    assert "test_loss" in keepbest.evaluate("toy", {"device": "cpu"}, project.storage)["metrics"]


def test_the_config_of_a_later_command_extends_too(project):
    project.train(epochs=1)
    load("evaluate: {device: cpu}", "storage: ../store\nevaluate: {split: val, recipe: 'toy:Toy'}")
    outcome = cli("evaluate", "toy", "--config", "tries/child.yaml", "--inline", "--json")
    assert json.loads(outcome.out).get("split") == "val", outcome.err

    load("evaluate: {device: cpu}", "evaluate:\n  recipe: gone.py:Toy")
    with pytest.raises(InputError, match=r"^project/base.yaml:11: There is no recipe file"):
        plan_evaluation(find_checkpoint("toy", project.storage), "tries/child.yaml", {})


def test_a_trial_that_is_resumed_by_name_takes_its_paths_from_the_sweeps_file(project):
    load("", "storage: ../store\ndevice: cpu\nsweep: {name: s, space: {params.lr: [0.01]}}")
    [trial] = json.loads(cli("sweep", "tries/child.yaml", "--inline", "--json").out)["trials"]
    assert plan_training("tries/child.yaml", {"run": trial["run"]}).origins["params.lr"].folder == str(project.folder)
