"""From the notes of a rehearsal to what its user should know: pure functions."""

from collections.abc import Iterator
from typing import NamedTuple

from keepbest.errors import listing
from keepbest.evaluation.batch_sizes import AtTwoSizes, is_near
from keepbest.training.rehearsal import Notes

_CHANCE_OVERLAP = 0.005  # Real data has a few exact twins.


class Finding(NamedTuple):
    what: str
    advice: str


def of_training(whole: Notes, resumed: Notes) -> Iterator[Finding]:
    if whole.loose:
        yield Finding(
            f"{listing(whole.loose, 6)} changed during training, and no item holds that state. A resume depends on "
            "keepbest's search for it, which cannot bring back everything.",
            "Keep plain values in a keepbest.State that setup makes, as in self.state = keepbest.State(seen=0), "
            "and a generator as an attribute of its own.",
        )
    if differing := [key for key in {**whole.bits, **resumed.bits} if whole.bits.get(key) != resumed.bits.get(key)]:
        yield Finding(
            f"A resume from step {whole.middle} in a new process reached other bits at step {whole.last}, "
            f"in {listing(differing, 4)}.",
            "Look for state outside the recipe's items: a generator or a counter within a library, the clock, or the "
            "order of a folder's listing. On a GPU, call torch.use_deterministic_algorithms(True) in setup.",
        )
    if whole.without_gradient:
        yield Finding(
            f"{listing(whole.without_gradient, 6)} got no gradient in {whole.last} steps, yet are in an optimizer.",
            "Look for a layer that forward never calls, or for detach, item or no_grad on the way to the loss. "
            "If they are meant to stay as they are, call requires_grad_(False) on them.",
        )
    if (found := whole.overlap) and len(found.shared) > _CHANCE_OVERLAP * found.compared * found.of_training:
        among = f", of which {found.of_training:.0%} was searched" if found.of_training < 1 else ""
        yield Finding(
            f"{len(found.shared):,} of {found.compared:,} validation examples are also in the training data{among}: "
            f"those at positions {listing(found.shared, 5)}.",
            "Scores on them flatter a model that memorises. Remove duplicates before splitting, and cut both splits "
            "from one fixed order.",
        )
    for warning in dict.fromkeys([*whole.warnings, *resumed.warnings]):
        if not any(path in warning for path in whole.loose):
            what, _, advice = warning.rpartition(". ")
            yield Finding(f"{what}.", advice) if what else Finding(warning, "")


def of_scoring(whole: Notes, scored: AtTwoSizes) -> Iterator[Finding]:
    (size, other), (first, second) = scored.sizes, scored.metrics
    for name in scored.differing:
        yield Finding(
            f"{name} depends on the batch size: it is {first[name]:.6g} in batches of {size} and {second[name]:.6g} in "
            f"batches of {other}, and single examples' values differ.",
            "Make each example's value depend on that example alone. Look for a mean or a normalisation over the "
            "batch, padding that is not masked, or a module that eval_step puts in training mode.",
        )
    moved = [
        f"{name} was {value:.6g} in validation, and is {first[name]:.6g}"
        for name, value in whole.scores.items()
        if name in first and name not in scored.differing and not is_near(value, first[name], scored.tolerance)
    ]
    if moved:
        yield Finding(
            f"{'; '.join(moved)} when that checkpoint is evaluated.",
            "An evaluation runs setup and not setup_training. Make all that eval_step reads in setup, as items.",
        )
