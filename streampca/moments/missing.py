"""The one policy for values that are not numbers.

Infinity is an error. A row or a column with no value at all is left out. Any other NaN is a gap,
and `missing` says what becomes of it: an error, its row dropped, or its column's mean.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from streampca.arrays import Array


class BadValue(Exception):
    """A value that may not be counted. The caller knows the file and the names, and says so.

    Its row is None if it came in an earlier run.
    """

    def __init__(self, kind: str, row: int | None, column: int | None) -> None:
        super().__init__(kind, row, column)
        self.kind, self.row, self.column = kind, row, column


class LeftOut(NamedTuple):
    """Masks of the rows that have no value, and of those that are dropped for a gap."""

    empty: Array
    incomplete: Array

    @property
    def rows(self) -> Array:
        return self.empty | self.incomplete


def absent_values(block: Array, row_numbers: Sequence[int] | Array, first_column: int = 0) -> Array:
    """Where a dense block has NaN."""
    if (infinite := np.isinf(block)).any():
        row, column = np.argwhere(infinite)[0]
        raise BadValue("infinity", int(row_numbers[row]), first_column + int(column))
    return np.isnan(block)


def left_out(
    missing: str, absent: Array, width: int, first_gap: Callable[[int], tuple[int, int]]
) -> LeftOut:
    """The rows that do not count, given how many of `width` values each lacks.

    `first_gap` gives the row's number and the column of the first gap in one of them.
    """
    empty = absent == width
    has_gap = (absent > 0) & ~empty
    if missing == "error" and has_gap.any():
        raise BadValue("gap", *first_gap(int(has_gap.argmax())))
    return LeftOut(empty, has_gap & (missing == "drop"))


def left_out_of_block(
    missing: str, absent: Array, columns: Array, row_numbers: Sequence[int] | Array
) -> LeftOut:
    """The same, from a mask of absent values. Only the `columns` that have any value count."""
    gaps = absent & columns

    def first_gap(row: int) -> tuple[int, int]:
        return int(row_numbers[row]), int(gaps[row].argmax())

    return left_out(missing, gaps.sum(1), int(columns.sum()), first_gap)
