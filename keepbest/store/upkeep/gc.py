"""`keepbest gc`: what nothing lists any more, and under a policy, old runs."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from keepbest.errors import AccessDeniedError, InputError, KeepbestError, StoreError
from keepbest.store.backends.base import Listed
from keepbest.store.curves import last_step_of
from keepbest.store.deletion import last_entry_if_removed, remove_empty_folders
from keepbest.store.finding import each, no_such_experiment, survey
from keepbest.store.index import FOLDER as INDEX_FOLDER
from keepbest.store.index import Index
from keepbest.store.leaderboards import Preference, current, leaderboards
from keepbest.store.links import in_words, link_on_the_way, link_to_run
from keepbest.store.location import Location
from keepbest.store.media import attempt_and_step
from keepbest.store.names import check_name, is_manifest, is_of_a_run, is_temporary
from keepbest.store.pool import Pool, not_needed
from keepbest.store.pruning import Pruner
from keepbest.store.ranking import cost
from keepbest.store.recovery import Sparing, ahead_of_journal, as_found, is_half_copied, mended
from keepbest.store.resolution import preference_among, without_deleted
from keepbest.store.runs import StoredCheckpoint, StoredRun, read_run
from keepbest.store.upkeep.idle import DAY, ChangedError, change_idle, is_live, present_time, silence_of
from keepbest.store.upkeep.plan import Kind, Removal, RemovalPlan, freed
from keepbest.store.upkeep.protection import Protection
from keepbest.store.upkeep.rm import add_runs, half_removed
from keepbest.system.home import home

ABANDONED_SECONDS = DAY  # After which a file that somebody might still be working on is taken for a leftover.
_HOME_SECONDS = 30 * DAY
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": DAY, "w": 7 * DAY}


@dataclass(frozen=True)
class Policy:
    """Which runs are old. With both limits, a run must be past both."""

    older_than: float | None = None
    keep_runs: int | None = None

    @classmethod
    def parse(cls, older_than: str | None, keep_runs: int | None) -> "Policy":
        age = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", (older_than or "").strip())
        if older_than is not None and not age:
            raise InputError(f'"{older_than[:60]}" is no age. Give a number and s, m, h, d or w, as in 30d or 12h.')
        if keep_runs is not None and keep_runs < 1:
            raise InputError(f"Keep at least 1 run, not {keep_runs}. \"keepbest rm 'EXPERIMENT/*'\" removes them all.")
        return cls(float(age[1]) * _UNITS[age[2]] if age else None, keep_runs)

    def old(self, runs: Sequence[StoredRun], now: float) -> list[StoredRun]:
        """Only runs with checkpoints count as kept, so that a month of failures does not push the good ones out."""
        if self.older_than is None and self.keep_runs is None:
            return []
        started = sorted((run.state.created for run in runs if run.state.checkpoints), reverse=True)
        first_kept = math.inf if self.keep_runs is None else min(started[: self.keep_runs], default=-math.inf)
        oldest = math.inf if self.older_than is None else now - self.older_than
        return [run for run in runs if run.state.created < first_kept and _last_used(run) < oldest]


def plan_collection(storage: Location, experiment: str | None, policy: Policy) -> RemovalPlan:
    names = [check_name(experiment, "an experiment")] if experiment is not None else storage.folders()
    names = [name for name in names if name != "lost+found" and {"runs", "shared"} & set((storage / name).folders())]
    if experiment and not names:
        raise no_such_experiment(storage, experiment)
    plan, now = RemovalPlan(), present_time(storage) if names else math.nan
    protection = Protection(storage, now)
    for name in names:
        try:
            _add_experiment(plan, storage / name, policy, protection, now)
        except KeepbestError as error:
            if experiment or type(error) is StoreError:
                raise
            plan.kept[name] = str(error).rstrip(".")
    if names and not experiment:
        _add_files(
            plan,
            "leftovers of lost flows",
            storage,
            [file for file in _at_the_top(storage) if _is_abandoned(file, now)],
        )
    _add_uploads(plan, storage, names, now)
    _add_from_home(plan, "logs", "logs", r"\d{8}-\d{6}-\d+\.log")
    _add_from_home(plan, INDEX_FOLDER, "leftovers", r"[0-9a-f]{32}(\.\w{8})?")
    return plan


def _at_the_top(storage: Location) -> Iterator[Listed]:
    """Probes, and the leases of jobs on clusters."""
    names = storage.names(hidden=True)
    if any(map(is_temporary, names)):  # Seldom, and only a listing of everything tells a file's age.
        yield from (file for file in storage.files() if file.path.startswith(".") and is_temporary(file.path))
    if ".jobs" in names:
        yield from (file._replace(path=f".jobs/{file.path}") for file in (storage / ".jobs").files())


def _add_experiment(plan: RemovalPlan, folder: Location, policy: Policy, protection: Protection, now: float) -> None:
    if link := link_on_the_way(folder.parent, f"{folder.name}/runs"):
        plan.kept[folder.name] = f"{in_words(link)}, and nothing is removed through a link"
        return
    files = defaultdict[str, list[Listed]](list)  # Listed before the journals are read, which may then say more.
    for file in (folder / "runs").files():
        name, _, path = file.path.partition("/")
        files[name].append(file._replace(path=path))
    pool, index = Pool(folder), Index(folder / "runs")
    tidy = index.still_tidy(files)
    shared, found = pool.paths(), survey(folder / "runs", index=index)
    plan.kept |= {f"{folder.name}/{run.name}": str(error).rstrip(".") for run, error in found.unreadable.items()}
    own = [run for run in found.runs if not link_to_run(run.folder)]  # A linked run takes no place of those kept.
    old = policy.old(own, now)
    wanted = _most_wanted(found.runs, now) if old else {}
    plan.kept |= {str(run): wanted[run.folder] for run in old if run.folder in wanted}
    manifests = {run.name: [file.path for file in files[run.name] if is_manifest(file.path)] for run in own}
    ahead = [run for run in own if ahead_of_journal(manifests[run.name], run.state) and not is_live(run, now)]
    plan.kept |= {str(run): f"it has checkpoints that its journal does not reach. {_advice(run)}" for run in ahead}
    going = {run.folder for run in add_runs(plan, [run for run in old if str(run) not in plan.kept], protection)}

    staying = [run for run in own if run.folder not in going]
    tidied = each(
        folder, lambda run: _leftovers_of(run, files[run.name], shared, now, index, run.name in tidy), staying
    )
    index.save()
    plan.removals += filter(None, tidied)
    for run in (run for run in staying if str(run) not in plan.kept):
        plan.kept |= _strays_of(run, manifests[run.name], now)
    for vacant in (vacant for vacant in found.vacant if not link_to_run(vacant)):
        if last_entry_if_removed(vacant):
            plan.removals.append(half_removed(vacant))
        elif is_half_copied(vacant):
            plan.kept[f"{folder.name}/{vacant.name}"] = (
                "it has checkpoints and no journal. Unless it is still being copied, "
                f'"keepbest repair {folder.name}/{vacant.name}" makes a run of it'
            )
        elif all(_is_abandoned(file, now) for file in files[vacant.name]):
            ours = [file for file in files[vacant.name] if is_of_a_run(file.path)]
            _add_files(plan, f"leftovers in {folder.name}/{vacant.name}", vacant, ours)
    plan.add_shared(pool, not_needed(shared, (run.state for run in staying)), going)
    outside = [
        file._replace(path=f"{top}/{file.path}")
        for top in ("aliases", "ranking", "shared")
        for file in (folder / top).files()
    ]
    _add_files(
        plan,
        f"leftovers in {folder.name}",
        folder,
        [f for f in outside if is_temporary(f.path) and _is_abandoned(f, now)],
    )


def _most_wanted(runs: list[StoredRun], now: float) -> dict[Location, str]:
    """A policy never changes what the experiment's references name, and takes nothing that may still be at work."""
    asleep = [run for run in runs if silence_of(run, now) < ABANDONED_SECONDS]
    sweeps = {run.state.trial.sweep for run in asleep if run.state.trial}
    wanted = {run.folder: "its sweep is running" for run in runs if run.state.trial and run.state.trial.sweep in sweeps}
    wanted |= {run.folder: "it is being trained, or was less than a day ago" for run in asleep}
    preference = preference_among(runs)
    present = without_deleted(list(map(mended, runs)), preference)[0]
    boards = leaderboards(present)
    if chosen := current(boards, preference):
        if len(boards) > 1:
            wanted[chosen[1].folder] = "it makes its leaderboard the current one"
        bests = {chosen[0].entries(present)[0].run.folder: f"it holds {runs[0].experiment}@best"}
    else:
        why = f'it is the best of its leaderboard, and none is current. See "keepbest rank {runs[0].experiment}"'
        bests = {board.entries(board.runs)[0].run.folder: why for board in boards}
    latest = max((found for run in present if (found := run.latest)), key=lambda found: found.saved.time, default=None)
    spare = {
        whole.run.folder: f"it holds the {name} checkpoint of {whole.run.experiment} that is whole"
        for name, order in _candidates(runs, asleep, preference)
        if (whole := next(filter(StoredCheckpoint.is_whole, order), None))
    }
    return wanted | spare | ({latest.run.folder: f"it holds {latest.run.experiment}@latest"} if latest else {}) | bests


