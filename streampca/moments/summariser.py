"""Summarising rows as they come: with weights, gaps and masks, and in blocks of any size."""

from dataclasses import dataclass, replace

import numpy as np

from streampca.arrays import MIB, Array, Block, as_slice, is_sparse, split_range
from streampca.moments.accumulator import Accumulator
from streampca.moments.buffer import RowBuffer, Rows
from streampca.moments.missing import BadValue, absent_values, left_out_of_block
from streampca.moments.moments import Moments, merge, summarise_with_gaps

# A sparse block that has gaps is made dense, this many values at a time.
_DENSE_VALUES = 4 * MIB
# A run of under this share of a block waits in the buffer.
_SHORT_RUN = 1 / 4
# A NaN in the first few rows spares the product that would have found it.
_FIRST_ROWS = 16


@dataclass(frozen=True)
class Method:
    """How rows are summarised."""

    missing: str
    #: Keep only the diagonal of the scatter.
    diagonal: bool = False
    #: Allow the float32 products that are exact, and those that round.
    exact_bytes: bool = False
    rounded: bool = False


class Summariser:
    """Clean blocks go straight to the accumulator. Only one that it declines is looked into."""

    def __init__(
        self,
        width: int,
        method: Method,
        block_rows: int,
        seed: int = 0,
        start: Moments | None = None,
    ) -> None:
        """`start`, if given, is added to in place."""
        self._method, self._block_rows, self._seed = method, block_rows, seed
        self._total = Moments.empty(np.zeros(width, bool), method.diagonal)
        self._accumulator: Accumulator | None = None
        self._buffer = RowBuffer()
        if start is not None and start.gaps:
            self._total = start
        elif start is not None:
            self._begin(start)

    def add(self, rows: Rows) -> None:
        is_short = len(rows) < _SHORT_RUN * self._block_rows
        fits = self._buffer.rows + len(rows) <= self._block_rows and self._buffer.takes(rows)
        if not (is_short and fits):
            self._empty_buffer()
        if is_short:
            self._buffer = self._buffer.plus(rows)
        else:
            self._add(rows)

    def result(self) -> Moments:
        self._empty_buffer()
        self._end()
        return self._total

    def _empty_buffer(self) -> None:
        if self._buffer.rows:
            self._add(self._buffer.joined())
        self._buffer = RowBuffer()

    def _begin(self, start: Moments) -> Accumulator:
        seed, exact_bytes = self._seed if self._method.rounded else None, self._method.exact_bytes
        self._accumulator = Accumulator(start, dither_seed=seed, exact_bytes=exact_bytes)
        return self._accumulator

    def _end(self) -> None:
        if self._accumulator is not None:
            self._fold(self._accumulator.result())
            self._accumulator = None

    def _fold(self, more: Moments) -> None:
        self._total = merge(more, self._total, self._method.missing, consume=bool(more.rows))

    def _accumulator_over(self, seen: Array) -> Accumulator:
        if self._accumulator is not None and np.array_equal(self._accumulator.seen, seen):
            return self._accumulator
        self._end()
        return self._begin(Moments.empty(seen, self._method.diagonal))

    def _add(self, rows: Rows) -> None:
        block, weights = rows.values, rows.weights
        numbers: range | Array = range(rows.first, rows.first + len(rows))
        if weights is not None and not weights.all():
            kept = np.flatnonzero(weights)
            block, weights, numbers = block[kept], weights[kept], rows.first + kept
        if not len(numbers) or self._add_as_before(block, weights, int(numbers[0])):
            return
        length = max(1, _DENSE_VALUES // block.shape[1]) if is_sparse(block) else len(numbers)
        for run in map(as_slice, split_range(range(len(numbers)), length)):
            dense = block[run].toarray() if is_sparse(block) else block
            self._screen(dense, None if weights is None else weights[run], np.array(numbers[run]))

    def _add_as_before(self, block: Block, weights: Array | None, first_row: int) -> bool:
        """Add a block if it has values in just the columns that the last one had."""
        is_first = self._accumulator is None
        if is_first and not is_sparse(block) and np.isnan(block[:_FIRST_ROWS]).any():
            return False
        accumulator = self._accumulator or self._accumulator_over(np.ones(block.shape[1], bool))
        if not accumulator.seen.all():
            if is_sparse(block) or not (np.isnan(block) != accumulator.seen).all():
                return False
            block = block.compress(accumulator.seen, 1)
        if block.shape[1] and accumulator.add(block, weights, first_row):
            return True
        if is_first:  # That every column has values was only a guess.
            self._accumulator = None
        return False

    def _screen(self, block: Array, weights: Array | None, numbers: Array) -> None:
        missing, absent = self._method.missing, absent_values(block, numbers)
        seen = ~np.all(absent, 0)
        if missing != "mean" and seen.any():
            seen |= self._total.seen | (self._accumulator.seen if self._accumulator else False)
            self._accumulator_over(seen)
            if not np.array_equal(self._total.seen, seen):  # Earlier rows are now incomplete.
                self._fold(Moments.empty(seen, self._method.diagonal))
        left_out = left_out_of_block(missing, absent, seen, numbers)
        self._total = replace(
            self._total,
            empty_rows=self._total.empty_rows + int(left_out.empty.sum()),
            incomplete_rows=self._total.incomplete_rows + int(left_out.incomplete.sum()),
        )
        if not (counted := ~left_out.rows).any():
            return
        block = block if counted.all() else block[counted]
        weights, first_row = None if weights is None else weights[counted], int(numbers[counted][0])
        if missing == "mean" and (absent & seen)[counted].any():
            with_gaps = summarise_with_gaps(block, weights, self._method.diagonal)
            self._fold(replace(with_gaps, first_row=first_row))
        elif not self._accumulator_over(seen).add(block.compress(seen, 1), weights, first_row):
            raise BadValue("overflow", first_row, None)
