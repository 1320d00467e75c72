"""What may be a name in the store. Names become folders, references and MLflow entries."""

import re
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from keepbest.errors import InputError

_NAME = re.compile(r"\w[\w.+=-]{0,99}")
_TAGGED = r"[\w~-]*\.a(\d{4,})(?:-(x[0-9a-f]{7}))?(?:-\d+)?"
_TENSORS = r"r\d+-\d{3,}\.safetensors"
_CHECKPOINT_FILES = (
    re.compile(rf"checkpoints/step-\d{{8,}}/{_TAGGED}\.(?:index\.json|json|{_TENSORS})"),
    re.compile(rf"shared/{_TAGGED}\.s\d+\.{_TENSORS}"),
)
MEDIA_FILE = r"media/a(\d{4,})-s(\d{8,})-[0-9a-f]{16}\.(?:txt|png|json)"
_OTHER_FILES = re.compile(
    r"journal/\d{10}\.json|starts/[0-9a-f]{16}\.json|heartbeats/[0-9a-f]{16}\.(json|stop)|curves/a\d+-\d+\.json"
    rf"|scores/[0-9a-f]{{32}}\.json|{MEDIA_FILE}"
    r"|code/[0-9a-f]{16}/.+|evaluations/[0-9a-f]{32}/[\w-]+/((evaluation|inputs)\.json|examples\.parquet|report\.html)"
)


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


def is_unasked(curve: str) -> bool:
    """Whether keepbest logs it by itself. What a user logs begins with `train_`, and a score with its split."""
    return curve.startswith(("system/", "lr/"))


def step_folder(step: int) -> str:
    return f"checkpoints/step-{step:08d}"


def scores_path(checkpoint_id: str) -> str:
    return f"scores/{checkpoint_id}.json"


def new_mark() -> str:
    return f"x{uuid.uuid4().hex[:7]}"


def attempt_tag(attempt: int, mark: str | None = None) -> str:
    """The part of a file's name that says which attempt wrote it."""
    return f"a{attempt:04d}" + (f"-{mark}" if mark else "")


def author_of(path: str) -> tuple[int, str | None] | None:
    """The number and mark of the attempt that wrote a file of a run; None if it is no checkpoint's file."""
    found = next(filter(None, (pattern.fullmatch(path) for pattern in _CHECKPOINT_FILES)), None)
    return (int(found[1]), found[2]) if found else None


def attempt_of(path: str) -> int:
    """0 for a file that is no checkpoint's."""
    author = author_of(path)
    return author[0] if author else 0


def is_temporary(path: str) -> bool:
    return bool(re.search(r"(^|/)\.([0-9a-f]{32}\.tmp|probe-[0-9a-f]{32}(/now)?)$", path))


def is_of_a_run(path: str) -> bool:
    """Whether keepbest gives a file this path in a run's folder. All others there are somebody's own."""
    return bool(_OTHER_FILES.fullmatch(path) or author_of(path)) or is_temporary(path)


def is_manifest(path: str) -> bool:
    return bool(re.search(r"/manifest\.[\w-]+\.json$", path) and author_of(path))


def split_of(metric: str, splits: Iterable[str]) -> str | None:
    """The split that a score is named after. Of "val" and "val_hard", "val_hard_loss" is the second's."""
    return max((split for split in splits if metric.startswith(f"{split}_")), key=len, default=None)


def validation_splits(config: Mapping[str, Any]) -> tuple[str, ...]:
    """Of a config as JSON. That of `checkpoint.metric` is the first."""
    splits = (config.get("validation") or {}).get("splits") or ("val",)
    watched = split_of((config.get("checkpoint") or {}).get("metric") or "", splits)
    return tuple(sorted(splits, key=lambda split: split != watched))


def key_of(metric: str, config: Mapping[str, Any]) -> str:
    """A validation score's name without its split's, in any of the spellings that trainers have."""
    split = split_of(metric, validation_splits(config))
    return metric.removeprefix(f"{split}_") if split else re.sub(r"^(val/|eval_)", "", metric)
