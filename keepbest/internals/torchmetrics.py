"""torchmetrics' private names and habits. The metrics are the user's, so it is imported only once there is one."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any


def reductions(metric: Any) -> Mapping[str, Callable[..., Any] | None]:
    """How each state is merged over workers. The public `sync` uses them only within collectives of its own."""
    return metric._reductions  # type: ignore[no-any-return]


def is_summed(metric: Any, state: str) -> bool:
    return getattr(reductions(metric).get(state), "__name__", "") == "dim_zero_sum"


def set_update_count(metric: Any, count: int) -> None:
    """The public `update_count` can only be read."""
    metric._update_count = count


def gathered_names(metric: Any) -> tuple[str, ...]:
    """The attributes that `update` and `compute` change. `metric_state` leaves out the count and the cached result."""
    of_collection = ("_groups", "_groups_checked", "_state_is_copy")  # These say which metrics share their tensors.
    return (*getattr(metric, "_defaults", ()), "_update_count", "_computed", *of_collection)


def computed(metric: Any) -> tuple[Any, str]:
    """Its result, and why that is undefined, if it is. torchmetrics then gives 0 or -1, with a warning at most."""
    with _alone(metric), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        value = metric.compute()
    lacking = {found[1] for one in said if (found := re.match("No (positive|negative) samples", str(one.message)))}
    for inner in metric.modules():
        states, average = getattr(inner, "metric_state", {}), getattr(inner, "average", None)
        if "groundtruth_labels" in states and getattr(value, "shape", None) == () and value == -1:
            return value, "there is no true object of that kind"
        if "confmat" in states and getattr(inner, "thresholds", None) is not None:
            counts = states["confmat"][0].sum(-1).reshape(-1, 2)  # Each class's negatives and positives.
            negatives, positives = (counts.sum(0) if average == "micro" else counts.amin(0)).tolist()
            lacking |= {"positive"} if not positives else set()
            lacking |= {"negative"} if not negatives and any("ROC" in c.__name__ for c in type(inner).mro()) else set()
        if average == "weighted" and getattr(value, "shape", None) == () and value != 0:
            lacking.discard("positive")  # Such a class has no weight.
    return value, f"a class has no {max(lacking)} example" if lacking else ""


@contextlib.contextmanager
def _alone(metric: Any) -> Iterator[None]:
    """`compute` waits for no other worker, and warns on any rank. `sync_on_compute` counts only as a metric is made."""
    from torchmetrics.utilities.prints import rank_zero_only

    speaker: Any = rank_zero_only
    rank, speaker.rank = speaker.rank, 0
    settings = {inner: inner._to_sync for inner in metric.modules() if hasattr(inner, "_to_sync")}
    for inner in settings:
        inner._to_sync = False
    try:
        yield
    finally:
        speaker.rank = rank
        for inner, setting in settings.items():
            inner._to_sync = setting
