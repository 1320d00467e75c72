import pytest


@pytest.fixture
def cluster(running, monkeypatch):
    """The module's `running` one, with its token in the environment."""
    from tests.support.clusters import CLIENT

    for name, value in CLIENT.items():
        monkeypatch.setenv(name, value)
    return running
