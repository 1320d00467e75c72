"""Aliases such as "champion". Each has a journal of its own, whose entries are its decisions."""

import contextlib
import math
import re
import time
import uuid
from datetime import datetime
from typing import Any, Literal

from pydantic import model_validator

from keepbest.errors import InputError, InvalidFileError, KeepbestError, did_you_mean, listing
from keepbest.store import pins
from keepbest.store.differences import differences, in_brief
from keepbest.store.documents import Record, RelativePath
from keepbest.store.evaluations import Interval
from keepbest.store.journal import Journal
from keepbest.store.location import Location
from keepbest.store.names import check_name
from keepbest.store.records import Difference, FlowRun, Saved, as_json
from keepbest.store.runs import StoredCheckpoint, json_numbers, read_run

ROLLBACK_DEPTH = 5  # This many former holders stay pinned, so that rolling back finds them.
_DAY = 86400


class Holder(Record):
    """A checkpoint of the experiment, by its run's name, so that a copied store still works."""

    run: RelativePath
    checkpoint: Saved
    pin: str | None = None

    def __str__(self) -> str:
        return f"{self.run}@step={self.checkpoint.step}"


class Charge(Record):
    """A decision's part of the alias's yearly budget for false promotions."""

    question: str  # Asking the same one again costs nothing, since it has the same answer.
    decisions: int  # It takes one part in this many.
    left: int = 0  # How many more such parts there are.
    time: float = 0

    def counts_at(self, now: float) -> bool:
        """Whole days are counted, so that a night which starts a minute early does not meet last year's."""
        return now // _DAY - self.time // _DAY < 365


class Standing(Record):
    """The champion's scores in a decision."""

    metrics: dict[str, float]
    missed_floors: tuple[str, ...]


class Verdict(Record):
    promoted: bool
    reason: str
    metric: str | None = None
    difference: float | None = None  # The challenger's score less the champion's.
    interval: Interval | None = None
    code: str | None = None  # Which code gave the champion the score that decided.
    reading: Literal["better", "worse", "cannot tell"] | None = None  # Of a comparison with a champion.
    examples_needed: int | None = None  # To tell, if the difference is as it seems.
    worse_slices: tuple[str, ...] = ()  # As key=value.
    charge: Charge | None = None
    champion: Standing | None = None  # None where there was none, or where nothing was scored.


class Decision(Record):
    action: Literal["promote", "force", "reject", "rollback"]
    time: float
    candidate: Holder
    verdict: Verdict
    against: Holder | None = None  # Who held the alias until then.
    as_of: datetime | None = None  # Of the data that it was made on.
    rule: dict[str, Any] | None = None  # The one that it was made by.
    keeps_rule: bool = False  # The alias has that rule from now on.
    rule_change: dict[str, Difference] = {}
    evaluations: tuple[str, ...] = ()
    user: str | None = None
    flow_run: FlowRun | None = None

    @property
    def explanation(self) -> str:
        return self.verdict.reason + (f" The rule changes: {in_brief(self.rule_change)}." if self.rule_change else "")

    def to_json(self) -> dict[str, Any]:
        facts: dict[str, Any] = {
            "action": self.action,
            "time": self.time,
            "candidate": str(self.candidate),
            "user": self.user,
        }
        difference = self.verdict.difference
        finite = {"difference": difference if difference is not None and math.isfinite(difference) else None}
        charge = self.verdict.charge
        budget = {"budget": charge and {"decisions": charge.decisions, "left": charge.left}}
        facts |= self.model_dump(mode="json", include={"rule", "rule_change"}) | {"as_of": as_json(self.as_of)}
        if champion := self.verdict.champion:
            scores = {"metrics": json_numbers(champion.metrics), "missed_floors": list(champion.missed_floors)}
            facts["champion"] = {"holder": str(self.against), **scores}
        return self.verdict.model_dump(mode="json", exclude={"charge"}) | finite | facts | budget


