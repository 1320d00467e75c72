"""A torchmetrics object's score of a whole split, and of parts of it, at any number of workers.

The score always comes of plain updates with many examples at once. For intervals and slices the examples are also
dealt into lots, whose states can be merged in any combination. Those count only if together they give the score.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from keepbest.data.batches import moved
from keepbest.distributed.peers import Peers
from keepbest.errors import InputError
from keepbest.evaluation.metric_inputs import UPDATE_BYTES, Piece, joined, sorted_by_key
from keepbest.evaluation.metric_states import REFUSALS, Meter, States, Value, unchanged
from keepbest.results.columns import MOST_VALUES, Columns, groups, lots_of
from keepbest.results.intervals import FEWEST_LOTS, LOTS_OF_LISTS, LOTS_OF_SUMS
from keepbest.system.memory import give_back

Part = tuple[str, str]  # A slice's key and label.
WHOLE: Part = ("", "")

_HELD_BYTES = 16 * 2**20  # Of inputs, on each worker.
_MOST_HELD_BYTES = 2 * 2**30  # For a metric whose states cannot be merged.
_FREED_BYTES = 64 * 2**20
_BYTES_OF_LOTS, _BYTES_OF_SLICES = 128 * 2**20, 2 * 2**30

_NOT_BY_EXAMPLE = "its inputs do not have one entry for each example"
_NO_INPUTS = "eval_step updates it, and does not return its inputs"
_REMEMBERS = "it gives another score for the same inputs after a reset"
_NOT_MERGED = "its states for parts of the split do not add up to its score"


@dataclass
class _Share:
    """What one worker has of a metric."""

    held: list[Piece] = field(default_factory=list)
    total: States = field(default_factory=dict)  # Of the inputs that are no longer held.
    cells: dict[Part, dict[int, States]] = field(default_factory=dict)  # By lot.
    lots: int = 0
    obstacle: str = ""  # Why it has no cells.
    merges: bool | None = None


class Tally:
    """With `slices` of None only the score is wanted, as in validation."""

    def __init__(self, key: str, metric: Any, slices: Sequence[str] | None) -> None:
        self.meter, self._slices = Meter(key, metric), slices
        self._share, self._bytes, self._freed = _Share(merges=None if self.meter.has_states else False), 0, 0
        self._rows: dict[Part, list[np.ndarray]] = {}  # Of each held piece.
        self.score = Value(math.nan)

    @property
    def lots(self) -> int:
        return self._share.lots

    @property
    def obstacle(self) -> str:
        """Why it cannot be computed for a part of the split, if that is so."""
        return "" if self._share.obstacle == _NOT_MERGED and self._share.held else self._share.obstacle

    def add(self, piece: Piece) -> None:
        share, size = self._share, piece.bytes
        self._bytes += size
        if piece.rows is None:
            share.obstacle = _NOT_BY_EXAMPLE
        is_large = share.merges and size > UPDATE_BYTES  # Waiting for more would only cost copies.
        if is_large or (self._bytes > _HELD_BYTES and share.merges is not False):
            with unchanged([self.meter.metric]):  # Under another key, `eval_step` may be updating it.
                if self._let_go([*share.held, piece]):
                    return
        if self._bytes > _MOST_HELD_BYTES:
            raise self._unmerged()
        share.held.append(piece.copy())

    def finish(self, own: States, peers: Peers) -> None:
        """`own` is what `eval_step` has put into the metric itself. A collective."""
        share, meter = self._share, self.meter
        if any(peers.gather(bool(share.total))):
            peers.each(self._let_go_of_the_rest)
            self._gather(peers)
            self.score = meter.merged([self._share.total]).value()
        elif any(peers.gather(bool(share.held))):
            every = peers.gather([piece.to("cpu") for piece in joined(share.held)])
            share.held = held = [*map(sorted_by_key, joined(piece for some in every for piece in some))]
            del every
            total = meter.fed(part for piece in held for part in piece.parts()).states()
            self.score = meter.value()
            if any(piece.rows is None for piece in held):
                share.obstacle = _NOT_BY_EXAMPLE
            self._deal(held, total, peers)
            share.held = []
            self._gather(peers)
            self._share.held, self._share.total = held, moved(total, "cpu")
        else:
            if not any(states := peers.gather(moved(own, "cpu"))):
                raise InputError(
                    f'The metric "{meter.key}" got no data. Return its inputs from eval_step, as in '
                    f'{{"{meter.key}": (probabilities, y)}}, or keep it as an attribute and update it there.'
                )
            self.score, share.obstacle = meter.merged(states).value(), _NO_INPUTS
        # Rank 0's, since kernels may round differently, and ranks that act on the score must act alike.
        self.score = peers.share(self.score)
        if self._slices is not None and not self._share.obstacle and not peers.share(self._cells_add_up()):
            self._share.obstacle = _NOT_MERGED
            if self._share.held and not peers.share(self._starts_afresh()):
                self._share.obstacle = _REMEMBERS

    def inputs(self) -> Columns:
        """In the order of the examples' keys, if they are few enough to be held, and of one shape."""
        held = self._share.held
        return held[0].as_columns(self.meter.key) if len(held) == 1 and held[0].rows else {}

    def of(self, part: Part, lots: Collection[int] | None = None) -> Value:
        """Undefined where the metric refuses these examples, as some do a single one."""
        try:
            if self._share.obstacle:
                return self._from_inputs(part, lots)
            cells = self._share.cells[part]
            return self.meter.merged(cells[lot] for lot in (sorted(cells) if lots is None else lots)).value()
        except REFUSALS as error:
            return Value(math.nan, f"the metric refuses these examples ({error})")

    def _from_inputs(self, part: Part, lots: Collection[int] | None) -> Value:
        held = self._share.held
        if part not in self._rows:  # Every resample of a slice asks for them.
            self._rows[part] = [_rows_in(piece, part) for piece in held]
        chosen = (piece.at(self._within(piece, at, lots)) for piece, at in zip(held, self._rows[part], strict=True))
        return self.meter.fed(some for piece in chosen if piece.size for some in piece.parts()).value()

    def _within(self, piece: Piece, at: np.ndarray, lots: Collection[int] | None) -> np.ndarray:
        assert piece.rows is not None
        return at if lots is None else at[np.isin(lots_of(piece.rows, self.lots)[at], list(lots))]

    def _let_go(self, pieces: list[Piece]) -> bool:
        """Put states in the place of these inputs, if a trial shows that they can be merged."""
        share, meter, pieces = self._share, self.meter, joined(pieces)
        if share.merges is None and sum(piece.size for piece in pieces) < 2:
            return False
        total = meter.fed(part for piece in pieces for part in piece.parts()).states()
        if share.merges is None:
            halves = (meter.fed([part]).states() for piece in pieces for part in piece.parts(2))
            share.merges = self._agree(total, halves, 1e-3)
        if share.merges:
            meter.add(share.total, total)
            self._deal(pieces, total, Peers())
            self._freed += self._bytes
            share.held, self._bytes = [], 0
            if self._freed > _FREED_BYTES:
                self._freed = 0
                give_back()
        return share.merges

    def _let_go_of_the_rest(self) -> None:
        if self._share.merges is False:
            raise self._unmerged()
        self._share.merges = True  # Another worker's trial has shown it.
        if self._share.held:
            self._let_go(self._share.held)

    def _deal(self, pieces: Sequence[Piece], total: States, peers: Peers) -> None:
        """Add the pieces to the states of their lots. The `peers` have the same pieces, and share the work."""
        share = self._share
        if self._slices is None or share.obstacle == _NOT_BY_EXAMPLE:
            return
        share.lots = share.lots or self._lots_for(total)
        try:
            for lot, parts, cell in () if share.obstacle else self._cells(pieces):
                if lot % peers.size == peers.rank:
                    states = moved(self.meter.fed(cell.parts()).states(), "cpu")
                    for part in parts:
                        self.meter.add(share.cells.setdefault(part, {}).setdefault(lot, {}), states)
        except Exception:  # It has taken the same inputs all at once, so it is only so few that it cannot take.
            share.obstacle, share.cells = _NOT_MERGED, {}

    def _cells(self, pieces: Sequence[Piece]) -> Iterator[tuple[int, list[Part], Piece]]:
        """The examples that have the same lot and the same slices."""
        for piece in pieces:
            assert piece.rows is not None
            codes = [lots := lots_of(piece.rows, self.lots)]
            named: list[list[Part]] = []
            for key in (key for key in self._slices or () if (key, "note") in piece.rows):
                codes.append(np.zeros(piece.size, int))
                named.append([])
                for label, rows in groups(piece.rows[key, "note"]).items():
                    codes[-1][rows] = len(named[-1])
                    named[-1].append((key, label))
            order = np.lexsort(codes)
            for cell in np.split(order, np.flatnonzero(np.diff(np.stack(codes)[:, order]).any(0)) + 1):
                parts = [names[code[cell[0]]] for names, code in zip(named, codes[1:], strict=True)]
                yield int(lots[cell[0]]), [WHOLE, *parts], piece.at(cell)

    def _lots_for(self, total: States) -> int:
        """Each lot has a copy of every sum. Lists only add up, and merging them is slow."""
        sums = [parts[0] for place, parts in total.items() if self.meter.is_sum(place)]
        room = min(_BYTES_OF_LOTS, _BYTES_OF_SLICES // (MOST_VALUES * len(self._slices or ()) or 1))
        most = LOTS_OF_SUMS if total and len(sums) == len(total) else LOTS_OF_LISTS
        lots = min(most, room // (sum(one.nbytes for one in sums) or 1))
        return lots if lots >= FEWEST_LOTS else 1

    def _gather(self, peers: Peers) -> None:
        self._share.total = moved(self._share.total, "cpu")
        shares, self._share = peers.gather(self._share), (whole := _Share())
        whole.cells = defaultdict(dict)
        for share in shares:
            self.meter.add(whole.total, share.total)
            whole.lots, whole.obstacle = max(whole.lots, share.lots), whole.obstacle or share.obstacle
            for part, cells in share.cells.items():
                for lot, states in cells.items():
                    self.meter.add(whole.cells[part].setdefault(lot, {}), states)

    def _cells_add_up(self) -> bool:
        """Without the inputs there is no other way, so the order of ties may then make a little difference."""
        return self._agree(
            self._share.total, iter(self._share.cells[WHOLE].values()), 1e-5 if self._share.held else 1e-3
        )

    def _starts_afresh(self) -> bool:
        """Whether it can be computed from parts of its inputs, one after another."""
        self.meter.fed(self._share.held[0].parts(2)[:1])
        return bool(np.isclose(self._from_inputs(WHOLE, None).number, self.score.number, equal_nan=True))

    def _agree(self, whole: States, parts: Iterator[States], tolerance: float) -> bool:
        """Sums are compared too, since errors can cancel in a score. Both may be undefined."""
        meter = self.meter
        if not whole:
            return False
        try:
            total: States = {}
            for states in parts:
                meter.add(total, states)
            for place in filter(meter.is_sum, whole):
                if not torch.allclose(whole[place][0].double(), total[place][0].double(), tolerance, 1e-6, True):
                    return False
            ours, theirs = (meter.merged([states]).value().number for states in (total, whole))
        except Exception:
            return False
        return bool(np.isclose(ours, theirs, tolerance, 1e-7, equal_nan=True))

    def _unmerged(self) -> InputError:
        return InputError(
            f'The states of the metric "{self.meter.key}" cannot be merged, and its inputs are too many to hold. '
            "Declare each state with add_state and its dist_reduce_fx, or return smaller inputs."
        )


def _rows_in(piece: Piece, part: Part) -> np.ndarray:
    assert piece.rows is not None
    return np.arange(piece.size) if part == WHOLE else groups(piece.rows[part[0], "note"]).get(part[1], np.arange(0))
