import pytest


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "flows":
            item.add_marker(pytest.mark.jobs)
