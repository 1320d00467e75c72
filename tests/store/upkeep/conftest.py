import pytest


@pytest.fixture(autouse=True)
def outside_any_repository(tmp_path, monkeypatch):
    """A run records the uncommitted changes of the one that it is started in, which would count in its size."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("KEEPBEST_STORAGE", str(tmp_path / "store"))
    return str(tmp_path / "store")
