"""Whose a file is: keepbest's, a library's or the user's."""

import os
import sysconfig

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


def is_library_file(file: str) -> bool:
    return "-packages" + os.sep in file or file.startswith((_STANDARD_LIBRARY, "<frozen"))


def is_keepbest_file(file: str) -> bool:
    return file.startswith(_PACKAGE) and not file.startswith(f"{_PACKAGE}examples")


def is_users_file(file: str) -> bool:
    return not (is_library_file(file) or is_keepbest_file(file))
