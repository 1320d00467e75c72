"""An edit to the recipe must not handicap a checkpoint that was trained before it."""

import pytest

from keepbest.jobs.comparing import evaluations, under_each_code
from keepbest.results.comparison import at_their_best, compare_each
from keepbest.results.promotion import Rule, decide_under_each
from tests.support.projects import score_here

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


@pytest.mark.parametrize("where", PREPROCESSED)
def test_a_challenger_must_beat_the_champion_under_its_own_code_too(project, where):
    def trained(name, sign, **options):
        for old in (*project.folder.glob("variant*"), *project.folder.glob(".*1")):
            old.unlink()
        (project.folder / "sign.txt").write_text(sign)
        (project.folder / f".{sign}").touch()
        recipe = project.add(PREPROCESSED[where].replace("SIGN", sign))
        return project.train(run=name, recipe=recipe, params__scored=300, **options).best

    def scored(checkpoint):
        return evaluations(under_each_code(checkpoint, None, {"device": "cpu"}, score_here))

    def verdict(challenger):
        return decide_under_each(Rule("test_loss", "min"), compare_each(scored(challenger), scored(champion)).values())

    champion = trained("fair", "1", params__lr=0.008)
    fair = scored(champion)["current"].record.metrics["test_loss"]
    untrained, good = trained("untrained", "-1", params__lr=1e-6), trained("good", "-1", epochs=3)

    assert (verdict(untrained).promoted, verdict(untrained).code, verdict(good).promoted) == (False, "stored", True)
    for a, b, side in [(untrained, champion, "b"), (champion, untrained, "a")]:
        result = at_their_best(scored(a), scored(b)).to_json()
        assert (result["metrics"]["test_loss"][side], result["code"][side]) == (pytest.approx(fair), "stored")
        assert result["paired"] == (where == "in the step")
