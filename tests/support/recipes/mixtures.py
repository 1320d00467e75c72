"""Recipes drawn at random: counters, arrays, helpers, aliases, generators and hooks, in every kind of place.

Each step changes a few of them, and all of them go into the batch, so any that comes back wrong changes the weights.
"""

import collections
import dataclasses
import functools
import itertools
import random
import types

import numpy as np
import torch
from untidy import Base

import keepbest

STEPS = 12
FIRST = SECOND = None


class Helper:
    shared = None

    def __init__(self, start):
        self.count, self.inner = start, [float(start)]


@dataclasses.dataclass(slots=True)
class Slotted:
    left: object = None
    right: object = None


DATA = {
    "counter": lambda n: n,
    "tensor": lambda n: torch.arange(4.0) + n,
    "array": lambda n: np.arange(4.0) * n,
    "list": lambda n: [n, 1.5],
    "rows": lambda n: [[n], [n + 1], [n + 2]],
    "dict": lambda n: {"n": n, "inner": [n]},
    "deque": lambda n: collections.deque([n], 3),
    "pair": lambda n: (torch.ones(4) * n, [n]),
}
OBJECTS = {
    "helper": Helper,
    "namespace": lambda n: types.SimpleNamespace(count=n, inner=[n]),
    "python generator": random.Random,
    "numpy generator": np.random.default_rng,
    "torch generator": lambda n: torch.Generator().manual_seed(n),
}
UNSAVABLE = ("hook", "iterator", "function")


def is_unsavable(mixture):
    return mixture % 4 == 3


def total(value):
    """A number that depends on all of a value. It draws from any generator in it."""
    match value:
        case torch.Tensor() | np.ndarray():
            return total(value.tolist())
        case dict():
            return total(list(value.values()))
        case list() | tuple() | collections.deque():
            return sum(total(inner) * (at + 2) for at, inner in enumerate(value)) % 97
        case Helper() | types.SimpleNamespace():
            return total([value.count, value.inner])
        case random.Random() | np.random.Generator():
            return value.random()
        case torch.Generator():
            return torch.rand(1, generator=value).item()
        case itertools.count():
            return next(value)
    return value() if callable(value) else float(value)


def changed_in_place(value, n):
    match value:
        case torch.Tensor() | np.ndarray():
            value[0] += n
        case dict():
            value["n"] += n
            changed_in_place(value["inner"], n)
        case tuple():
            changed_in_place(value[n % 2], n)
        case list() if isinstance(value[0], list):
            changed_in_place(value[n % len(value)], n)
        case list() | collections.deque():
            value.append(n)
        case Helper() | types.SimpleNamespace():
            value.count += n
            changed_in_place(value.inner, n)
        case int():
            return value + n
    return value


def part_of(value, n):
    match value:
        case torch.Tensor() | np.ndarray():
            return value[:2]
        case dict():
            return value["inner"]
        case tuple():
            return value[n % 2]
        case list() if isinstance(value[0], list):
            return value[n % len(value)]
        case Helper() | types.SimpleNamespace():
            return value.inner
    return value


class Mixture(Base):
    class Params(Base.Params):
        mixture: int = 0

    def more(self):
        self.box, self.slotted, self.kept = {"k": None, 7: None}, Slotted(), keepbest.State()
        self.chain = types.SimpleNamespace(deep=[None])
        held = None

        def hold(*given):
            nonlocal held
            held = given[0] if given else held
            return held

        self.hold, draw = hold, random.Random(self.params.mixture)
        for number, (_, put, in_state) in enumerate(self.places()):
            # A generator that is an attribute of the recipe would be an item, which fit may not replace.
            makers = DATA if in_state or number < 3 else DATA | OBJECTS
            put(makers[draw.choice(list(makers))](draw.randrange(1, 9)))
        for _ in range(3):
            self.act(draw, "alias")

    def places(self):
        """Each place's getter and setter, and whether it may hold only data."""

        def attribute(holder, name):
            return functools.partial(getattr, holder, name), functools.partial(setattr, holder, name)

        def entry(holder, key):
            return functools.partial(holder.__getitem__, key), functools.partial(holder.__setitem__, key)

        only_data = [attribute(self, name) for name in "abc"] + [attribute(self.kept, name) for name in "xy"]
        others = [entry(self.box, "k"), entry(self.box, 7), entry(self.chain.deep, 0), (self.hold, self.hold)]
        others += [entry(globals(), "FIRST"), entry(globals(), "SECOND"), attribute(Helper, "shared")]
        others += [attribute(self.slotted, "left"), attribute(self.model[0], "extra")]
        return [(*pair, True) for pair in only_data] + [(*pair, False) for pair in others]

    def act(self, draw, action):
        (get, put, only_data), (get_other, put_other, other_only_data) = draw.sample(self.places(), 2)
        n, is_object = draw.randrange(1, 9), not isinstance(get_other(), int | list | dict | tuple | torch.Tensor)
        makers = DATA if only_data else DATA | OBJECTS
        if action == "change":
            put(changed_in_place(get(), n))
        elif action == "renew":
            put(makers[draw.choice(list(makers))](n))
        elif action == "alias" and not (only_data and is_object):
            put(part_of(get_other(), n) if n > 4 else get_other())
        elif action == "swap" and only_data == other_only_data:
            first, second = get(), get_other()
            put(second)
            put_other(first)
        elif action == "shuffle" and isinstance(get(), list):
            get().reverse() if len({isinstance(one, list) for one in get()}) == 1 else None

    def train_step(self, batch):
        draw = random.Random(f"{self.params.mixture}/{self.run.step}")
        for _ in range(5):
            self.act(draw, draw.choice(["change", "change", "change", "renew", "alias", "alias", "swap", "shuffle"]))
        if is_unsavable(self.params.mixture) and self.run.step == 2 + self.params.mixture % 5:
            kind = UNSAVABLE[self.params.mixture % 3]
            if kind == "hook":
                self.model[0].weight.register_hook(torch.sign)
            else:
                self.slotted.right = itertools.count() if kind == "iterator" else lambda: 3.0
        noise = total([get() for get, _, _ in self.places()] + [self.slotted.right or 0])
        return super().train_step((batch[0] + noise / 97, batch[1]))
