"""A checkpoint's results on a few validation examples, which show later whether the loaded model is the saved one."""

import logging
import platform
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from keepbest.data.fetching import open_dataset
from keepbest.data.fingerprint import example_hash
from keepbest.data.splits import Split
from keepbest.errors import OtherResultsError, StoppedError, WorkerLostError
from keepbest.evaluation.score import FirstResults, first_results
from keepbest.state.traces import Traces
from keepbest.store.manifest import Canary, CanaryResult
from keepbest.store.runs import StoredCheckpoint

log = logging.getLogger(__name__)

_EXAMPLES = 8
# Each pair is a share of a result's size, and an amount on top of that share.
_SAME_ARITHMETIC = (5e-3, 1e-5)
_OTHER_ARITHMETIC = (0.1, 0.02)  # Enough for bfloat16 on one side and float32 on the other.


def record(split: Split) -> Canary | None:
    """A collective. None where a later answer would prove nothing: the examples or their results do not repeat."""
    size = min(_EXAMPLES, split.batch_size)
    first, second = _canary_of(split, size), _canary_of(split, size)
    if first is None or second is None or first.keys != second.keys:
        return None
    return None if _difference(first, second, strictness=10) else first


def check(checkpoint: StoredCheckpoint, evaluated: Split) -> None:
    """Refuses a model that scores the canary's examples otherwise than it did in training. A collective.

    The `evaluated` split is already open, and the recipe is put back afterwards, so the check changes no score.
    """
    if (saved := checkpoint.manifest.canary) is None:
        return
    with Traces(evaluated.recipe).none_left():
        for put_back in evaluated.recipe.run._left_by_scoring:  # The canary was recorded with these.
            put_back()
        now = _scored_again(saved, evaluated)
    if now is None or now.keys != saved.keys:
        log.info("The validation examples of %s are gone or have changed, so its results are not checked.", checkpoint)
    elif difference := _difference(saved, now):
        raise OtherResultsError(
            f"{checkpoint} gives other results than when it was saved, with the same code, parameters and examples: "
            f"{difference}. So the model depends on something that the checkpoint does not hold, such as an "
            "environment variable, a file outside the project, a library's version, or what only setup_training or "
            "fit makes. Put that back as it was in training, or add accept=state to score the model as it is now."
        )


def _scored_again(saved: Canary, evaluated: Split) -> Canary | None:
    """None if any worker cannot read the validation data, which a job on another split must do without."""
    if evaluated.name == saved.split:
        return _canary_of(evaluated, saved.size)
    recipe, context = evaluated.recipe, evaluated.context

    def unless_gone(work: Any) -> Any:
        try:
            found = work()
        except (StoppedError, WorkerLostError):
            raise
        except Exception as error:
            log.debug("The validation examples cannot be scored: %r", error)
            found = None
        return found if all(context.peers.gather(found is not None)) else None

    if (dataset := unless_gone(lambda: open_dataset(recipe, saved.split))) is None:
        return None
    options: dict[str, Any] = {"dataset": dataset, "slices": evaluated.slices, "warns": False}
    canary: Canary | None = unless_gone(
        lambda: _canary_of(Split(recipe, saved.split, context, saved.size, **options), saved.size)
    )
    return canary


def _canary_of(split: Split, size: int) -> Canary | None:
    """Rank 0's, so that all workers judge alike."""
    if split.has_rows:
        return None
    found = first_results(split, size)
    keys, canary = _keys(split, found), None
    if keys:
        canary = Canary(
            split=split.name,
            size=size,
            keys=keys,
            results={name: result for name, values in found.numbers.items() if (result := _result(name, values))},
            arithmetic=_arithmetic(split.context.device),
            is_random=found.is_random,
        )
    return split.context.peers.share(canary)


def _keys(split: Split, found: FirstResults) -> tuple[str, ...]:
    """Of each example's content, id and batch, since the last two decide its random numbers and its padding."""
    keys = []
    for block in found.blocks:
        if block.contents is None and split.declared_fingerprint is None:
            return ()
        contents = [split.declared_fingerprint] * len(block.ids) if block.contents is None else block.contents
        keys += [example_hash([*pair, block.ids[0]]) for pair in zip(contents, block.ids, strict=True)]
    return tuple(f"{key:016x}" for key in keys)


def _result(name: str, values: np.ndarray) -> CanaryResult | None:
    """Scores are kept per example. A metric's inputs and state may hold labels or content, so only a sum is kept."""
    role = name.rpartition(":")[2]
    if role == "note":
        return None
    is_whole = bool((values == values.round()).all())
    if role not in ("value", "count") or name.startswith(FirstResults.STATE):
        weights = np.arange(1, values.size + 1) * 0.618 % 1  # Unequal, since probabilities always have the same sum.
        sizes = np.abs(np.nan_to_num(values, posinf=0, neginf=0))
        values = np.array([sizes @ weights / weights.sum() if values.size else 0])
    return CanaryResult(values=values.tolist(), is_whole=is_whole)


def _arithmetic(device: torch.device) -> str | None:
    """What decides how results are rounded. None on a GPU, whose kernels may be chosen anew in each process."""
    if device.type != "cpu":
        return None
    precision = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.get_default_dtype()
    matmul = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    parts = (platform.machine(), torch.backends.cpu.get_cpu_capability(), torch.__version__, precision, matmul)
    return " ".join(map(str, parts))


def _difference(then: Canary, now: Canary, strictness: float = 1) -> str | None:
    """In words, the first result that differs by more than rounding explains."""
    is_alike = then.arithmetic is not None and then.arithmetic == now.arithmetic
    is_repeat = strictness > 1
    if then.is_random and not (is_alike or is_repeat):  # Another device draws other numbers from the same seed.
        return None
    share, amount = _SAME_ARITHMETIC if is_alike else _OTHER_ARITHMETIC
    for name, saved in then.results.items():
        found = now.results.get(name)
        if found is None or len(found.values) != len(saved.values):  # Only one of the two jobs slices by the key.
            continue
        apart = _apart(saved.values, found.values, share / strictness, amount / strictness)
        # Other rounding can flip a near tie, and so change a count, or change any score of a few examples.
        if apart.any() if is_alike or is_repeat else not (saved.is_whole and found.is_whole) and apart.mean() > 0.5:
            at, key = int(apart.argmax()), name.removeprefix(FirstResults.STATE).rpartition(":")[0]
            return (
                f'on its first validation examples, "{key}" gave {saved.values[at]:.6g}, and now {found.values[at]:.6g}'
            )
    return None


def _apart(saved: Sequence[float], found: Sequence[float], share: float, amount: float) -> np.ndarray:
    """A small result is allowed the error of a typical one, since a loss near zero magnifies rounding."""
    finite = np.abs(saved)[np.isfinite(saved)]
    typical = float(np.median(finite)) if finite.size else 0
    return ~np.isclose(found, saved, rtol=share, atol=share * typical + amount, equal_nan=True)