class AliasState(Record):
    holders: tuple[Holder, ...] = ()  # The last is the present one.
    rolled_back: tuple[str, ...] = ()  # Ids that only force can promote again.
    decision: Decision | None = None
    rule: dict[str, Any] | None = None
    spent: tuple[Charge, ...] = ()  # Within the last year.

    @model_validator(mode="before")
    @classmethod
    def _with_charges_dated(cls, stored: Any) -> Any:
        """Format 2 kept charges by their examples and with no time, so they count from its last decision."""
        if not (isinstance(stored, dict) and stored.get("charged")):
            return stored
        when = (stored.get("decision") or {}).get("time", 0)
        asked = (pair for questions in stored["charged"].values() for pair in questions.items())
        return stored | {"spent": [{"question": one, "decisions": each, "time": when} for one, each in asked]}

    @property
    def current(self) -> Holder | None:
        return self.holders[-1] if self.holders else None


class AliasMovedError(KeepbestError):
    """Another promotion moved the alias first, so the comparison was with the wrong champion."""


class Alias:
    def __init__(self, storage: Location, experiment: str, name: str) -> None:
        if not _can_name_an_alias(name):
            raise InputError(
                f'"{name[:80]}" cannot name an alias. Use up to 64 letters, digits, _ and -, starting with a letter; '
                "best, latest and v1, v2... are reserved."
            )
        self.storage, self.experiment, self.name = storage, check_name(experiment, "an experiment"), name
        self.home = storage / experiment
        self.journal = Journal(self.home / "aliases" / name / "journal", AliasState)

    @classmethod
    def beside(cls, checkpoint: StoredCheckpoint, name: str) -> "Alias":
        """The alias of this name in the checkpoint's own store and experiment."""
        run = checkpoint.run
        if run.folder.parent.name != "runs":
            raise InputError(f"{run.folder} is not inside a store, so it has no experiment in which to keep an alias.")
        return cls(run.storage, run.experiment, name)

    def __str__(self) -> str:
        return f"{self.experiment}@{self.name}"

    def state(self) -> AliasState:
        try:
            entry = self.journal.newest()
        except InvalidFileError as error:
            raise InvalidFileError(f"{error} To mend the alias: keepbest repair {self.experiment}") from None
        return entry.state if entry else AliasState()

    def history(self) -> list[Decision]:
        return [entry.state.decision for entry in self.journal.entries() if entry.state.decision]

    def resolve(self) -> StoredCheckpoint:
        holder = self.state().current
        if holder is None:
            known = [alias.name for alias in aliases_of(self.storage, self.experiment) if alias.name != self.name]
            raise InputError(
                f'"{self.experiment}" in {self.storage} has no alias "{self.name}".'
                f"{did_you_mean(self.name, [*known, 'best', 'latest'])} Its aliases: {listing(known)}. "
                f'"keepbest promote {self.experiment}@best --alias {self.name}" would make it.'
            )
        return self.checkpoint_of(holder)

    def checkpoint_of(self, holder: Holder) -> StoredCheckpoint:
        run = read_run(self._run_folder(holder))
        if run is None or all(saved.id != holder.checkpoint.id for saved in run.state.kept):
            reused = " (the run of that name does not hold it)" if run else ""
            raise KeepbestError(
                f"{self} names {holder}, whose run has been removed{reused}. "
                "Promote another with --force, or the same if the run was renamed."
            )
        return StoredCheckpoint(run, holder.checkpoint)

    def decision(
        self,
        seen: AliasState,
        candidate: StoredCheckpoint,
        verdict: Verdict,
        *,
        forced: bool = False,
        rule: dict[str, Any] | None = None,
        **facts: object,
    ) -> Decision:
        """On a verdict that was reached against `seen`. It is not recorded yet."""
        action = "reject" if not verdict.promoted else "force" if forced else "promote"
        holder = Holder(run=candidate.run.name, checkpoint=candidate.saved)
        change = differences(seen.rule, rule) if seen.rule and rule else {}
        return Decision.model_validate(
            dict(action=action, time=time.time(), candidate=holder, verdict=verdict, against=seen.current, **facts)
            | {"rule": rule, "rule_change": change}
        )

    def record(self, seen: AliasState, candidate: StoredCheckpoint, decision: Decision) -> Decision:
        """Move the alias too, if the decision says so."""
        holder, verdict = decision.candidate, decision.verdict
        if verdict.promoted:  # Pinned first: an alias must never name what retention could remove.
            holder = holder.but(pin=f"alias:{self.name}:{uuid.uuid4().hex[:12]}")
            pins.pin([candidate], str(holder.pin), until=None)
        decision = decision.but(candidate=holder)
        # The same checkpoint under another run's name takes the place of the old name, which may be gone.
        same = [old for old in seen.holders if verdict.promoted and old.checkpoint.id == holder.checkpoint.id]
        renamed = [old for old in same if old.run != holder.run]
        holders = (*(old for old in seen.holders if old not in renamed), holder) if verdict.promoted else seen.holders
        try:
            self._append(seen, decision, holders[-ROLLBACK_DEPTH - 1 :])
        except AliasMovedError:
            self._unpin(holder)
            raise
        for dropped in (*holders[: -ROLLBACK_DEPTH - 1], *renamed, *(old.but(run=holder.run) for old in renamed)):
            self._unpin(dropped)
        return decision

    def roll_back(self, *, dry_run: bool = False, **facts: object) -> Decision:
        seen = self.state()
        if len(seen.holders) < 2:
            raise InputError(f"{self} has no earlier holder to go back to. Name one: keepbest promote REF --force.")
        *_, back_to, leaving = seen.holders
        self.checkpoint_of(back_to)  # Its run may be gone.
        verdict = Verdict(promoted=True, reason=f"Rolled back from {leaving}.")
        decision = Decision.model_validate(
            dict(action="rollback", time=time.time(), candidate=back_to, verdict=verdict, against=leaving, **facts)
        )
        if not dry_run:
            self._append(seen, decision, seen.holders[:-1], leaving.checkpoint.id)
            self._unpin(leaving)
        return decision

    def _append(self, seen: AliasState, decision: Decision, holders: tuple[Holder, ...], *rolled_back: str) -> None:
        def change(found: AliasState | None) -> AliasState:
            state = found or AliasState()
            if state.holders != seen.holders:
                raise AliasMovedError(f"{self} has just moved to {state.current}.")
            if decision.rule and state.rule != seen.rule:
                raise AliasMovedError(f"The rule of {self} has just changed.")
            spent = tuple(one for one in state.spent if one.counts_at(decision.time))
            if charge := decision.verdict.charge:
                if state.spent != seen.spent:
                    raise AliasMovedError(f"Another decision has just used some of the budget of {self}.")
                spent += (charge,) * all(one.question != charge.question for one in spent)
            return AliasState(
                holders=holders,
                rolled_back=(*state.rolled_back, *rolled_back),
                decision=decision,
                rule=decision.rule if decision.keeps_rule else state.rule,
                spent=spent,
            )

        # A fresh journal: one that remembers its own last entry would show `change` a stale state.
        Journal(self.journal.folder, AliasState).append(decision.action, change)

    def _unpin(self, holder: Holder) -> None:
        if holder.pin:
            with contextlib.suppress(KeepbestError):  # A pin that stays costs only space.
                pins.unpin(self._run_folder(holder), holder.pin)

    def _run_folder(self, holder: Holder) -> Location:
        return self.storage / self.experiment / "runs" / holder.run


def aliases_of(storage: Location, experiment: str) -> list[Alias]:
    names = (storage / experiment / "aliases").folders()
    return [Alias(storage, experiment, name) for name in names if _can_name_an_alias(name)]


def _can_name_an_alias(name: str) -> bool:
    reserved = re.fullmatch(r"best|latest|v\d+", name.lower())  # MLflow's registry keeps "latest" and "v1".
    return bool(re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", name)) and not reserved
