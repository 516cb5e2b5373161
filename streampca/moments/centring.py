"""Centring blocks on a mean that is already known, for projection and for the wide solvers."""

from dataclasses import dataclass, replace

import numpy as np

from streampca.arrays import Array, Block, is_sparse
from streampca.moments.blas import strips
from streampca.moments.missing import BadValue, left_out
from streampca.moments.moments import Moments
from streampca.moments.rows import Workspace, squared_norms, subtract, times

# A column is far from zero if its mean is more than this many standard deviations away.
_FAR_DEVIATIONS = 2


@dataclass(frozen=True, eq=False)
class Centred:
    """The centred rows `values − rest`, kept apart so that sparse values stay sparse."""

    values: Block
    rest: Array
    #: The rows that count for nothing. They are centred to zero.
    left_out: Array | None = None

    def times(self, dense: Array) -> Array:
        if is_sparse(self.values):
            from streampca.moments import sparse

            product = sparse.times(self.values, dense)
        else:
            product = times(self.values, dense)
        if self.rest.any():
            product -= self.rest @ dense
        if self.left_out is not None:
            product[self.left_out] = 0
        return product

    def squared_norms(self, weights: Array | None) -> Array:
        """Each centred row's sum of squares, with a weight for each column."""
        values, weighted_rest = self.values, self.rest if weights is None else self.rest * weights
        if is_sparse(values):
            squares = values.astype(np.float64).power(2)
            norms = squares @ (np.ones(len(self.rest)) if weights is None else weights)
        else:
            norms = squared_norms(values, weights)
        if self.rest.any():
            norms += self.rest @ weighted_rest - 2 * (values @ weighted_rest)
        return norms

    def add_transposed_times(self, dense: Array, out: Array) -> None:
        """Add the product with `dense`, which must be zero in the rows that are left out."""
        if is_sparse(self.values):
            from streampca.moments import sparse

            sparse.add_transposed_times(self.values, dense, out)
        else:
            out += self.values.T @ dense
        if self.rest.any():
            sums = dense.sum(0)
            for rows in strips(len(out)):
                out[rows] -= np.outer(self.rest[rows], sums)

    def dense(self, rows: Array | slice = slice(None)) -> Array:
        """Some centred rows, spelled out."""
        values = self.values[rows]
        values = values.toarray() if is_sparse(values) else values
        return values - self.rest if self.rest.any() or values.dtype != np.float64 else values


@dataclass(frozen=True, eq=False)
class Centring:
    #: The mean is `origin + offset`.
    origin: Array
    offset: Array
    #: The columns whose mean is large beside their spread, which sparse blocks must subtract too.
    far: Array
    missing: str

    @classmethod
    def of(cls, moments: Moments, missing: str) -> "Centring":
        return cls.on(moments.origin, moments.offset, moments.squares / moments.weight, missing)

    @classmethod
    def on(cls, origin: Array, offset: Array, variances: Array, missing: str) -> "Centring":
        return cls(origin, offset, np.square(origin) > _FAR_DEVIATIONS**2 * variances, missing)

    def in_float32(self) -> "Centring":
        """The same mean, with an origin that float32 holds. The offset takes what that lost."""
        origin = self.origin.astype(np.float32)
        return replace(self, origin=origin, offset=(self.origin - origin) + self.offset)

    def shifted(self, block: Array, work: Workspace) -> Array:
        """Dense rows less the origin, in the workspace's type, with any NaN left in them."""
        return subtract(block, self.origin, work(block.shape))

    def __call__(self, block: Block, first_row: int, work: Workspace) -> Centred:
        with np.errstate(invalid="ignore", over="ignore"):
            if is_sparse(block):
                return self._sparse(block, first_row)
            values = self.shifted(block, work)
            if np.isfinite(np.vdot(values, values)):
                return Centred(values, self.offset)
        rows, columns = np.nonzero(~np.isfinite(values))
        left_out = self._left_out(values[rows, columns], rows, columns, block.shape, first_row)
        values[rows, columns] = self.offset[columns]
        values[left_out] = self.offset
        return Centred(values, self.offset, left_out)

    def _sparse(self, block: Block, first_row: int) -> Centred:
        from streampca.moments.sparse import shift_columns

        shift = np.where(self.far, self.origin, 0)
        rest = (self.origin - shift) + self.offset
        values = shift_columns(block, shift)
        if values.dtype.kind != "f" or np.isfinite(np.vdot(values.data, values.data)):
            return Centred(values, rest)
        values = values.astype(np.float64)
        at = np.flatnonzero(~np.isfinite(values.data))
        rows, columns = np.searchsorted(values.indptr, at, "right") - 1, values.indices[at]
        left_out = self._left_out(values.data[at], rows, columns, block.shape, first_row)
        values.data[at] = rest[columns]
        return Centred(values, rest, left_out)

    def _left_out(
        self, bad: Array, rows: Array, columns: Array, shape: tuple[int, int], first_row: int
    ) -> Array:
        """The rows to leave out, given the values that are not finite and their places."""
        if len(infinite := np.flatnonzero(np.isinf(bad))):
            raise BadValue(
                "infinity", first_row + int(rows[infinite[0]]), int(columns[infinite[0]])
            )

        def first_gap(row: int) -> tuple[int, int]:
            return first_row + row, int(columns[np.searchsorted(rows, row)])

        return left_out(
            self.missing, np.bincount(rows, minlength=shape[0]), shape[1], first_gap
        ).rows
