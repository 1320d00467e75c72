"""Which code runs a checkpoint: its own, unless somebody asks for other code."""

import logging
from pathlib import Path

from keepbest.config.origins import Origin, blaming
from keepbest.errors import InputError, listing
from keepbest.recipe.relocation import relocated_code
from keepbest.recipe.source import Bundle, as_they_are_now, find_again, find_code, means_the_same, stored_copy
from keepbest.store.records import Code
from keepbest.store.runs import StoredCheckpoint

log = logging.getLogger(__name__)


def code_for(checkpoint: StoredCheckpoint, asked: str | None, origin: Origin, *, needs_data: bool = True) -> Bundle:
    """`asked` is the `recipe` key. Unless it `needs_data` as it was, a copy does without data files that are gone."""
    recorded = relocated_code(checkpoint.recipe, checkpoint.start, str(Path.cwd()))
    if asked not in (None, "stored", "current"):
        bundle = find_named(str(asked), origin)
        if recorded and (recorded.file, recorded.name) == (bundle.code.file, bundle.code.name):
            bundle = find_again(recorded.but(root=bundle.code.root)) or bundle  # With what it includes.
        return _with_todays_files(checkpoint, bundle)
    if recorded is None:
        raise InputError(
            f"{checkpoint.run} has no recipe of its own. Name one that builds its model: recipe=file.py:ClassName."
        )
    if asked == "stored" and recorded.files:
        return stored_copy(checkpoint.run.folder, recorded, checkpoint.manifest.opened, needs_data=needs_data)
    today = find_again(recorded)
    if asked != "current":
        return _own_code(checkpoint, recorded, today and as_they_are_now(today, checkpoint.manifest.opened))
    if today is None:
        raise InputError(
            f"Today's version of {recorded} cannot be read here. Leave recipe=current out to run the copy that "
            f"{checkpoint.run} keeps, or name the file: recipe=file.py:{recorded.name}."
        )
    return _with_todays_files(checkpoint, today)


def is_own_code(checkpoint: StoredCheckpoint, bundle: Bundle, *, data_too: bool = True) -> bool:
    """Whether this is the code that trained the checkpoint, with the files that it read as they were."""
    recorded = checkpoint.recipe
    edited = [path for path in _edited(checkpoint, bundle) if data_too or not checkpoint.manifest.opened[path].is_data]
    return recorded is not None and not edited and means_the_same(checkpoint.run.folder, recorded, bundle)


def find_named(spec: str, origin: Origin) -> Bundle:
    with blaming(origin):
        return find_code(spec, Path(origin.folder))


def _own_code(checkpoint: StoredCheckpoint, recorded: Code, today: Bundle | None) -> Bundle:
    """Files that only `dataset` reads are data, so they are today's."""
    run, opened = checkpoint.run, checkpoint.manifest.opened
    if today and is_own_code(checkpoint, today, data_too=False):
        bundle = today
    elif not recorded.files:
        raise InputError(
            f"{recorded} {'has changed' if today else 'is not installed'}, and {run} has no copy of it. Install the "
            f"version that it was trained with, or {'add recipe=current' if today else 'name a file with recipe='}."
        )
    else:
        bundle = stored_copy(run.folder, recorded, opened, needs_data=False)
        data = as_they_are_now(Bundle(code=recorded), [path for path, file in opened.items() if file.is_data])
        bundle = bundle.with_opened(bundle.files | data.files).but(private=(*bundle.private, *data.private))
        if today:
            what = _what_changed(checkpoint, today)
            log.warning(
                "%s has changed since %s was trained, so its own copy runs. For today's: recipe=current.", what, run
            )
        else:
            log.info("%s is not here, so the copy that %s keeps of it runs.", recorded, run)
    if edited := [path for path in _edited(checkpoint, bundle) if path in bundle.opened]:
        log.warning(
            "%s, which the recipe reads as data, has changed since %s was trained. For it as it was: recipe=stored.",
            listing(edited),
            run,
        )
    return bundle


def _with_todays_files(checkpoint: StoredCheckpoint, bundle: Bundle) -> Bundle:
    bundle, recorded = as_they_are_now(bundle, checkpoint.manifest.opened), checkpoint.recipe
    if recorded and recorded.name == bundle.code.name and not is_own_code(checkpoint, bundle):
        what = _what_changed(checkpoint, bundle)
        log.warning("%s has changed since %s was trained, and today's version runs, as asked.", what, checkpoint.run)
    return bundle


def _what_changed(checkpoint: StoredCheckpoint, bundle: Bundle) -> str:
    recorded = checkpoint.recipe
    if recorded and means_the_same(checkpoint.run.folder, recorded, bundle):
        return f"{listing(_edited(checkpoint, bundle))}, which the recipe reads,"
    return str(bundle.code)


def _edited(checkpoint: StoredCheckpoint, bundle: Bundle) -> list[str]:
    return [path for path, file in checkpoint.manifest.opened.items() if bundle.opened.get(path) != file.checksum]
