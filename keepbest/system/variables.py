"""Environment variables in a path: `${RUNS}/store` and `$RUNS/store`."""

import os
import re
from collections.abc import Callable

from keepbest.errors import InputError

_VARIABLE = re.compile(r"\$(?:\{(?P<braced>[^}]*)\}?|(?P<bare>[A-Za-z_][A-Za-z0-9_]*))")


def expand_variables(path: str, exists: Callable[[str], bool]) -> str:
    """As a shell would, but an unset variable is refused. What `exists` under its literal name keeps that name."""

    def value(found: re.Match[str]) -> str:
        if exists(path[: found.end()] + path[found.end() :].partition("/")[0]):
            return found[0]
        name = found["bare"] or found["braced"]
        if not name.isidentifier() or not (found["bare"] or found[0].endswith("}")):
            raise InputError(
                f'"{path}" holds {found[0]}, which keepbest cannot expand. '
                "A path may hold environment variables, written ${NAME}, and nothing else of that form."
            )
        if os.environ.get(name):
            return os.environ[name]
        if found["bare"] and not name.isupper() and path[: found.start()].rpartition("/")[2]:
            return found[0]  # Part of a name, as in "us$dollars".
        raise InputError(f'"{path}" holds {found[0]}, but {name} is not set. Set it, or write the path in full.')

    return _VARIABLE.sub(value, path)
