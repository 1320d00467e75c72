"""What a sweep will try, and what is refused before any trial starts."""

import math
from collections import Counter

import optuna
import pytest

import keepbest
from keepbest.config.sweep import Sweep
from keepbest.errors import InputError
from keepbest.planning.sweeps.sampling import propose
from keepbest.planning.sweeps.study import Study
from keepbest.store.documents import checksum
from keepbest.store.location import Location
from tests.support.commands import cli
from tests.support.stores import write_run

LR = {"params.lr": {"low": 1e-3, "high": 0.3, "log": True}}
RATES = {"params.lr": [1e-4, 0.05, 1e-3, 0.02]}


def test_tpe_learns_and_no_setting_comes_twice():
    def best_of(search, seed):
        design, known = Sweep(space={"params.x": {"low": 0.0, "high": 1.0}}, trials=24, search=search), {}
        for setting in range(24):
            values = propose(design, seed, setting, known)
            known[setting] = values, abs(values["params.x"] - 0.7) if values["params.x"] > 0.1 else math.inf
        return sorted(cost for _, cost in known.values())[8]

    assert all(best_of("tpe", seed) < best_of("random", seed) for seed in range(2))
    design, known = Sweep(space={"params.a": [1, 1.0, True], "params.b": [[1], None, {"k": 2}]}, search="tpe"), {}
    for setting in range(9):
        known[setting] = propose(design, 0, setting, known), setting
    assert len({repr(values) for values, _ in known.values()}) == 9


def test_a_random_setting_is_what_an_optuna_study_draws():
    space = {"params.c": {"low": 1, "high": 900, "log": True}, "params.b": [*"wxyz"], "params.a": ["alone"]}
    for setting in range(5):
        seed = int(checksum([f"3/{setting}".encode()])[:8], 16)
        trial = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed)).ask()
        drawn = {key: trial.suggest_categorical(key, space[key]) for key in ("params.a", "params.b")}
        drawn["params.c"] = trial.suggest_int("params.c", 1, 900, log=True)
        assert propose(Sweep(space=space, trials=5, search="random"), 3, setting, {}) == drawn


@pytest.mark.slow
def test_a_sweep_goes_through_all_its_trials_no_more_often_for_having_more(project, monkeypatch):
    passes, next_pieces = Counter(), Study.next_pieces
    monkeypatch.setattr(Study, "next_pieces", lambda study: passes.update([study.design.name]) or next_pieces(study))
    for name, trials in (("few", 1), ("more", 3)):
        project.sweep({"name": name, "space": RATES, "search": "grid", "trials": trials}, epochs=1)
    assert passes["few"] == passes["more"]


def test_dry_run_lists_what_is_then_run(project):
    words = ["sweep.space.params.lr={low: 1e-3, high: 0.3, log: true}", "sweep.trials=9", "epochs=1"]
    listed = cli("sweep", project.config, *words, "--dry-run", "--storage", project.storage, "--json").json["trials"]
    assert listed[-1]["values"] is None and not Location(project.storage).walk()
    outcome = cli("sweep", project.config, *words[::2], "sweep.trials=2", "--inline", "--storage", project.storage)
    assert all(
        f"{one['run']}  finished" in outcome.out and str(one["values"]["params.lr"]) in outcome.out
        for one in listed[:2]
    )


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"space": {"params.lrr": [1]}}, 'Did you mean "params.lr"'),
        ({"space": {"parms.lr": [1]}}, 'Did you mean "params.lr"'),
        ({"space": {"lr": [1]}}, "as in params.lr"),
        ({"space": {"params.lr": []}}, "must list"),
        ({"space": {"params.lr": 0.1}}, "must be a list"),
        ({"space": {"params.lr": [0.1, "fast"]}}, "sweep.space: params.lr should be a valid number"),
        ({"space": {"params.lr": {"low": 1, "high": 1}}, "trials": 2}, "is empty"),
        ({"space": {"params.lr": {"low": 0, "high": 1, "log": True}}, "trials": 2}, "above 0"),
        ({"space": {"params.lr": {"low": 0, "hihg": 1}}, "trials": 2}, "a range such as"),
        ({"space": LR}, "Give trials"),
        ({"space": {f"params.{n}": list(range(50)) for n in range(30)}}, "the limit is 10,000"),
        ({"space": RATES, "seeds": [1, 1]}, "different seeds"),
        ({"space": RATES, "prune": {"after_steps": 5, "keep": 1}}, "less than 1"),
        ({"space": RATES, "name": "taken"}, "no trial of this sweep"),
    ],
)
def test_a_bad_space_is_refused_before_anything_starts(project, block, message):
    write_run(project.storage, "taken-001", [])
    with pytest.raises(InputError, match=message):
        project.sweep(block)
    assert [run.name for run in keepbest.runs("toy", project.storage)] == ["taken-001"]