def _candidates(
    runs: list[StoredRun], asleep: list[StoredRun], preference: Preference | None
) -> Iterator[tuple[str, list[StoredCheckpoint]]]:
    """In a copy, what a reference names may never have arrived, and what has arrived may be a stray."""
    drafts = each(runs[0].folder, lambda run: as_found(run, with_strays=run not in asleep), runs)
    every = sorted((found for run in drafts for found in run.checkpoints), key=lambda found: found.saved.time)
    yield "latest", every[::-1]
    boards = leaderboards(drafts)
    for board in [found[0]] if (found := current(boards, preference)) else boards:
        rivals = [(one.saved.metrics.get(board.metric, math.nan), one) for one in every if one.saved.data in board.data]
        costs = [(cost(score, board.mode), one) for score, one in rivals if math.isfinite(score)]
        yield "best", [one for _, one in sorted(costs, key=lambda pair: pair[0])]


def _strays_of(run: StoredRun, manifests: list[str], now: float) -> dict[str, str]:
    """Why they stay, by their names."""
    if set(manifests) <= {saved.manifest for saved in run.state.kept} or is_live(run, now):
        return {}
    why = f"it is whole, and no listed checkpoint can take its place. {_advice(run)}"
    return {f"{run}@step={saved.step}": why for saved in Sparing(run.folder).strays(run.state)}


