"""Rows that arrive in batches, of any size."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.arrays import MIB, is_sparse
from streampca.containers.base import Tally
from streampca.engine.feed import Feed
from streampca.engine.plan import Demand, plan_fit
from streampca.engine.run import Run
from streampca.engine.tasks import row_bytes_of
from streampca.moments.blas import blas_threads
from streampca.moments.summariser import Method, Rows, Summariser, joined
from streampca.moments.summary import Moments, merge
from streampca.solvers.eigen import REPEATABLE_SIZE, solve_threads
from streampca.sources.matrix import HeldMatrix
from streampca.sources.source import Source
from streampca.sources.tables.frames import FrameMatrix
from streampca.sources.weights import weights_of
from streampca.state import State

# A larger batch is worth Dask's threads, unless it has too few rows to pay for n² sums of its own.
_SMALL_BYTES = 4 * MIB
_BLOCK_ROWS = 2048


def is_small_batch(source: Source) -> bool:
    in_memory = isinstance(source.first.matrix, HeldMatrix | FrameMatrix)
    rows = source.shape[0]
    most = _SMALL_BYTES * (16 if rows < _BLOCK_ROWS else 1)
    return in_memory and rows * row_bytes_of(source) <= most


@dataclass
class Batches:
    """A state, and the latest rows, which wait until they fill a block.

    A merge for every tiny batch would be slow, and a million of them would add up their rounding.
    """

    settled: State
    _waiting: list[Rows]
    _waiting_rows: int = 0
    #: Those of them that will count.
    _waiting_counted: int = 0

    @classmethod
    def onto(cls, state: State) -> "Batches":
        return cls(state, [])

    def copy(self) -> "Batches":
        return replace(self, _waiting=list(self._waiting))

    def state(self) -> State:
        """The state of all the rows so far. The waiting ones go on waiting."""
        return (
            replace(self.settled, moments=self._with(self._waiting))
            if self._waiting
            else self.settled
        )

    @property
    def rows(self) -> int:
        return self.settled.moments.rows + self._waiting_counted

    def add(self, run: Run, source: Source, sample_weight: Any) -> None:
        """Add a small batch. If it is refused, all stays as it was."""
        rows = source.shape[0]
        recipe = self.settled.recipe
        feed = Feed.for_fit(source, recipe, weights_of(source, sample_weight), "StreamingPCA")
        if rows and not self.settled.moments.rows:
            plan_fit(Demand(feed, recipe.settings, run.resources, extensible=True))
        with feed.explaining():
            for piece in feed.pieces(range(rows)):
                self._add_rows(joined([found.copy() for found in piece.prepared(rows, Tally())]))
        run.passes, run.rows_read = 1, rows
        run.notes["columns_set_aside"] = source.set_aside

    def _add_rows(self, rows: Rows) -> None:
        if (counted := self._sure_count(rows)) is None:
            # It may be refused, and that must happen now. Under "drop", a first batch that is
            # incomplete is no reason to refuse the later ones.
            state = self.state()
            first_row = (
                0 if state.recipe.settings.missing == "drop" and not state.ledger.entries else -1
            )
            moments = self._with([rows], replace(state.moments, first_row=first_row))
            self._settle(replace(state, moments=replace(moments, first_row=-1)))
            return
        if self._waiting and self._waiting[0].values.dtype != rows.values.dtype:
            self._settle(self.state())
        self._waiting.append(rows)
        self._waiting_rows += len(rows)
        self._waiting_counted += counted
        if self._waiting_rows >= _BLOCK_ROWS:
            self._settle(self.state())

    def _sure_count(self, rows: Rows) -> int | None:
        """How many of the rows will count; None if they might be refused, or change the columns."""
        settled, values = self.settled.moments, rows.values
        if rows.weights is not None and not rows.weights.all():
            return None
        finite = np.isfinite(values.data if is_sparse(values) else values)
        if settled.seen.all() and finite.all():
            return len(rows)
        if is_sparse(values) or not settled.rows or np.isinf(values).any():
            return None
        present, missing = finite.compress(settled.seen, 1), self.settled.recipe.settings.missing
        if finite.compress(~settled.seen, 1).any() or (missing == "error" and not present.all()):
            return None
        return int((present.any(1) if missing == "mean" else present.all(1)).sum())

    def _with(self, parts: list[Rows], start: Moments | None = None) -> Moments:
        recipe = self.settled.recipe
        summariser = Summariser(recipe.width, Method(recipe.settings.missing), block_rows=1)
        with blas_threads(solve_threads(min(recipe.width, REPEATABLE_SIZE), 1)):
            summariser.add(joined(parts))
            earlier = start or self.settled.moments
            moments = merge(summariser.result(), earlier, recipe.settings.missing, consume=True)
        return replace(moments, first_row=-1)

    def _settle(self, state: State) -> None:
        self.settled, self._waiting = state, []
        self._waiting_rows = self._waiting_counted = 0
