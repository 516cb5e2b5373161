"""The running sums of complete rows: the inner loop of a fit."""

from dataclasses import replace

import numpy as np

from streampca.arrays import MIB, Array, Block, is_sparse
from streampca.moments.blas import add_lower
from streampca.moments.float32 import EXACT_ROWS, Float32Products, Groups
from streampca.moments.moments import Moments, add_squares, pooled_mean
from streampca.moments.rows import Workspace, column_sums, scattered_rows, subtract

#: Above this share of non-zero values, the dense product is the faster.
DENSE_FILL = 0.18


class Accumulator:
    """Adds blocks to a summary, in that summary's own memory.

    Each block is multiplied about a shift near its own mean, so that nothing large cancels.
    The corrections for those shifts are rank-one terms, and are applied many at a time.
    """

    def __init__(self, start: Moments, *, dither_seed: int | None, exact_bytes: bool) -> None:
        """Float32 products are used for bytes if `exact_bytes`, and else only given a seed."""
        self._settled = start
        self._rounding = start.rounding.copy()
        self._groups: list[Groups] = []
        self._unsettled = 0
        self._rows = start.rows
        self._work = Workspace(np.float64)
        self._seed, self._exact_bytes = dither_seed, exact_bytes
        self._narrow: Float32Products | None = None

    @property
    def seen(self) -> Array:
        return self._settled.seen

    def add(self, block: Block, weights: Array | None, first_row: int) -> bool:
        """Add a block, unless it holds NaN or infinity: then add nothing, and say so."""
        with np.errstate(invalid="ignore", over="ignore"):
            found = self._multiply(block, weights)
        if found is None:
            return False
        if not self._rows:
            self._settled = replace(self._settled, first_row=first_row)
        self._rows += block.shape[0]
        self._groups.append(found)
        self._unsettled += len(found.weights)
        width = block.shape[1]
        if self._unsettled >= min(max(256, 2**15 // width), 1 + MIB // width):
            self._settle()
        return True

    def result(self) -> Moments:
        self._settle()
        return replace(self._settled, rows=self._rows, rounding=self._rounding)

    def _multiply(self, block: Block, weights: Array | None) -> Groups | None:
        """Add the product of the shifted block."""
        scatter = self._settled.scatter
        if is_sparse(block):
            if scatter.ndim == 1 or block.nnz < DENSE_FILL * block.shape[0] * block.shape[1]:
                from streampca.moments.sparse import add_sparse_product

                return _one_group(add_sparse_product(scatter, block, weights), block, weights)
            block = block.toarray()
        if weights is None and self._suits_float32(block):
            self._narrow = self._narrow or Float32Products(len(scatter), self._seed or 0)
            if product := self._narrow(block):
                add_lower(scatter, product.matrix)
                self._rounding += product.rounding
                return product.groups
        return _one_group(self._multiply_float64(block, weights), block, weights)

    def _suits_float32(self, block: Array) -> bool:
        if self._settled.is_diagonal or len(block) < 128:
            return False
        if block.dtype.itemsize == 1:
            return self._exact_bytes and len(block) <= EXACT_ROWS
        return self._seed is not None and np.can_cast(block.dtype, np.float32)

    def _multiply_float64(self, block: Array, weights: Array | None) -> tuple[Array, Array] | None:
        work = self._work(block.shape)
        if weights is None:
            shift = typical_row(block)
            sums = column_sums(subtract(block, shift, work))[0]
        else:
            # A few rows may hold nearly all the weight, so no sample will do.
            anchor = block[weights.argmax()].astype(np.float64)
            shift = anchor + weights @ subtract(block, anchor, work) / weights.sum()
            sums = weights @ subtract(block, shift, work)
            work *= np.sqrt(weights)[:, np.newaxis]
        if not np.isfinite(sums).all():
            return None
        add_squares(self._settled.scatter, work)
        return shift, sums

    def _settle(self) -> None:
        """Move the products from their blocks' shifts to the common mean."""
        if not self._groups:
            return
        settled = self._settled
        shifts, sums, weights = map(np.concatenate, zip(*self._groups, strict=True))
        self._groups, self._unsettled = [], 0
        weights = np.append(weights, settled.weight)[:, np.newaxis]
        with np.errstate(invalid="ignore", over="ignore"):
            drifts = sums / weights[:-1]
            origin, offset, distances = pooled_mean(
                np.vstack([shifts, settled.origin]), np.vstack([drifts, settled.offset]), weights
            )
            add_squares(settled.scatter, drifts * np.sqrt(weights[:-1]), factor=-1)
            add_squares(settled.scatter, distances * np.sqrt(weights))
        self._settled = replace(settled, origin=origin, offset=offset, weight=float(weights.sum()))


def _one_group(
    found: tuple[Array, Array] | None, block: Block, weights: Array | None
) -> Groups | None:
    weight = block.shape[0] if weights is None else weights.sum()
    return found and Groups(found[0][np.newaxis], found[1][np.newaxis], np.full(1, float(weight)))


def typical_row(block: Array) -> Array:
    """Each column's median over a few rows: safe from outliers, and exact for a constant."""
    sample = block[scattered_rows(len(block), 9 if len(block) > 256 else 3)].astype(np.float64)
    if len(sample) > 3:
        sample = _median_of_three(sample[0::3], sample[1::3], sample[2::3])
    return _median_of_three(*sample) if len(sample) == 3 else sample[0]


def _median_of_three(a: Array, b: Array, c: Array) -> Array:
    return np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