def _advice(run: StoredRun) -> str:
    return f'"keepbest repair {run}" lists what is whole'


def _leftovers_of(
    run: StoredRun, files: list[Listed], shared: set[str], now: float, index: Index, is_tidy: bool
) -> Removal | None:
    state, pruner, paths = run.state, Pruner(run.folder), {file.path for file in files}
    # A lost run may be a laptop that sleeps, and would be stopped by this.
    if silence_of(run, now) < ABANDONED_SECONDS or ahead_of_journal(list(filter(is_manifest, paths)), state):
        return None
    try:
        unlisted = set() if is_tidy else pruner.leftovers(paths, state, state.attempt)
        unused = set() if is_tidy else pruner.unneeded(set(state.borrowed), state)
    except KeepbestError as error:
        if isinstance(error, StoreError):
            raise
        return None  # It has been taken up again, and has pruned.
    # Whether a stray must stay also depends on the pool's files, which are not in this listing.
    if not (is_tidy or unlisted or unused or set(filter(is_manifest, paths)) - {one.manifest for one in state.kept}):
        index.note_tidy(run.name, files)
    if state.status == "running":  # Its last attempt may have written to the pool, and never committed.
        unused |= shared - set(state.borrowed) - not_needed(shared, [state])
    unlisted |= {file.path for file in files if _is_abandoned(file, now) and _is_loose(file.path, paths, run)}
    unlisted |= _superseded_media(run, paths - unlisted)
    if not (unlisted or unused):
        return None

    def clear() -> None:
        newest = read_run(run.folder)
        if newest is None or newest.state.owner != state.owner:
            raise ChangedError("it has just been taken up again, or removed")
        after = change_idle(newest, "fence", lambda state: state).state if state.status == "running" else newest.state
        pruner.delete(pruner.unneeded(unlisted, after))
        remove_empty_folders(run.folder, sorted(unlisted))
        pruner.give_back(after)
        Pool.of_run(run.folder).release(unused)

    return Removal(f"leftovers in {run}", "leftovers", freed(file for file in files if file.path in unlisted), clear)


