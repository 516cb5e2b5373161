"""Summarising rows as they come: with weights, gaps and masks, and in blocks of any size."""

from dataclasses import replace

import numpy as np

from streampca.arrays import MIB, Array, Block, as_slice, is_sparse, split_range
from streampca.moments.accumulator import Accumulator, Method
from streampca.moments.buffer import RowBuffer, Rows
from streampca.moments.missing import BadValue, absent_values, left_out_of_block
from streampca.moments.moments import Moments, merge, summarise_with_gaps

# A sparse block that has gaps is made dense, this many values at a time.
_DENSE_VALUES = 4 * MIB
# A run of under this share of a block waits in the buffer.
_SHORT_RUN = 1 / 4
# A NaN in the first few rows spares the product that would have found it.
_FIRST_ROWS = 16


class Summariser:
    """Clean blocks go straight to the accumulator. Only rows that it declines are looked into."""

    def __init__(
        self,
        width: int,
        method: Method,
        block_rows: int,
        seed: int = 0,
        start: Moments | None = None,
        threads: int = 1,
    ) -> None:
        """`start`, if given, is added to in place."""
        self._method, self._block_rows, self._seed = method, block_rows, seed
        self._threads = threads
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
        self._accumulator = Accumulator(start, self._method, self._seed, self._threads)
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
        done = self._add_as_before(block, weights, int(numbers[0])) if len(numbers) else 0
        length = max(1, _DENSE_VALUES // block.shape[1]) if is_sparse(block) else len(rows)
        for run in map(as_slice, split_range(range(done, len(numbers)), length)):
            dense = block[run].toarray() if is_sparse(block) else block[run]
            self._screen(dense, None if weights is None else weights[run], np.array(numbers[run]))

    def _add_as_before(self, block: Block, weights: Array | None, first_row: int) -> int:
        """Add rows while they have values in just the columns that the last ones had."""
        is_first = self._accumulator is None
        if is_first and not is_sparse(block) and np.isnan(block[:_FIRST_ROWS]).any():
            return 0
        accumulator = self._accumulator or self._accumulator_over(np.ones(block.shape[1], bool))
        if len(accumulator.seen) > accumulator.width:
            if is_sparse(block) or not (np.isnan(block) != accumulator.seen).all():
                return 0
            block = block.compress(accumulator.seen, 1)
        done = accumulator.add(block, weights, first_row) if block.shape[1] else 0
        if is_first and not done:  # That every column has values was only a guess.
            self._accumulator = None
        return done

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
            return
        block = block if seen.all() else block.compress(seen, 1)
        if self._accumulator_over(seen).add(block, weights, first_row) < len(block):
            raise BadValue("overflow", first_row, None)
