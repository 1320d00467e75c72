"""For the moments at which a trainer calls no callback."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def replaced(owner: Any, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Give an object or a class another method for a while. Keras's models are not told of it."""
    assign, delete = (setattr, delattr) if isinstance(owner, type) else (object.__setattr__, object.__delattr__)
    own = vars(owner).get(name)
    assign(owner, name, method)
    try:
        yield
    finally:
        if own is None:
            delete(owner, name)
        else:
            assign(owner, name, own)
