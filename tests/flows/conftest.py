import pytest


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "jobs":
            item.add_marker(pytest.mark.jobs)
