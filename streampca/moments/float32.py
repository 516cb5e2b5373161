"""Products in float32, which take half the time, for the blocks where they can be trusted."""

from dataclasses import dataclass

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


@dataclass(frozen=True)
class Product:
    """With w = block − shift: the column sums of w, and the lower triangle of wᵀw."""

    shift: Array
    sums: Array
    matrix: Array
    #: The block's term of `Moments.rounding`.
    rounding: Array | float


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

    def _multiply(self, block: Array, shift: Array) -> tuple[Array, Array, Array]:
        shifted = subtract(block, shift, self._work(block.shape))
        sums = column_sums(shifted)
        syrk(shifted, self._matrix, keep=0)
        return shifted, sums, self._matrix.diagonal().astype(np.float64)

    def _exact(self, block: Array) -> Product | None:
        """Whole numbers multiply without rounding while every partial sum is below 2²⁴."""
        shift = np.rint(block[scattered_rows(len(block), 64)].mean(0, dtype=np.float32))
        _, sums, squares = self._multiply(block, shift)
        return Product(shift, sums, self._matrix, 0.0) if squares.max() < 2**24 else None

    def _dithered(self, block: Array) -> Product | None:
        """A random shift of each column keeps the rounding errors of one block from recurring."""
        if self._centre is None:
            sample = block[scattered_rows(len(block), 128)].astype(np.float64)
            self._centre = sample[0] + (sample - sample[0]).mean(0)
            self._variance = np.fmax(self._variance, np.square(sample - self._centre).mean(0))
        variance, count = self._variance, len(block)
        dither = np.sqrt(variance) * (self._random.random(len(variance)) - 0.5)
        shift = (self._centre + dither).astype(np.float32)
        shifted, sums, squares = self._multiply(block, shift)
        drift = sums / count
        found = np.fmax(squares / count - drift * drift, 0)
        # Beside an outlier, small squares are rounded away, and always downwards.
        expected = (squares <= variance * (_SURPRISE * count)).all()
        if not (expected and _cannot_underflow(variance, shifted)):
            learnt = np.where(variance > 0, np.fmin(found, _SURPRISE * variance), found)
            self._centre, self._variance = None, np.nan_to_num(learnt, posinf=0)
            return None
        self._centre, self._variance = shift + drift, 0.75 * variance + 0.25 * found
        return Product(shift, sums, self._matrix, squares * squares)


def _cannot_underflow(variance: Array, shifted: Array) -> bool:
    if variance.min() > _LEAST_VARIANCE:
        return True
    return not shifted.compress(variance <= _LEAST_VARIANCE, 1).any()


def rounding_error(
    values: Array, vectors: Array, rounding: Array, squares: Array, factors: Array, scaled: bool
) -> Array:
    """An estimate, from above, of what float32 products did to each component's scatter.

    Errors of different blocks are independent, and add as squares. Within a block they can all
    point one way, for up to 256 roundings. The last term is what bias remains.
    """
    loadings, spread = np.square(vectors), np.sqrt(rounding)
    random = loadings @ (spread * factors**2)
    if scaled:  # The scale comes from the same diagonal, and so has its errors.
        relative = np.divide(spread, squares, out=np.zeros_like(spread), where=squares > 0)
        random = np.hypot(random, values * np.linalg.norm(loadings * relative, axis=1))
    return ROUNDOFF * (256 * random + 4 * values + loadings @ (squares * factors**2) / 2)
