"""The order of an epoch. Exact resumes rest on it, so it never changes."""

import numpy as np

from keepbest.recipes import randomness

SHUFFLE_VERSION = 1


def shuffled(length: int, seed: int, epoch: int) -> np.ndarray:
    """Indices sorted by their SplitMix64 hash. Unlike a library's shuffle, this never changes with a release."""
    mixed = (
        np.arange(1, length + 1, dtype=np.uint64) + np.uint64(randomness.derive_seed(seed, epoch) << 32)
    ) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return np.argsort(mixed ^ (mixed >> np.uint64(31)), kind="stable")
