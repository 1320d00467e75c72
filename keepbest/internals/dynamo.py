"""What keepbest needs of `torch.compile` that has no public name."""

import contextlib
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def told_of_compiling(began: Callable[[object], None], ended: Callable[[object], None]) -> Iterator[None]:
    """They are called around each compilation, that of a backward pass included, on the thread that does it."""
    from torch._dynamo.callback import callback_handler

    callback_handler.register_start_callback(began)
    callback_handler.register_end_callback(ended)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # `torch.compiler.reset` removes them.
            callback_handler.remove_start_callback(began)
            callback_handler.remove_end_callback(ended)
