"""Whether a reference that names nothing is waiting for a checkpoint, or is a mistake."""

import difflib
import fnmatch
import glob
import re
from collections.abc import Iterable

from keepbest.store.aliases import Alias, aliases_of
from keepbest.store.finding import Survey, experiments, is_pattern, survey
from keepbest.store.location import Location
from keepbest.store.recovery import refuse_half_copied
from keepbest.store.references import Address, Reference


def why_not_just_early(reference: Reference | Address, storage: Location, own_experiment: str) -> str | None:
    """For a reference that does not resolve. None if what it names may simply not have been saved yet."""
    if isinstance(reference, Address):
        folder = reference.run
        if folder.parent.name != "runs":
            return _doubt_about_runs(
                survey(folder.parent, glob.escape(folder.name)), Reference("", step=reference.step)
            )
        storage, experiment = folder.parent.parent.parent, folder.parent.parent.name
        reference = Reference(experiment, folder.name, "step", step=reference.step)
    parent = storage / reference.experiment / "runs"
    names = parent.folders()
    is_new = not names and reference.experiment != own_experiment
    if is_new and (typo := _misspelt(reference.experiment, [*experiments(storage), own_experiment], "experiment")):
        return typo
    if reference.alias is not None:
        if Alias(storage, reference.experiment, reference.alias).history():
            return None  # Every challenger so far was rejected.
        known = [alias.name for alias in aliases_of(storage, reference.experiment)]
        return _misspelt(reference.alias, [*known, "best", "latest", "champion"], "selector")
    if any(fnmatch.fnmatchcase(name, reference.runs) for name in names):
        return _doubt_about_runs(survey(parent, reference.runs), reference)
    if is_pattern(reference.runs):
        start = re.split(r"[*?\[]", reference.runs)[0]
        starts = (name[: len(start) + more] for name in names for more in (0, 1, -1))
        return _misspelt(start, starts, "start of a run's name") if len(start) > 3 else None
    return _misspelt(reference.runs, names, "run")


def _doubt_about_runs(there: Survey, reference: Reference) -> str | None:
    for folder in there.vacant:
        refuse_half_copied(folder, None)
    if there.unreadable:
        return there.notes[0]
    runs = there.runs
    for run in runs:
        if run.state.damaged:
            return f"{run} has damaged checkpoints."
        if reference.step is not None and (reference.step <= run.state.step or run.state.status == "finished"):
            return f"{run} is at step {run.state.step}, and will not save step {reference.step} again."
    if reference.kind != "best" or reference.step is not None:
        return None
    watched = {run.state.metric for run in runs if run.state.metric}
    saved = [found for run in runs for found in run.state.checkpoints]
    recorded = {name for found in saved for name in found.metrics}
    if reference.metric is None:
        return "No run has a metric by which to choose the best." if saved and not watched else None
    if reference.metric in watched | recorded:
        return None
    if recorded or (saved and not watched):
        return f'The checkpoints so far have no "{reference.metric}".'
    return _misspelt(reference.metric, watched, "metric")


def _misspelt(name: str, known: Iterable[str], kind: str) -> str | None:
    choices = list(known)
    meant = None if name in choices else next((other for other in choices if is_near_miss(name, other)), None)
    return meant and f'The {kind} "{name}" looks like a misspelling of "{meant}".'


def is_near_miss(name: str, other: str) -> bool:
    """A slip of the hand. Members of a series, such as stage1 and stage2 or lr-a and lr-b, are not."""
    if _joined(name) == _joined(other):
        return re.findall(r"\d+", name) == re.findall(r"\d+", other)
    words, others = (re.findall(r"[^\W\d_]+", text.lower()) for text in (name, other))
    if [word for word in words if len(word) > 1] == [word for word in others if len(word) > 1]:
        return False
    longest_changed = max(map(len, set(words) ^ set(others)), default=0)
    return _edits(_joined(name), _joined(other)) <= (2 if longest_changed >= 8 else 1)


def _joined(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _edits(first: str, second: str) -> int:
    """How many characters of the longer text have no match. difflib matches greedily, so both orders are tried."""
    matchers = (difflib.SequenceMatcher(None, a, b) for a, b in ((first, second), (second, first)))
    return max(len(first), len(second)) - max(sum(run.size for run in one.get_matching_blocks()) for one in matchers)
