"""Whose code is whose: keepbest's, a library's or the user's."""

import functools
import os
import sys
import sysconfig
import types
from pathlib import Path

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


def is_library_file(file: str) -> bool:
    return "-packages" + os.sep in file or file.startswith((_STANDARD_LIBRARY, "<frozen"))


def is_keepbest_file(file: str) -> bool:
    return file.startswith(_PACKAGE) and not file.startswith(f"{_PACKAGE}examples")


def is_users_file(file: str) -> bool:
    return not (is_library_file(file) or is_keepbest_file(file))


class OwnCode:
    """The user's code is the recipe's own package, and whatever is not installed in the folder that holds it."""

    def __init__(self, recipe: type | None = None) -> None:
        """A loop of the user's own has no recipe, and all code that is not installed counts as its own."""
        name = recipe.__module__ if recipe else ""
        file = getattr(sys.modules.get(name), "__file__", None)
        self._package, self._folder = name.partition(".")[0], ""
        if file:
            depth = name.count(".") + (Path(file).stem == "__init__")
            self._folder = os.path.join(Path(file).absolute().parents[depth], "")
        self._modules: dict[object, bool] = {}

    def has_module(self, name: object) -> bool:
        if name not in self._modules:
            module = sys.modules.get(str(name or "builtins"))
            if module is None or name == "__main__":
                self._modules[name] = name == "__main__" or name == self._package
            elif (file := vars(module).get("__file__")) is None or is_keepbest_file(file):
                self._modules[name] = False
            else:
                is_beside = os.path.abspath(file).startswith(self._folder) and not is_library_file(file)
                self._modules[name] = is_beside or str(name).partition(".")[0] == self._package
        return self._modules[name]

    def has(self, code: object) -> bool:
        """A function goes by its globals, since `functools.wraps` gives a library's wrapper the user's `__module__`."""
        if isinstance(code, types.FunctionType):
            return self.has_module(code.__globals__.get("__name__"))
        if isinstance(code, types.MethodType | functools.partial):
            return self.has(code.func if isinstance(code, functools.partial) else code.__func__)
        if isinstance(code, types.ModuleType):
            return self.has_module(code.__name__)
        return self.has_module((code if isinstance(code, type) else type(code)).__module__)

    def names_in(self, code: object) -> set[str]:
        """Every attribute and global that a function of the user's, or the functions of a class, can name."""
        match code:
            case types.CodeType():
                return set(code.co_names).union(*map(self.names_in, code.co_consts))
            case str():  # The argument of a `getattr`.
                return {code}
            case type():
                return set().union(
                    *(self.names_in(one) for one in vars(code).values() if not isinstance(one, type | str))
                )
            case types.FunctionType():
                return self.names_in(self.has(code) and code.__code__) | self.names_in(vars(code).get("__wrapped__"))
            case property():
                return self.names_in(code.fget) | self.names_in(code.fset)
            case functools.cached_property():
                return self.names_in(code.func)
        return self.names_in(code.__func__) if isinstance(code, staticmethod | classmethod) else set()
