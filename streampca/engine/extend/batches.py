"""Small batches in memory, which wait until they fill a block.

A pass for each would be slow, and a million merges would add up their rounding. Waiting is only a
short cut: a batch that could change anything but the sums takes the same pass as a large one.
"""

from dataclasses import dataclass, replace

import numpy as np

from streampca.arrays import MIB, is_sparse
from streampca.engine.execute.feed import Feed
from streampca.engine.fit import costs
from streampca.model.sums import Sums
from streampca.moments.accumulator import Method
from streampca.moments.blas import blas_threads
from streampca.moments.buffer import RowBuffer, Rows
from streampca.moments.kernel.shape import vector_bytes
from streampca.moments.missing import absent_values, left_out_of_block
from streampca.moments.moments import merge
from streampca.moments.summariser import Summariser

# Batches wait until they have this many rows and bytes, which pays for setting up their sum.
_BLOCK_ROWS, _WAITING_BYTES = 2048, 8 * MIB
# A larger batch is worth a pass on all the cores, unless it has too few rows to fill a block.
_SMALL_BYTES, _SHORT_BYTES = 4 * MIB, 64 * MIB
# Below this sum of squares, no number of batches will overflow.
_MODERATE = 1e290


@dataclass(frozen=True)
class Pending:
    """Sums, and the latest rows, which are not in them yet."""

    sums: Sums
    buffer: RowBuffer = RowBuffer()  # noqa: RUF009  (it is frozen)
    #: Those of the waiting rows that will count.
    counted: int = 0

    @property
    def rows(self) -> int:
        return self.sums.moments.rows + self.counted

    def summed(self) -> Sums:
        if not self.buffer.rows:
            return self.sums
        recipe = self.sums.recipe
        # The kernel's start is won back only by a long stream.
        is_long = self.sums.moments.rows * recipe.width >= costs.LEAST_COMPILED_VALUES / 4
        method = Method(recipe.settings.missing, compiled=is_long and vector_bytes() > 0)
        summariser = Summariser(recipe.width, method, _BLOCK_ROWS)
        with blas_threads(1):
            for rows in self.buffer.runs:
                summariser.add(rows)
            more = summariser.result()
            moments = merge(more, self.sums.moments, recipe.settings.missing, consume=True)
        return replace(self.sums, moments=moments)

    def plus(self, feed: Feed) -> "Pending | None":
        """With a batch waiting too; None if that batch needs a pass."""
        source, count = feed.source, feed.source.shape[0]
        most = _SHORT_BYTES if count < _BLOCK_ROWS else _SMALL_BYTES
        if not (source.is_in_memory and self.sums.moments.rows and source.stored_bytes <= most):
            return None
        pending = self
        with feed.explaining():
            for rows in (rows for one in feed.pieces(range(count)) for rows in one.prepared(count)):
                if (counted := self._counted(rows)) is None:
                    return None
                pending = pending if pending.buffer.takes(rows) else Pending(pending.summed())
                pending = Pending(
                    pending.sums, pending.buffer.plus(rows), pending.counted + counted
                )
        is_full = pending.buffer.rows >= max(_BLOCK_ROWS, _WAITING_BYTES / source.row_bytes)
        return (
            Pending(pending.summed())
            if is_full or len(pending.buffer.runs) >= _BLOCK_ROWS
            else pending
        )

    def _counted(self, rows: Rows) -> int | None:
        """The rows that will count; None unless they have values in just the sums' columns."""
        seen, values = self.sums.moments.seen, rows.values
        if rows.weights is not None and not rows.weights.all():
            return None
        stored = values.data if is_sparse(values) else values
        with np.errstate(over="ignore", invalid="ignore"):
            if seen.all() and (
                stored.dtype.kind != "f" or float(np.vdot(stored, stored)) < _MODERATE
            ):
                return len(rows)
        if is_sparse(values) or (np.abs(values) > np.float64(_MODERATE) ** 0.5).any():
            return None
        numbers = range(rows.first, rows.first + len(rows))
        if not (absent := absent_values(values, numbers)).compress(~seen, 1).all():
            return None
        left_out = left_out_of_block(self.sums.recipe.settings.missing, absent, seen, numbers)
        return len(rows) - int(left_out.rows.sum())
