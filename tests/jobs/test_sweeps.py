import math

import pytest
from scipy import stats

import keepbest
from keepbest.errors import InputError, KeepbestError, WorkerLostError
from keepbest.jobs import sweep as sweep_job
from tests.support.projects import Project, same_weights

LR = {"params.lr": {"low": 1e-3, "high": 0.3, "log": True}}
RATES = {"params.lr": [1e-4, 0.05, 1e-3, 0.02]}
RAISES = """
    def setup(self, run):
        if {}: raise RuntimeError(f"no memory for {{self.params.lr}}")
        super().setup(run)
"""


def outline(result):
    return [(one["run"], one["values"], one["status"], one["step"], one["pruned"]) for one in result["trials"]]


def test_trials_are_ordinary_runs_with_the_bits_of_their_config_alone(project):
    result = project.sweep({"space": {"params.lr": [0.01, 0.1], "batch_size": [6, 12]}}, workers=2, epochs=1)
    assert [tuple(one["values"].values()) for one in result["trials"]] == [(0.01, 6), (0.01, 12), (0.1, 6), (0.1, 12)]
    assert result["best"]["id"] == keepbest.resolve("toy/s-*@best", project.storage).id
    assert "cannot be told" in result["notes"][0] and "flatters" in result["notes"][1]
    project.train(run="alone", params__lr=0.1, batch_size=12, workers=2, epochs=1)
    assert same_weights(project.weights("alone"), project.weights("s-003"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("block", "deaths"),
    [
        ({"space": RATES}, [("commit", 1), ("attempt", 2), ("commit", 2)]),
        (
            {"space": LR, "search": "random", "trials": 4, "prune": {"after_steps": 5}},
            [("commit", 1), ("finish", 2), ("trial", 2)],
        ),
        ({"space": LR | {"batch_size": [6, 10]}, "trials": 10}, [("claim", 8), ("commit", 3), ("finish", 1)]),
    ],
    ids=["grid", "random with halving", "tpe"],
)
def test_a_sweep_that_is_killed_three_times_ends_as_an_unbroken_one(project, tmp_path, block, deaths):
    unbroken, settings = (
        Project(tmp_path / "other", tmp_path / "other-store"),
        {"checkpoint__every_steps": 5, "epochs": 1},
    )
    expected = unbroken.sweep(block, **settings)
    for moment in deaths:
        with pytest.raises(WorkerLostError):
            project.sweep(block, dies_at=moment, **settings)
    assert outline(project.sweep(block, **settings)) == outline(expected)
    assert all(same_weights(project.weights(one["run"]), unbroken.weights(one["run"])) for one in expected["trials"])


def test_again_it_trains_nothing_and_more_trials_extend_it(project, monkeypatch):
    block, trained, train = {"space": LR, "trials": 2}, [], sweep_job.train
    monkeypatch.setattr(sweep_job, "train", lambda job, lane: trained.append(job.config.run) or train(job, lane))
    first = project.sweep(block, epochs=1)
    assert project.sweep(block, epochs=1) == first
    assert project.sweep(block | {"trials": 3}, epochs=1)["trials"][:2] == first["trials"]
    assert trained == ["s-000", "s-001", "s-002"]
    assert [one["step"] for one in project.sweep(block, epochs=2)["trials"]] == [20, 20, 20]
    with pytest.raises(InputError, match=r"sweep\.space\.params\.lr\.high"):
        project.sweep({"space": {"params.lr": {"low": 1e-3, "high": 1.0, "log": True}}, "trials": 4})
    with pytest.raises(InputError, match=r"(?s)params\.scored.*sweep\.name"):
        project.sweep(block | {"trials": 4}, params__scored=20)


def test_halving_stops_weak_trials_at_a_checkpoint_from_which_they_resume(project):
    block = {"space": RATES, "prune": {"after_steps": 8, "keep": 0.5}}
    result = project.sweep(block, epochs=4)
    assert [(one["step"], one["pruned"]) for one in result["trials"]] == [
        (10, True),
        (40, False),
        (10, True),
        (20, True),
    ]
    assert result["steps"] == {"taken": 80, "saved": 80} and result["best"]["run"] == "s-001"
    project.train(run="s-002", epochs=4, sweep={"name": "s", **block})  # Its name is enough.
    for name, rate in (("s-001", 0.05), ("s-002", 1e-3)):
        project.train(run=f"alone-{name}", epochs=4, params__lr=rate)
        assert same_weights(project.weights(name), project.weights(f"alone-{name}"))


def test_a_trial_that_raises_or_diverges_is_recorded_and_not_run_again(project, monkeypatch):
    given = {"recipe": project.add(RAISES.format("self.params.lr == 0.02")), "epochs": 1}
    result = project.sweep(block := {"space": {"params.lr": [0.02, 1e30, 0.05]}}, **given)
    assert [one["status"] for one in result["trials"]] == ["failed", "failed", "finished"]
    assert "no memory" in result["trials"][0]["message"] and "diverged" in result["trials"][1]["message"]
    monkeypatch.delattr(sweep_job, "train")
    assert project.sweep(block, **given) == result


def test_when_the_first_few_fail_alike_it_stops_and_goes_on_once_that_is_mended(project, monkeypatch):
    block, given = (
        {"space": LR, "trials": 4},
        {"recipe": project.add(RAISES.format("'DOWN' in os.environ")), "epochs": 1},
    )
    with (
        monkeypatch.context() as broken,
        pytest.raises(KeepbestError, match=r"(?s)first 3 trials all failed.*no memory"),
    ):
        broken.setenv("DOWN", "1")
        project.sweep(block, **given)
    assert len(keepbest.runs("toy", project.storage)) == 3
    assert {one["status"] for one in project.sweep(block, **given)["trials"]} == {"finished"}


def test_values_that_are_refused_only_together_fail_that_trial(project):
    recipe = project.add("""
    class Params(Toy.Params):
        def model_post_init(self, _):
            if (self.lr, self.scored) == (0.01, 20): raise ValueError("not these two")
""")
    result = project.sweep({"space": {"params.lr": [0.01, 0.1], "params.scored": [25, 20]}}, recipe=recipe, epochs=1)
    assert [one["status"] for one in result["trials"]] == ["finished", "failed", "finished", "finished"]
    assert "other validation data" in " ".join(result["notes"])


def test_with_seeds_settings_are_ranked_by_their_mean(project):
    result = project.sweep({"space": {"params.lr": [1e-5, 0.05, 0.0501]}, "seeds": [0, 1, 2]}, epochs=1)
    first, _, last = result["settings"]
    scores = [one["best"]["metrics"]["val_loss"] for one in result["trials"] if one["run"] in first["runs"]]
    assert first["interval"] == pytest.approx(stats.t.interval(0.95, 2, first["score"], stats.sem(scores)))
    assert first["score"] == pytest.approx(sum(scores) / 3) and last["values"] == {"params.lr": 1e-5}
    assert [project.run(name).start.seed for name in first["runs"]] == [0, 1, 2] and result["best"]["run"] in first[
        "runs"
    ]


def test_a_bad_first_value_does_not_block_the_rest(project):
    block = {"space": {"params.lr": [0.02, 0.05], "batch_size": [6, 10, 12]}}
    given = {"recipe": project.add(RAISES.format("self.params.lr == 0.02")), "epochs": 1}
    with pytest.raises(KeepbestError, match="first 3 trials"):
        project.sweep(block, **given)
    assert [one["status"] for one in project.sweep(block, **given)["trials"]] == ["failed"] * 3 + ["finished"] * 3
    assert project.sweep({"name": "seeded", "space": {"params.lr": [0.02, 0.05]}, "seeds": [0, 1, 2]}, **given)["best"]


def test_a_halving_sweep_is_extended_at_once_and_its_rule_cannot_change(project):
    block = {"space": {"params.lr": [0.05, 1e-4, 0.04]}, "prune": {"after_steps": 10, "keep": 0.7}}
    assert [one["step"] for one in project.sweep(block, epochs=2)["trials"]] == [20, 10, 20]
    assert sorted(one["step"] for one in project.sweep(block, epochs=4)["trials"]) == [10, 20, 40]
    with pytest.raises(InputError, match=r"sweep\.prune\.after_steps"):
        project.sweep(block | {"prune": {"after_steps": 20, "keep": 0.7}})


def test_a_value_that_json_changes_is_known_again(project):
    recipe = project.add("    class Params(Toy.Params):\n        clip: float = 1")
    result = project.sweep({"space": {"params.clip": [math.inf, 1.0]}}, recipe=recipe, epochs=1)
    assert [float(one["params"]["clip"]) for one in result["trials"]] == [math.inf, 1]


def test_cross_validation_ranks_settings_by_their_mean_over_the_folds(project):
    recipe = project.add("""
    class Params(Toy.Params):
        fold: int = 0
    def dataset(self, split):
        data = super().dataset("test")
        return torch.utils.data.Subset(data, [n for n in range(25) if (n % 3 == self.params.fold) == (split == "val")])
""")
    block = {"space": {"params.lr": [1e-4, 0.1]}, "repeat": {"params.fold": [0, 1, 2]}}
    result = project.sweep(block, recipe=recipe, epochs=3)
    assert [(one["params"]["lr"], one["params"]["fold"]) for one in result["trials"]] == [
        (lr, fold) for lr in (1e-4, 0.1) for fold in range(3)
    ]
    winner = result["settings"][0]
    scores = [project.run(name).best.saved.metrics["val_loss"] for name in winner["runs"]]
    assert winner["values"] == {"params.lr": 0.1} and winner["score"] == pytest.approx(sum(scores) / 3)
    assert not any("other validation data" in note for note in result["notes"])
    assert project.train(recipe=recipe, run="s-004", epochs=4, sweep={"name": "s", **block}).state.params["fold"] == 1
    with pytest.raises(InputError, match="exists, with other settings"):
        project.sweep(block | {"repeat": {"params.fold": [0, 1]}}, recipe=recipe, epochs=3)
    with pytest.raises(InputError, match="must list its values"):
        project.sweep(block | {"repeat": {"params.fold": {"low": 0, "high": 2}}}, recipe=recipe)
