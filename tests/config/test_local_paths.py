"""Environment variables in the home and in an export's folder."""

import pytest
import torch

from keepbest.cli.import_export import export
from keepbest.errors import InputError
from keepbest.system.home import home
from tests.support.stores import save_items


def test_the_home_may_hold_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("KEEPBEST_HOME", "${PLACE}/home")
    monkeypatch.setenv("PLACE", str(tmp_path))
    assert home() == tmp_path / "home"
    monkeypatch.delenv("PLACE")
    with pytest.raises(InputError, match="PLACE is not set"):
        home()


def test_an_exports_folder_may_hold_variables(tmp_path, monkeypatch):
    uri = save_items(tmp_path / "store", model=torch.nn.Linear(1, 1))
    monkeypatch.setenv("PLACE", str(tmp_path))
    export(uri, "${PLACE}/out")
    assert (tmp_path / "out/model.safetensors").is_file()
    monkeypatch.delenv("PLACE")
    with pytest.raises(InputError, match="PLACE is not set"):
        export(uri, "${PLACE}/out")
