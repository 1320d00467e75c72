import pytest

from tests.support.nights import Nights


@pytest.fixture
def nights(tmp_path, monkeypatch):
    found = Nights(tmp_path / "nights")
    monkeypatch.chdir(found.folder)
    monkeypatch.setenv("KEEPBEST_STORAGE", str(tmp_path / "store"))
    return found
