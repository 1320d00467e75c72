"""Which of the files that a recipe reads count as part of the recipe when its run resumes."""

from pathlib import Path

import pytest

from keepbest.errors import InputError

READS = """
    def setup(self, run):
        super().setup(run)
        open(os.path.join(os.path.dirname(__file__), "{}")).close()
"""


def test_only_the_config_that_the_job_was_given_may_be_edited_freely(project):
    recipe = project.add(READS.format("copy.yaml"))
    (copy := project.folder / "copy.yaml").write_text(project.config.read_text())
    project.train(recipe=recipe, epochs=1)
    copy.write_text(project.config.read_text() + "\n")
    with pytest.raises(InputError, match=r"copy\.yaml, which the recipe reads, has changed"):
        project.train(recipe=recipe)
    project.config = copy
    assert project.train(recipe=recipe).state.step == 20


def test_a_settings_file_that_is_named_like_a_credential_is_compared_but_not_copied(project):
    recipe = project.add(READS.format("keys.txt"))
    (file := project.folder / "keys.txt").write_text("width height")
    run = project.train(recipe=recipe, epochs=1)
    assert list(run.latest.manifest.opened) == ["keys.txt"] and not list(Path(project.storage).rglob("keys.txt"))
    file.write_text("width")
    with pytest.raises(InputError, match=r"keys\.txt, which the recipe reads, has changed"):
        project.train(recipe=recipe)


def test_a_credential_may_be_renewed(project):
    recipe, file = project.add(READS.format("kaggle.json")), project.folder / "kaggle.json"
    file.write_text('{"username": "me", "key": "0123abcd9f8e7d6c5b4a3928"}')
    assert not project.train(recipe=recipe, epochs=1).latest.manifest.opened
    file.write_text('{"username": "me", "key": "8293a4b5c6d7e8f9dcba3210"}')
    assert project.train(recipe=recipe).state.step == 20
