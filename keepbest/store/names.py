"""What may be a name in the store. Names become folders, references and MLflow entries."""

import re

from keepbest.errors import InputError

_NAME = re.compile(r"\w[\w.+=-]{0,99}")


def check_name(name: str, kind: str) -> str:
    if not _NAME.fullmatch(name) or ".." in name or len(name.encode()) > 200:
        raise InputError(
            f'"{name[:120]}" cannot name {kind}. Use up to 100 letters, digits and _ - . + =, '
            'starting with a letter or digit, with no "/" or "..".'
        )
    return name


def check_metric_name(name: object) -> str:
    if not isinstance(name, str) or not name.strip() or not name.isprintable() or len(name) > 200:
        raise InputError(f"{name!r:.120} cannot name a metric. Use one line of text, up to 200 characters.")
    return name


def step_folder(step: int) -> str:
    return f"checkpoints/step-{step:08d}"


def attempt_tag(attempt: int) -> str:
    """The part of a file's name that says which attempt wrote it."""
    return f"a{attempt:04d}"


def attempt_of(path: str) -> int | None:
    """The attempt that wrote a checkpoint file; None for a file that is not keepbest's."""
    found = re.fullmatch(r"[^./]+\.a(\d{4,})[.-].*(json|safetensors|bin)", path.rpartition("/")[2])
    return int(found[1]) if found else None
