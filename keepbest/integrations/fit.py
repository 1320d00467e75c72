"""What every callback does for its trainer: the stage, the random state, the place in the data, and whose scores."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from keepbest.checkpoint.items import LoopState
from keepbest.data.samples import Marks, overlap
from keepbest.errors import InputError
from keepbest.integrations import loaders
from keepbest.integrations.own_loop.run_writer import RunWriter
from keepbest.integrations.passes import Passes
from keepbest.integrations.scores import Scorekeeper
from keepbest.integrations.stages import Stages, record_of
from keepbest.state import rng
from keepbest.store.runs import FIT_ITEM, StoredCheckpoint

Validated = tuple[Sequence[Any], Sequence[int | None]]  # Loaders or data sets, and how many examples count of each.


class Fit:
    """One callback's. Methods that say so are called on every rank."""

    passes: Passes  # Once a fit has been resumed or begun.

    def __init__(self, run: RunWriter, framework: str, stage: int | None, test_data: Any) -> None:
        if stage is not None and (type(stage) is not int or stage < 1):
            raise InputError(f"A stage is a whole number from 1 up, not {stage!r:.40}.")
        self.run, self.stages = run, Stages.of(run)
        self.declared = self.stage = stage  # Keras's callback counts the second, where the first is not given.
        self.keeper = Scorekeeper(self.stages)
        self.saved: dict[str, Any] = {}  # The record of the checkpoint that this fit goes on from, with this rank's.
        self._framework, self._device = framework, torch.device("cpu")
        self._record: dict[str, Any] = {}
        self._training: Marks = {}
        self._fingerprints: dict[tuple[Any, ...], tuple[Validated, str | None]] = {}
        if run._scoring is not None:
            run._scoring.test_data = test_data

    @property
    def is_done(self) -> bool:
        if self.declared is None:
            raise InputError("is_done needs to know the stage. Give its number, as in KeepbestCallback(run, stage=1).")
        return self.declared < self.stages.reached()

    def resume(self, checkpoint: StoredCheckpoint) -> None:
        """As the trainer loads it."""
        record, rank = record_of(checkpoint), _rank()
        self.stages.resume(record["stage"], record["offset"])
        ranks = record.pop("ranks", ())
        self.saved = record | (ranks[rank % len(ranks)] if ranks else {})
        if rank >= len(ranks):  # It must not draw what another rank does.
            self.saved.pop("random", None)

    def open_data(self) -> None:
        """Before the trainer first reads its data."""
        self.passes = Passes(self.saved.get("passes", {}), self._refuse_lost_place)

    def begin(
        self, step: int, settings: Any, data: Sequence[Any], device: torch.device, *, data_may_change: bool = False
    ) -> None:
        """Before the first step. `settings` are those that loading a checkpoint would overwrite."""
        if not self.saved:
            self.stages.begin(step, self.stage)
        if (then := self.saved.get("settings", settings)) != settings:
            self.run._refuse_unless(
                "state",
                f"The optimizer was made with {then}, and now with {settings}, which the checkpoint would overwrite. "
                "Put that back, choose another run name, or give a new stage's callback its stage=",
                "to go on with the checkpoint's",
            )
        self._device, self._record = device, {"settings": settings}
        if self.run._writer.is_first:
            sample = loaders.sample_of(data)
            if self.saved.get("training", sample.digest) != sample.digest and not data_may_change:
                self.run._refuse_unless(
                    "data",
                    "The run was trained on other data, so going on would not be the same run. Cut the splits with a "
                    "seed, or choose another run name",
                    "to go on with this data",
                )
            self._training, self.passes.is_steady = sample.marks, sample.is_steady
            marks = np.array([mark for some in sample.marks.values() for mark in some], np.uint64)
            self._record |= {"training": sample.digest, "marks": marks.view(np.int64)}

    def watch(self, step: Callable[[], int], optimizers: Sequence[Any], last: float | None) -> None:
        """After `begin`. `step` tells the trainer's own, and `last` is the one that it expects to end at."""
        offset = self.stages.offset
        self.run._trainers_step = lambda: step() + offset
        self.run._watch.follow({f"optimizer{f'_{n}' * bool(n)}": one for n, one in enumerate(optimizers)})
        self.run._watch.total = int(last) + offset if last and 0 < last < math.inf else None

    def restore_random_state(self) -> None:
        """Once, as late as the trainer allows, since starting a fit draws random numbers."""
        if (states := self.saved.pop("random", None)) is not None:
            rng.set_states(states, self._device)

    def save(
        self,
        step: int,
        scores: Mapping[str, float],
        validated: Validated | None,
        items: Mapping[str, Any],
        epoch: int | None,
        **of_this_rank: Any,
    ) -> None:
        """On every rank. `step` is the trainer's own."""
        mine = {"random": rng.get_states(self._device), "passes": self.passes.state(), **of_this_rank}
        record = self._record | {"framework": self._framework, "stage": self.stages.number}
        record |= {"offset": self.stages.offset, "ranks": _gathered(mine)}
        data = self._fingerprint(validated) if scores and validated else None
        self.run._save(step + self.stages.offset, {**items, FIT_ITEM: LoopState(**record)}, scores, epoch, data)

    def _fingerprint(self, validated: Validated) -> str | None:
        writer, resumed = self.run._writer, self.run._writer.resumed
        if not writer.is_first or self.run._fingerprint is not None:
            return None
        if resumed and {saved.data for saved in resumed.run.state.checkpoints if saved.metrics} == {None}:
            return None  # The run's earlier scores have no fingerprint, and must stay candidates for its best.
        if (key := (*map(id, validated[0]), *validated[1])) not in self._fingerprints:
            found, marks = loaders.fingerprint(*validated)
            self._fingerprints = dict([*self._fingerprints.items()][-3:]) | {key: (validated, found)}
            writer.note(overlap=overlap(self._training, marks))
        return self._fingerprints[key][1]

    def _refuse_lost_place(self) -> None:
        self.run._refuse_unless(
            "state",
            "The checkpoint is from the middle of an epoch, and the loader does not give that epoch's batches again. "
            "Its batch size or the number of ranks has changed, or it shuffles by a state of its own",
            "to go on, and train on some of this epoch's examples twice",
        )


def settings_of(optimizers: Iterable[Any]) -> list[dict[str, Any]]:
    """What each was made with. Neither schedulers nor loading a state change its defaults."""
    return [{key: value for key, value in one.defaults.items() if type(value) is float} for one in optimizers]


def _rank() -> int:
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


def _gathered(mine: dict[str, Any]) -> list[Any]:
    found = [mine] * (torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1)
    if len(found) > 1:
        torch.distributed.all_gather_object(found, mine)
    return found
