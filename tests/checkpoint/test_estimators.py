"""A fitted scikit-learn estimator is an item, and no pickle is involved."""

import numpy as np
import pandas as pd
import pytest
from sklearn import cluster, compose, decomposition, ensemble, linear_model, neighbors, pipeline, preprocessing, svm
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import nn

import keepbest
from keepbest.checkpoint.estimators import load_estimator
from tests.support.projects import same_weights
from tests.support.stores import save_items

X = np.random.default_rng(0).random((40, 3))
Y = (X[:, 0] > 0.5).astype(int)
TABLE = pd.DataFrame({"size": X[:, 0], "kind": [["a", "b", "c"][n % 3] for n in range(40)]})


def columns():
    logged = pipeline.make_pipeline(preprocessing.FunctionTransformer(np.log1p), preprocessing.StandardScaler())
    return compose.ColumnTransformer([("size", logged, ["size"]), ("kind", preprocessing.OneHotEncoder(), ["kind"])])


@pytest.mark.parametrize(
    ("make", "data"),
    [
        (preprocessing.StandardScaler, X),
        (lambda: preprocessing.QuantileTransformer(n_quantiles=5), X),
        (lambda: decomposition.PCA(2), X),
        (lambda: cluster.KMeans(2), X),
        (linear_model.LogisticRegression, X),
        (linear_model.SGDClassifier, X),
        (svm.SVC, X),
        (neighbors.KNeighborsClassifier, X),
        (lambda: ensemble.RandomForestClassifier(3), X),
        (lambda: ensemble.GradientBoostingClassifier(n_estimators=3), X),
        (lambda: ensemble.HistGradientBoostingClassifier(max_iter=3, min_samples_leaf=2), X),
        (TfidfVectorizer, ["one fish", "two fish"] * 20),
        (columns, TABLE),
    ],
)
def test_an_unfitted_estimator_is_given_what_the_saved_one_had_learnt(tmp_path, make, data):
    def answers(estimator):
        found = (getattr(estimator, "transform", None) or estimator.predict)(data)
        return found.toarray() if hasattr(found, "toarray") else found

    uri = save_items(tmp_path, model=nn.Linear(1, 1), estimator=(fitted := make().fit(data, Y)))
    keepbest.load_checkpoint(uri, estimator=(fresh := make()))
    np.testing.assert_array_equal(answers(fresh), answers(fitted))


@pytest.mark.parametrize(
    ("module", "name"), [("os", "system"), ("sklearn.datasets", "dump_svmlight_file"), ("sklearn.base", "defaultdict")]
)
def test_a_checkpoint_can_name_nothing_but_a_class_of_scikit_learns(module, name):
    with pytest.raises(keepbest.InputError, match="has no class"):
        load_estimator(preprocessing.StandardScaler(), {"mean_": {"keepbest-kind": "maker", "parts": [module, name]}})


def test_a_scaler_that_setup_would_now_fit_otherwise_comes_back_as_it_was(project, monkeypatch):
    recipe = project.add("""
    def setup(self, run):
        from sklearn.preprocessing import StandardScaler
        super().setup(run)
        self.scaler = StandardScaler().fit(np.arange(8.0 * int(os.environ["ROWS"])).reshape(-1, 8))
    def dataset(self, split):
        data = super().dataset(split)
        data.x = torch.from_numpy(self.scaler.transform(data.x)).float()
        return data
""")
    monkeypatch.setenv("ROWS", "2")
    project.train(recipe=recipe, run="unbroken")
    first = project.train(recipe=recipe, epochs=1).latest
    monkeypatch.setenv("ROWS", "3")
    assert project.evaluate(first.uri, split="val").record.metrics == first.saved.metrics
    project.train(recipe=recipe)
    assert same_weights(project.weights(), project.weights("unbroken"))
