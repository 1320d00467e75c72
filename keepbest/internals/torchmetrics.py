"""torchmetrics' private names. The metrics are the user's, so nothing here imports it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any


def reductions(metric: Any) -> Mapping[str, Callable[..., Any] | None]:
    """How each state is merged over workers. The public `sync` uses them only within collectives of its own."""
    return metric._reductions  # type: ignore[no-any-return]


def set_update_count(metric: Any, count: int) -> None:
    """The public `update_count` can only be read."""
    metric._update_count = count


def gathered_names(metric: Any) -> tuple[str, ...]:
    """The attributes that `update` and `compute` change. `metric_state` leaves out the count and the cached result."""
    of_collection = ("_groups", "_groups_checked", "_state_is_copy")  # These say which metrics share their tensors.
    return (*getattr(metric, "_defaults", ()), "_update_count", "_computed", *of_collection)


@contextlib.contextmanager
def unsynchronised(metric: Any) -> Iterator[None]:
    """`compute` does not wait for other workers. The public `sync_on_compute` counts only as a metric is made."""
    settings = {inner: inner._to_sync for inner in metric.modules() if hasattr(inner, "_to_sync")}
    for inner in settings:
        inner._to_sync = False
    try:
        yield
    finally:
        for inner, setting in settings.items():
            inner._to_sync = setting
