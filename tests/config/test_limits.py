"""Odd and oversized configs are refused with their place, from a file, an override or a mapping."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import keepbest
from keepbest.config import parsing
from keepbest.config.loading import load_config, parse_overrides
from keepbest.config.sweep import Sweep
from keepbest.errors import InputError
from keepbest.executors import calls
from keepbest.planning.sweeps.sampling import foresee, propose
from tests.support.commands import cli
from tests.support.oversized import circular, doubled
from tests.support.projects import CONFIG

LONG = "x" * 100_000
TAGS = ["bool", "int", "float", "str", "null", "map", "seq", "set", "binary", "timestamp", "merge", "value", "omap"]


@pytest.mark.parametrize(
    ("document", "words"),
    [
        ("a: 1\nb: !!bool abc", "c.yaml:2: 'abc' cannot be read as true or false"),
        ("a: !!int ''", "cannot be read as a whole number"),
        ("a: !!float x", "cannot be read as a number"),
        ("a: !!int [1]", "the tag !!int does not fit a sequence"),
        ("a: !!str {b: 1}", "the tag !!str does not fit a mapping"),
        ("a: !!seq 1", "the tag !!seq does not fit a scalar"),
        ("a: !!null [1]", "the tag !!null does not fit"),
        ("a: !!null 5", "'5' has the tag !!null"),
        ("!custom a: 1", "the tag !custom is not supported"),
        ("%YAML 1.7\n---\na: 1", "not valid YAML"),
        ('a: "\\UFFFFFFFF"', "not valid YAML"),
        ("a: 0x" + "f" * 5000, "the number is over"),
        ("a: " + "9" * 5000, "cannot be read as a whole number"),
        ('a: 1\nb: ["\\ud800"]', r"c.yaml:2: the text holds \\ud800"),
        ('"\\udfff": 1', r"c.yaml:1: the text holds \\udfff"),
        (f"s: &s {LONG}\na: [{','.join(['*s'] * 50)}]", "expand to over 4,000,000 characters"),
        (f"s: &s {{? {LONG} : 1}}\na: [{','.join(['*s'] * 50)}]", "expand to over 4,000,000 characters"),
        (f"? {LONG}\n: {{{','.join(f'k{n}: 1' for n in range(50))}}}", "expand to over 4,000,000 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_odd_yaml_is_refused_with_its_line(document, words):
    with pytest.raises(InputError, match=words) as refusal:
        parsing.parse(document.encode(), "c.yaml")
    assert len(str(refusal.value).encode()) < 300


def test_any_tag_on_anything_gives_plain_values_or_a_refusal():
    things = [
        "",
        "1",
        "''",
        "-",
        "abc",
        "0x",
        "0o9",
        "1_",
        "_",
        "1:2",
        ".e",
        "true",
        "[1]",
        "{a: 1}",
        "*x",
        "2020-13-45",
    ]
    generator, read = random.Random(0), 0
    for _ in range(600):
        key, value = (f"!!{generator.choice(TAGS)} {generator.choice(things)}" for _ in range(2))
        try:
            found, _ = parsing.parse(f"x: &x [1]\n{key if generator.random() < 0.3 else 'a'} : {value}", "c.yaml")
        except InputError:
            continue
        read += 1
        assert json.loads(json.dumps(found)) == found
    assert read > 20


def test_fitting_tags_merges_and_the_emoji_of_json_are_read():
    document = 'a: [!!float 1, !!str 2, !!int "3", !!bool TRUE, !!null ]\nb: {<<: [{p: 1}, {p: 2, q: 2}], r: 3}\nc: '
    found, _ = parsing.parse(document + json.dumps("\U0001f600"), "c.yaml")
    assert found == {"a": [1.0, "2", 3, True, None], "b": {"p": 1, "q": 2, "r": 3}, "c": "\U0001f600"}


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: "caf\udce9", r"params.a: the text holds \\udce9"),
        (lambda: {"\ud800": 1}, r"holds \\ud800"),
        (lambda: [Path("caf\udce9")], r"params.a.0: the text holds \\udce9"),
        (lambda: np.array(["\ud800"]), r"holds \\ud800"),
        (lambda: {"\ud800"}, r"holds \\ud800"),
        (lambda: 10**5000, "the number is over"),
        (circular, "nested over 32 levels"),
        (lambda: doubled(25), "over 100000 values"),
        (lambda: range(10**12), "over 100000 values"),
        (lambda: torch.zeros(1).expand(10**10), "the limit for a config"),
        (lambda: [LONG] * 50, "over 4,000,000 characters"),
    ],
)
def test_values_from_python_have_the_limits_of_a_file(make, words):
    for arguments in [(CONFIG | {"params": {"a": make()}},), (CONFIG, {"params.a": make()})]:
        with pytest.raises(InputError, match=words) as refusal:
            load_config(*arguments)
        assert str(refusal.value).encode()


@pytest.mark.parametrize("word", ["params.a=caf\udce9", "params.a=a b\udce9", 'params.a="\\ud800"', "params.\udce9=1"])
def test_an_override_that_is_not_utf_8_is_refused(word):
    with pytest.raises(InputError, match=r"(?i)\\ud[8c]|#xdce9"):
        load_config(CONFIG, parse_overrides([word]))


def test_the_overrides_of_an_evaluation_are_checked_too(project):
    project.train(steps=1, epochs=None)
    with pytest.raises(InputError, match="half of a character"):
        keepbest.evaluate("toy", {"split": "\ud800"}, project.storage)


@pytest.mark.parametrize(
    ("keys", "values", "more", "words"),
    [
        (400, 10, {"trials": 2}, "varies 400 keys, and the limit is 200"),
        (190, 60, {}, "that would be about 1e338 runs, and the limit is 10,000"),
        (190, 60, {"space": {"params.lr": {"low": 0.1, "high": 0.2}}}, "a range has no grid"),
        (190, 60, {"trials": 2, "space": {"params.lr": {"low": 0.1, "high": 0.2}}}, 'unknown key "params.k0"'),
    ],
)
def test_a_huge_grid_is_refused(project, keys, values, more, words):
    space = {f"params.k{key}": list(range(values)) for key in range(keys)} | more.get("space", {})
    config = CONFIG | {"recipe": str(project.folder / CONFIG["recipe"]), "sweep": more | {"space": space}}
    with pytest.raises(InputError, match=words):
        calls.list_trials(config, {"storage": project.storage})


@pytest.mark.parametrize("search", ["grid", "random"])
def test_a_dry_run_foresees_in_one_pass_what_the_sweep_will_propose(search):
    design = Sweep(space={"seed": [1, 2, 3], "epochs": [1, 2, 3, 4]}, search=search)
    begun = {1: {"seed": 1, "epochs": 1}, 5: {"seed": 3, "epochs": 4}}
    known = {setting: (values, None) for setting, values in begun.items()}
    for setting in sorted(set(range(12)) - set(begun)):
        known[setting] = propose(design, 7, setting, known), None
    assert foresee(design, 7, begun) == {setting: values for setting, (values, _) in known.items()}


@pytest.mark.parametrize("more", [["--inline"], pytest.param([], marks=pytest.mark.slow)])
def test_a_config_whose_own_name_is_not_utf_8_is_refused(project, more):
    config = project.config.rename(project.folder / "caf\udce9.yaml")
    done = cli("train", config, "--storage", project.storage, *more)
    assert done.status == 2 and "caf\\udce9.yaml" in done.err and "is not UTF-8" in done.err