def _superseded_media(run: StoredRun, paths: set[str]) -> set[str]:
    """They stay while a damaged or stray checkpoint does, since listing that again would make them count again."""
    if set(filter(is_manifest, paths)) - {saved.manifest for saved in run.state.checkpoints}:
        return set()
    logged = ((path, found) for path in paths if (found := attempt_and_step(path)))
    return {path for path, (attempt, step) in logged if step > last_step_of(attempt, run.state)}


def _is_loose(path: str, paths: set[str], run: StoredRun) -> bool:
    """A temporary file, an ended owner's heartbeat, or part of an evaluation that was never listed."""
    folder = path.rpartition("/")[0]
    is_unfinished = path.startswith("evaluations/") and f"{folder}/evaluation.json" not in paths
    is_owners = run.state.status == "running" and run.state.owner.token in path
    return is_temporary(path) or (is_of_a_run(path) and (is_unfinished or (folder == "heartbeats" and not is_owners)))


def _add_files(plan: RemovalPlan, what: str, folder: Location, files: list[Listed]) -> None:
    files = [file for file in files if not link_on_the_way(folder, file.path.rpartition("/")[0])]

    def clear() -> None:
        if read_run(folder):
            raise ChangedError("a run has just taken the name")
        each(folder, lambda file: (folder / file.path).delete(), files)
        remove_empty_folders(folder, [file.path for file in files])

    if files:
        plan.removals.append(Removal(what, "leftovers", freed(files), clear))


def _add_uploads(plan: RemovalPlan, storage: Location, experiments: list[str], now: float) -> None:
    try:
        uploads = storage.unfinished_uploads() if experiments else []
    except AccessDeniedError:
        plan.kept["unfinished uploads"] = "listing them takes the permission s3:ListBucketMultipartUploads"
        return
    for upload in uploads:
        found = re.fullmatch(r"([^/]+)/(?:runs/[^/]+/)?(.+)", upload.path)
        if found and found[1] in experiments and is_of_a_run(found[2]) and _is_abandoned(upload, now):
            abort = functools.partial((storage / upload.path).abort_upload, str(upload.identity))
            plan.removals.append(Removal(f"an unfinished upload of {upload.path}", "uploads", upload.size, abort))


def _add_from_home(plan: RemovalPlan, name: str, kind: Kind, pattern: str) -> None:
    folder = Location(str(home() / name))
    files = [file for file in folder.files() if re.fullmatch(pattern, file.path)]
    now = present_time(folder) if files else math.nan
    if old := [file for file in files if file.modified < now - _HOME_SECONDS]:
        clear = functools.partial(each, folder, lambda file: (folder / file.path).delete(), old)
        plan.removals.append(Removal(f"{kind} in {folder} from over 30 days ago", kind, freed(old), clear))


def _is_abandoned(file: Listed, now: float) -> bool:
    return file.modified < now - ABANDONED_SECONDS


def _last_used(run: StoredRun) -> float:
    state = run.state
    return state.ended or max(state.created, state.owner.since, *(saved.time for saved in state.checkpoints[-1:]))
