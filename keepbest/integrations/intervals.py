"""How often a callback saves, besides when it has scores and at the end."""

from keepbest.errors import InputError


def intervals(every_steps: int | None, every_epochs: int | None) -> tuple[int, int]:
    """In steps and in epochs, with 0 for the one that is not used. Left alone, it is every epoch."""
    if every_steps and every_epochs:
        raise InputError("Give every_steps or every_epochs, not both.")
    return (every_steps, 0) if every_steps else (0, every_epochs or 1)


def crossed(before: int, now: int, every: int) -> bool:
    """With several optimizers, a batch moves the step by more than one."""
    return every > 0 and now // every > before // every
