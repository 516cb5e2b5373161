"""Rows with their weights, and the buffer in which short runs of them wait to be summed."""

from dataclasses import dataclass

import numpy as np

from streampca.arrays import Array, Block, row_slice, stacked


@dataclass(frozen=True, eq=False)
class Rows:
    values: Block
    weights: Array | None
    #: The number of the first row in its source.
    first: int

    def __len__(self) -> int:
        return self.values.shape[0]

    def __getitem__(self, rows: slice) -> "Rows":
        weights = None if self.weights is None else self.weights[rows]
        return Rows(row_slice(self.values, rows), weights, self.first + rows.start)

    def copy(self) -> "Rows":
        weights = None if self.weights is None else self.weights.copy()
        return Rows(self.values.copy(), weights, self.first)

    def lasting(self, piece_rows: int) -> "Rows":
        """A block lies in its reader's buffer, which is reused unless this is the only one."""
        return self if len(self) == piece_rows else self.copy()


@dataclass(frozen=True, eq=False)
class RowBuffer:
    """Each product costs n² whatever its rows, so short runs are gathered into one block."""

    runs: tuple[Rows, ...] = ()
    rows: int = 0

    def takes(self, rows: Rows) -> bool:
        """Joining two types could round the values of one."""
        return not self.runs or self.runs[0].values.dtype == rows.values.dtype

    def plus(self, rows: Rows) -> "RowBuffer":
        return RowBuffer((*self.runs, rows.copy()), self.rows + len(rows))

    def joined(self) -> Rows:
        weights = None
        if any(run.weights is not None for run in self.runs):
            each = [np.ones(len(run)) if run.weights is None else run.weights for run in self.runs]
            weights = np.concatenate(each)
        return Rows(stacked([run.values for run in self.runs]), weights, self.runs[0].first)
