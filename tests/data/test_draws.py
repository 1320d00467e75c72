import random

import numpy as np
import pytest
import torch

from keepbest.data.draws import Watch
from keepbest.state import rng

DRAWS = [
    ("python", random.random),
    ("python", lambda: random.gauss(0, 1)),  # Every second one comes from a reserve, and moves nothing else.
    ("python", lambda: random.seed(random.random())),
    ("numpy", np.random.rand),
    ("numpy", np.random.randn),
    ("torch", lambda: torch.rand(1)),
]


@pytest.mark.parametrize(("name", "draw"), DRAWS)
def test_every_draw_is_noticed_and_undone_whatever_the_steps_between_have_drawn(name, draw):
    watch = Watch()
    for drawn_by_the_step in (0, 0, 1, 0, 1, 2, 700):
        for _ in range(drawn_by_the_step):
            draw()
        before = rng.get_states()
        watch.note()
        assert watch.undo() == set()
        watch.note()
        draw()
        assert watch.undo() == {name}
        assert not rng.moved_since(before)


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (random.Random(0), random.Random.random),
        (np.random.default_rng(0), np.random.Generator.random),
        (np.random.Generator(np.random.MT19937(0)), np.random.Generator.random),
        (np.random.RandomState(0), np.random.RandomState.randn),
        (torch.Generator(), lambda generator: torch.rand(1, generator=generator)),
    ],
)
def test_a_draw_from_a_data_sets_own_generator_is_noticed(generator, draw):
    own = rng.OwnGenerators({"dataset.generator": generator})
    for _ in range(3):
        before = own.get_states()
        assert not own.moved_since(before)
        draw(generator)
        assert own.moved_since(before)
