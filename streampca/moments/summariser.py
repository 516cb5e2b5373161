"""Summarising rows as they come: with weights, gaps, masks, and in blocks of any size."""

from dataclasses import dataclass, replace

import numpy as np

from streampca.arrays import MIB, Array, Block, as_slice, is_sparse, stacked, steps
from streampca.moments.accumulator import Accumulator
from streampca.moments.summary import BadValue, Moments, merge, summarise_with_gaps


@dataclass(frozen=True)
class Method:
    """How rows are summarised."""

    missing: str
    #: Keep only the diagonal of the scatter.
    diagonal: bool = False
    #: Allow the float32 products that are exact, and those that round.
    exact_bytes: bool = False
    rounded: bool = False


@dataclass(frozen=True, eq=False)
class Rows:
    values: Block
    weights: Array | None
    #: The number of the first row, for messages.
    first: int

    def __len__(self) -> int:
        return self.values.shape[0]

    def copy(self) -> "Rows":
        weights = None if self.weights is None else self.weights.copy()
        return Rows(self.values.copy(), weights, self.first)

    def lasting(self, piece_rows: int) -> "Rows":
        """A block lies in its reader's buffer, which is reused unless this is the only one."""
        return self if len(self) == piece_rows else self.copy()


def joined(parts: list[Rows]) -> Rows:
    """Consecutive runs of rows, as one."""
    weights = None
    if any(part.weights is not None for part in parts):
        each = [np.ones(len(part)) if part.weights is None else part.weights for part in parts]
        weights = np.concatenate(each)
    return Rows(stacked([part.values for part in parts]), weights, parts[0].first)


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
        self._sums: Accumulator | None = None
        self._waiting: list[Rows] = []
        self._waiting_rows = 0
        if start is not None and start.gaps:
            self._total = start
        elif start is not None:
            self._begin(start)

    def add(self, rows: Rows) -> None:
        """Small blocks wait for company, since each product has a cost of n² whatever its rows."""
        if self._waiting_rows + len(rows) > self._block_rows or 4 * len(rows) >= self._block_rows:
            self._add_waiting()
        if 4 * len(rows) >= self._block_rows:
            self._add(rows)
        else:
            self._waiting.append(rows.copy())
            self._waiting_rows += len(rows)

    def result(self) -> Moments:
        self._add_waiting()
        self._end()
        return self._total

    def _add_waiting(self) -> None:
        if self._waiting_rows:
            self._add(joined(self._waiting))
        self._waiting, self._waiting_rows = [], 0

    def _begin(self, start: Moments) -> Accumulator:
        seed = self._seed if self._method.rounded else None
        self._sums = Accumulator(start, dither_seed=seed, exact_bytes=self._method.exact_bytes)
        return self._sums

    def _end(self) -> None:
        if self._sums is not None:
            self._fold(self._sums.result())
            self._sums = None

    def _fold(self, part: Moments) -> None:
        self._total = merge(part, self._total, self._method.missing, consume=bool(part.rows))

    def _sums_over(self, seen: Array) -> Accumulator:
        if self._sums is not None and np.array_equal(self._sums.seen, seen):
            return self._sums
        self._end()
        return self._begin(Moments.empty(seen, self._method.diagonal))

    def _add(self, rows: Rows) -> None:
        block, weights = rows.values, rows.weights
        numbers: range | Array = range(rows.first, rows.first + len(rows))
        if weights is not None and not weights.all():
            kept = np.flatnonzero(weights)
            block, weights, numbers = block[kept], weights[kept], rows.first + kept
        if len(numbers) and not self._add_as_before(block, weights, int(numbers[0])):
            step = max(1, 4 * MIB // block.shape[1]) if is_sparse(block) else len(numbers)
            for part in map(as_slice, steps(range(len(numbers)), step)):
                dense = block[part].toarray() if is_sparse(block) else block
                self._screen(
                    dense, None if weights is None else weights[part], np.array(numbers[part])
                )

    def _add_as_before(self, block: Block, weights: Array | None, first_row: int) -> bool:
        """Add a block if it has values in just the columns that the last one had."""
        if self._sums is None and not is_sparse(block) and np.isnan(block[:16]).any():
            return False
        guessed = self._sums is None
        sums = self._sums or self._sums_over(np.ones(block.shape[1], bool))
        if not sums.seen.all():
            if is_sparse(block) or not (np.isnan(block) != sums.seen).all():
                return False
            block = block.compress(sums.seen, 1)
        if block.shape[1] and sums.add(block, weights, first_row):
            return True
        if guessed:
            self._sums = None
        return False

    def _screen(self, block: Array, weights: Array | None, numbers: Array) -> None:
        if (infinite := np.isinf(block)).any():
            row, column = np.argwhere(infinite)[0]
            raise BadValue("infinity", int(numbers[row]), int(column))
        absent = np.isnan(block)
        counted, seen = ~np.all(absent, 1), ~np.all(absent, 0)
        self._count(empty_rows=int((~counted).sum()))
        if not counted.any():
            return
        if self._method.missing != "mean":
            seen |= self._total.seen if self._sums is None else self._sums.seen | self._total.seen
        gaps = absent & seen & counted[:, np.newaxis]
        incomplete = gaps.any(1)
        if incomplete.any() and self._method.missing == "mean":
            kept = None if weights is None else weights[counted]
            part = summarise_with_gaps(
                block if counted.all() else block[counted], kept, self._method.diagonal
            )
            self._fold(replace(part, first_row=int(numbers[counted][0])))
            return
        sums = self._sums_over(seen)
        if self._method.missing != "mean":  # Earlier rows may have just become incomplete.
            self._widen_total(seen)
        if incomplete.any() and self._method.missing == "error":
            row = incomplete.argmax()
            raise BadValue("gap", int(numbers[row]), int(gaps[row].argmax()))
        self._count(incomplete_rows=int(incomplete.sum()))
        if (counted := counted & ~incomplete).any():
            kept, first_row = (
                None if weights is None else weights[counted],
                int(numbers[counted][0]),
            )
            if not sums.add(block[counted].compress(seen, 1), kept, first_row):
                raise BadValue("overflow", first_row, None)

    def _widen_total(self, seen: Array) -> None:
        if not np.array_equal(self._total.seen, seen):
            self._fold(Moments.empty(seen, self._method.diagonal))

    def _count(self, empty_rows: int = 0, incomplete_rows: int = 0) -> None:
        self._total = replace(
            self._total,
            empty_rows=self._total.empty_rows + empty_rows,
            incomplete_rows=self._total.incomplete_rows + incomplete_rows,
        )
