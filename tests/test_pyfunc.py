"""The MLflow model, inside a host's process."""

import sys

import numpy as np
import pytest
import torch

import keepbest
from keepbest.errors import InputError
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


FAR_AWAY = """
    class Params(Toy.Params):
        data: __import__("pydantic").DirectoryPath
        db_password: str
        salt: __import__("pydantic").SecretStr
    def predict_step(self, batch):
        return {"salt": [len(self.params.salt.get_secret_value())]}
"""


def test_a_secret_or_a_folder_is_needed_only_where_serving_reads_it(project, monkeypatch, tmp_path):
    (data := tmp_path / "data").mkdir()
    monkeypatch.setenv("DB_PASSWORD", "correct-horse-1")
    monkeypatch.setenv("SALT", "battery-staple-2")
    params = {"data": str(data), "db_password": "${secret:DB_PASSWORD}", "salt": "${secret:SALT}"}
    project.train(recipe=project.add(FAR_AWAY), epochs=1, params=params)
    best = keepbest.resolve("toy", project.storage)
    data.rmdir()
    monkeypatch.delenv("DB_PASSWORD")
    assert Model(Link(uri=best.uri, id=best.id)).predict([{"x": torch.ones(8)}]) == {"salt": [16]}
    monkeypatch.delenv("SALT")
    with pytest.raises(InputError, match="Set the environment variable SALT"):
        Model(Link(uri=best.uri, id=best.id)).predict([{"x": torch.ones(8)}])
