"""A recipe drawn at random resumes to the same bits, or is refused. One that holds only encodable values never is."""

import os

import pytest

from keepbest.errors import InputError
from tests.support.projects import same_weights

MIXTURES = range(int(os.environ.get("MIXTURES", 40)))


@pytest.mark.parametrize("mixture", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 8)) for n in MIXTURES])
def test_it_resumes_exactly_or_is_refused(project, mixture):
    def train(steps, **options):
        given = {"recipe": "mixtures.py:Mixture", "params__mixture": mixture, "epochs": None, "steps": steps}
        project.train(forked=True, **given, **options)

    train(12, run="unbroken", checkpoint=None)
    train(3, checkpoint__every_steps=2)
    if mixture % 4 == 3:  # By step 6 it has added a hook, an iterator or a function.
        with pytest.raises(
            InputError, match=r"(?s)(hook 1 of self.model.0.weight|self.slotted.right) changed.*accept=state"
        ):
            train(7, checkpoint__every_steps=2)
            train(12, checkpoint__every_steps=2)
        return
    for steps in (5, 8, 12):
        train(steps, checkpoint__every_steps=2)
    assert same_weights(project.weights(), project.weights("unbroken"))
