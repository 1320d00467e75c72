import pytest

import keepbest
from keepbest.errors import RecipeError
from tests.support.commands import cli
from tests.support.stores import Writer, bytes_in, own_run, write_run

pytestmark = pytest.mark.usefixtures("store")


def test_du_adds_up_at_every_level(store):
    own_run(store, "toy/long", 0.3, 0.2, 0.1), own_run(store, "toy/short", 0.1), own_run(store, "other/one", 0.1)
    whole, toy, run = (cli("du", *scope, "--json").json for scope in ([], ["toy"], ["toy/long"]))
    assert whole["bytes"] == bytes_in(store) and whole["parts"][0] == {key: toy[key] for key in ("bytes", "kinds")} | {
        "name": "toy"
    }
    assert [part["name"] for part in toy["parts"]] == ["(shared weights)", "long", "short"]
    assert run["bytes"] == toy["parts"][1]["bytes"] and run["shared_with_experiment"] > 128 * 128 * 4
    assert "step 3" in cli("du", "toy/long").out


def test_tags_are_set_while_a_run_is_trained_and_are_found(store):
    write_run(store, "other", [0.2])
    writer = Writer(store)
    cli("tag", "toy/first", "team=vision", "query=a=b c", "--note", "Für\x1b[2J Q3")
    writer.save(0.1), writer.claim.finish("finished")
    (run,) = cli("ls", "toy", "--tag", "team=vision", "--tag", "query=a=b c", "--json").json
    assert (run["run"], run["note"]) == ("first", "Für\x1b[2J Q3") and "Für?[2J Q3" in cli("show", "toy/first").out
    assert cli("tag", "toy/first", "team=", "--json").json["tags"] == {"query": "a=b c"}
    assert cli("ls", "toy", "--tag", "team=vision", "--json").json == []


def test_diff_shows_config_code_data_and_scores(project):
    project.train(epochs=1)
    recipe = project.folder / "toy.py"
    recipe.write_text(recipe.read_text() + "\nNEW = 1\n")
    project.train(run="second", epochs=1, params__lr=0.5)
    found = cli("diff", "toy/first", "toy/second", "--json").json
    assert list(found["config"]) == ["params.lr"] and found["config"]["params.lr"]["b"] == 0.5
    assert found["code"]["toy.py"]["diff"].endswith("+NEW = 1") and found["packages"] == found["data"] == {}
    assert found["metrics"]["val_loss"]["a"] == project.run().best.saved.metrics["val_loss"]
    assert "+NEW = 1" in cli("diff", "toy/first@step=10", "toy/second").out


def test_long_values_are_marked_as_cut_and_still_told_apart_by_their_ends(project):
    recipe, folder = project.add("    class Params(Toy.Params):\n        source: str = ''"), "/data" + "/deep" * 50
    project.train(recipe=recipe, epochs=1, params__source=f"{folder}/old.csv")
    project.train(recipe=recipe, run="second", epochs=2, params__source=f"{folder}/new.csv", fork_from="toy/first")
    with pytest.raises(keepbest.InputError) as refused:
        project.train(recipe=recipe, epochs=2, params__source=f"{folder}/new.csv")
    (changed,) = [line for line in cli("show", "toy/second").out.splitlines() if "changed" in line]
    (listed,) = [line for line in cli("ls", "toy").out.splitlines() if line.startswith("first")]
    for text in (changed, cli("diff", "toy/first", "toy/second").out, str(refused.value)):
        assert "/old.csv" in text and "/new.csv" in text and "..." in text and folder not in text
    assert 'source="/data/deep' in listed and "..." in listed and '/old.csv"' in listed


@pytest.mark.parametrize("method", ["setup(self, run)", "snapshot(self)", "dataset(self, split)"])
def test_a_run_whose_recipe_raised_before_its_first_save_is_listed(project, method):
    project.train(run="yesterday", epochs=1)
    for trouble in ("down", "still down"):
        with pytest.raises(RecipeError):
            project.train(recipe=project.add(f"    def {method}: raise RuntimeError('the server is {trouble}')"))
        assert f"the server is {trouble}" in cli("ls", "toy").out and project.run().status == "failed"
    assert "variant1.py" in cli("diff", "toy/yesterday", "toy/first").out
    assert project.train(epochs=1).status == "finished"


def test_bad_input_leaves_nothing(project):
    with pytest.raises(keepbest.InputError):
        project.train(checkpoint__metric="val_los", checkpoint__mode="min")
    assert project.run() is None


def test_scores_on_older_data_are_shown_with_a_mark(store):
    write_run(store, "old", [0.125], data="1-a"), write_run(store, "new", [0.25], data="1-b", as_of="2026-03-06")
    out = cli("ls", "toy").out
    assert "0.1250*" in out and "0.2500 " in out and "* Scored on other validation data" in out
