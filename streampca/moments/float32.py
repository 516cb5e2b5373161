"""Products in float32, which take half the time, for the blocks where they can be trusted."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streampca.arrays import Array, aligned_empty
from streampca.moments.blas import syrk
from streampca.moments.rows import Workspace, column_sums, scattered_rows, subtract

ROUNDOFF = 2.0**-24
#: Sums of squared bytes stay below 2²⁴ over this many rows.
EXACT_ROWS = 1024
# How far a block's squares may pass what its dither was sized for.
_SURPRISE = 8
# Below this variance, the squares of small values underflow.
_LEAST_VARIANCE = 1e-24


class Groups(NamedTuple):
    """Sets of rows that share a shift: the shifts, the shifted sums and the weights."""

    shifts: Array
    sums: Array
    weights: Array


@dataclass(frozen=True)
class Product:
    groups: Groups
    #: The lower triangle of wᵀw, for the shifted block w.
    matrix: Array
    #: The block's term of `Moments.rounding`.
    rounding: Array | float


def group_count(rows: int) -> int:
    """How many shifts take turns in a block. More of them cost more, and round better."""
    return 2 ** min(6, (rows // 1000).bit_length())


class Float32Products:
    """Multiplies blocks in float32, and declines those that should be done in float64."""

    def __init__(self, width: int, seed: int) -> None:
        self._work = Workspace(np.float32)
        self._matrix = aligned_empty((width, width), np.float32)
        self._matrix[...] = 0
        self._random = np.random.default_rng(seed)
        self._centre: Array | None = None
        self._variance = np.zeros(width)
        self._patience = 4.0

    def __call__(self, block: Array) -> Product | None:
        # Data that keeps failing is not worth multiplying twice.
        if self._patience <= 0:
            return None
        product = self._exact(block) if block.dtype.itemsize == 1 else self._dithered(block)
        self._patience += 0.25 if product else -1
        return product

    def _multiply(self, block: Array, shifts: Array) -> tuple[Array, Groups, Array]:
        shifted, period = subtract(block, shifts, self._work(block.shape)), len(shifts)
        counts = (len(block) - 1 - np.arange(period)) // period + 1.0
        groups = Groups(shifts, column_sums(shifted, period), counts)
        syrk(shifted, self._matrix, keep=0)
        return shifted, groups, self._matrix.diagonal().astype(np.float64)

    def _exact(self, block: Array) -> Product | None:
        """Whole numbers multiply without rounding while every partial sum is below 2²⁴."""
        sample = block[scattered_rows(len(block), 64)]
        shift = np.rint(sample.mean(0, dtype=np.float32, keepdims=True))
        _, groups, squares = self._multiply(block, shift)
        return Product(groups, self._matrix, 0.0) if squares.max() < 2**24 else None

    def _dithered(self, block: Array) -> Product | None:
        """Random shifts keep the rounding errors of one group of rows from recurring in another."""
        if self._centre is None:
            sample = block[scattered_rows(len(block), 128)].astype(np.float64)
            self._centre = sample[0] + (sample - sample[0]).mean(0)
            self._variance = np.fmax(self._variance, np.square(sample - self._centre).mean(0))
        variance, count, period = self._variance, len(block), group_count(len(block))
        dither = np.sqrt(variance) * (self._random.random((period, len(variance))) - 0.5)
        shifted, groups, squares = self._multiply(block, (self._centre + dither).astype(np.float32))
        centre = (groups.weights @ groups.shifts + groups.sums.sum(0)) / count
        drift_squares = np.einsum("ij,ij->j", groups.sums, groups.sums) * period / count
        found = np.fmax(squares - drift_squares, 0) / count
        # Beside an outlier, small squares are rounded away, and always downwards.
        expected = (squares <= variance * (_SURPRISE * count)).all()
        if not (expected and _cannot_underflow(variance, shifted)):
            learnt = np.where(variance > 0, np.fmin(found, _SURPRISE * variance), found)
            self._centre, self._variance = None, np.nan_to_num(learnt, posinf=0)
            return None
        self._centre, self._variance = centre, 0.75 * variance + 0.25 * found
        return Product(groups, self._matrix, squares * squares / period)


def _cannot_underflow(variance: Array, shifted: Array) -> bool:
    if variance.min() > _LEAST_VARIANCE:
        return True
    return not shifted.compress(variance <= _LEAST_VARIANCE, 1).any()


def rounding_error(
    values: Array, vectors: Array, rounding: Array, squares: Array, factors: Array, scaled: bool
) -> Array:
    """An estimate, from above, of what float32 products did to each component's scatter.

    Errors of different groups are independent, and add as squares. Within a group they can all
    point one way, over the few hundred terms that BLAS adds in a row. The rest is the bias.
    """
    loadings, spread = np.square(vectors), np.sqrt(rounding)
    random = loadings @ (spread * factors**2)
    if scaled:  # The scale comes from the same diagonal, and so has its errors.
        relative = np.divide(spread, squares, out=np.zeros_like(spread), where=squares > 0)
        random = np.hypot(random, values * np.linalg.norm(loadings * relative, axis=1))
    return ROUNDOFF * (384 * random + 4 * values + loadings @ (squares * factors**2) / 2)
