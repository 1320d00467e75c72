"""The MLflow model, inside a host's process."""

import sys

import numpy as np
import torch

import keepbest
from keepbest.pyfunc import Model
from keepbest.store.records import Link

RECIPE = """
    def setup(self, run): import helper; super().setup(run)
    def predict_step(self, batch):
        import helper
        with torch.autocast("cpu", torch.bfloat16):
            return {"out": self.model(batch["x"]), "owner": [helper.OWNER] * len(batch["x"])}
"""


def test_host_and_recipe_each_keep_their_module_of_one_name_and_bfloat16_comes_as_float32(project, monkeypatch):
    (project.folder / "helper.py").write_text("OWNER = 'recipe'")
    project.train(recipe=project.add(RECIPE), epochs=1)
    monkeypatch.setitem(sys.modules, "helper", hosts := type(sys)("helper"))
    best, path = keepbest.resolve("toy", project.storage), list(sys.path)

    answer = Model(Link(uri=best.uri, id=best.id)).predict([{"x": torch.ones(8)}] * 2)
    assert answer["owner"] == ["recipe"] * 2 and answer["out"].dtype == np.float32
    assert sys.modules["helper"] is hosts and sys.path == path and "toy" not in sys.modules
