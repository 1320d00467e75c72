import pytest


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "flows":
            item.add_marker(pytest.mark.jobs)


@pytest.fixture
def cluster(running, monkeypatch):
    """The module's `running` one, with its token in the environment."""
    from tests.support.clusters import CLIENT

    for name, value in CLIENT.items():
        monkeypatch.setenv(name, value)
    return running
