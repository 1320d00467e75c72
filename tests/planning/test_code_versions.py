"""An edit to the recipe must not handicap a checkpoint that was trained before it."""

import pytest

from keepbest.errors import InputError
from keepbest.executors.calls import compare_here, promote_here

PREPROCESSED = {
    "in the step": """
    def train_step(self, batch): return super().train_step(batch | {"x": SIGN * batch["x"]})
    def eval_step(self, batch): return super().eval_step(batch | {"x": SIGN * batch["x"]})
""",
    "in the data": """
    def dataset(self, split):
        data = super().dataset(split); data.x *= SIGN; return data
""",
    "from a file": """
    def dataset(self, split):
        data = super().dataset(split)
        data.x *= float(open(os.path.dirname(__file__) + "/sign.txt").read()); return data
""",
    "from a file that is gone": """
    def dataset(self, split):
        open(os.path.dirname(__file__) + "/.SIGN").close()
        data = super().dataset(split); data.x *= SIGN; return data
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("where", PREPROCESSED)
def test_a_challenger_must_beat_the_champion_under_its_own_code_too(project, where):
    def trained(name, sign, **options):
        for old in (*project.folder.glob("variant*"), *project.folder.glob(".*1")):
            old.unlink()
        (project.folder / "sign.txt").write_text(sign)
        (project.folder / f".{sign}").touch()
        recipe = project.add(PREPROCESSED[where].replace("SIGN", sign))
        return project.train(run=name, recipe=recipe, params__scored=300, **options).best

    def verdict(challenger):
        rule = {"device": "cpu", "metric": "test_loss", "mode": "min"}
        return promote_here(challenger.uri, project.storage, rule, None, "champion", False, False)

    champion = trained("fair", "1", params__lr=0.008)
    fair = project.evaluate(champion.uri).record.metrics["test_loss"]
    assert verdict(champion)["promoted"]
    untrained, good = trained("untrained", "-1", params__lr=1e-6), trained("good", "-1", epochs=3)

    if where == "from a file that is gone":
        with pytest.raises(InputError, match="cannot be scored with its own code"):
            verdict(untrained)
        return
    refusal = verdict(untrained)
    assert (refusal["promoted"], refusal["code"], verdict(good)["promoted"]) == (False, "stored", True)
    for a, b, side in [(untrained, champion, "b"), (champion, untrained, "a")]:
        result = compare_here(a.uri, b.uri, project.storage, {"device": "cpu"}, None)
        assert (result["metrics"]["test_loss"][side], result["code"][side]) == (pytest.approx(fair), "stored")
        assert result["paired"] == (where == "in the step")
