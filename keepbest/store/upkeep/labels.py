"""A run's tags and note. They are in its journal, and may change while it is trained."""

import re
from collections.abc import Iterable, Mapping

from keepbest.errors import InputError
from keepbest.store.journal import RunJournal
from keepbest.store.records import RunState
from keepbest.store.recovery import refuse_half_copied
from keepbest.store.runs import StoredRun
from keepbest.system.secrets import hide, redact

_MOST_TAGS, _LONGEST_VALUE, _LONGEST_NOTE = 100, 500, 4000


def parse_tags(words: Iterable[str]) -> dict[str, str]:
    tags = {}
    for word in words:
        key, equals, value = (part.strip() for part in word.partition("="))
        if not equals or not re.fullmatch(r"\w[\w./-]{0,99}", key):
            raise InputError(
                f"{word!r:.120} is no tag. Write KEY=VALUE, with up to 100 letters, digits and _ - . / as the key."
            )
        if len(value) > _LONGEST_VALUE or not value.isprintable():
            raise InputError(
                f'The value of "{key}" must be one line of up to {_LONGEST_VALUE} characters. Use --note for more.'
            )
        tags[key] = value
    return tags


def has_tags(state: RunState, wanted: Mapping[str, str]) -> bool:
    """An empty value stands for a tag that is absent."""
    return all(state.tags.get(key, "") == value for key, value in wanted.items())


def label(run: StoredRun, tags: Mapping[str, str], note: str | None) -> StoredRun:
    """An empty value takes a tag off, and an empty note the note."""
    if note and len(note) > _LONGEST_NOTE:
        raise InputError(f"A note may have {_LONGEST_NOTE:,} characters, and this has {len(note):,}. Link to the rest.")

    if run.status != "running":
        refuse_half_copied(run.folder, run.state)
    tags, note = hide(tags, by_name=False), note and redact(note)

    def change(state: RunState | None) -> RunState:
        if state is None or state.status == "removed" or state.id != run.state.id:
            raise InputError(f"{run} has just been removed.")
        if len(merged := {key: value for key, value in {**state.tags, **tags}.items() if value}) > _MOST_TAGS:
            raise InputError(f"A run may have {_MOST_TAGS} tags. Take some off with KEY=.")
        return state.but(tags=merged, note=state.note if note is None else note)

    return StoredRun(run.folder, RunJournal(run.folder).append("tag", change))
