"""A stretch: consecutive rows that are multiplied about one shift, so that nothing large cancels.

In float32, each row also gets a random multiple of one vector, the dither, which is taken out again
in float64. Without it, values that recur, such as flags, would round the same way again and again.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from streampca.arrays import Array
from streampca.moments import rounding
from streampca.moments.kernel import shape as rows_of
from streampca.moments.product import Product
from streampca.moments.rows import scattered_rows

#: The most rows that one call takes, which is half of the table of noise.
MOST_ROWS = 2**16
# The dither is about half a deviation: enough to stir the low bits, and little added variance.
_DITHER_RANGE = (0.4, 0.6)
# Beside an outlier, small squares are rounded away. A run may have this many times its expected.
_SURPRISE = 32
# Outside these variances, float32's squares could underflow or overflow.
_VARIANCE_RANGE = (1e-24, 1e26)
# Values this many deviations from zero subtract their mean exactly. Others subtract it with the
# dither, so that the rounding of the difference is random too.
_FAR_DEVIATIONS = 16
# The rows that give a first mean and variance for float32, and a first shift for float64.
_SAMPLE_ROWS, _MEDIAN_ROWS = 128, 9


class Spread(NamedTuple):
    """Where the rows are expected to lie."""

    mean: Array
    variance: Array

    @classmethod
    def sampled(cls, block: Array) -> "Spread":
        sample = block[scattered_rows(len(block), _SAMPLE_ROWS)].astype(np.float64)
        mean = sample[0] + (sample - sample[0]).mean(0)  # Exact for a constant.
        return cls(mean, np.square(sample - mean).mean(0))

    @property
    def suits_float32(self) -> bool:
        least, most = _VARIANCE_RANGE
        is_moderate = (self.variance > least) & (self.variance < most)
        return bool((is_moderate | (self.variance == 0)).all())


def typical_row(block: Array, weights: Array | None = None) -> Array:
    """Each column's median over a few rows: safe from outliers, and exact for a constant."""
    if weights is None:
        picks = np.resize(scattered_rows(len(block), _MEDIAN_ROWS), _MEDIAN_ROWS)
    else:  # A few rows may hold nearly all the weight.
        totals = np.cumsum(weights)
        picks = np.searchsorted(totals, (np.arange(_MEDIAN_ROWS) + 0.5) / _MEDIAN_ROWS * totals[-1])
    sample = block[picks].astype(np.float64)
    return _median_of_three(*_median_of_three(sample[0::3], sample[1::3], sample[2::3]))


def _median_of_three(a: Array, b: Array, c: Array) -> Array:
    return np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))


@dataclass(frozen=True, eq=False)
class Closed:
    """What is left to do for a stretch whose products are in the scatter."""

    shift: Array
    #: The weighted sums of the shifted rows, and their weight.
    sums: Array
    weight: float
    #: Rows whose squares are to be added to the scatter, and taken from it, to undo the dither.
    undoing: tuple[Array, Array] | None = None


class Stretch:
    def __init__(self, product: Product, shift: Array, most_weight: float) -> None:
        """About a shift, with no dither: for float64, and for bytes, whose products are exact."""
        self.product, self.most_weight, self.weight = product, most_weight, 0.0
        self._random: np.random.Generator | None = None
        self._noise_sum = self._noise_squares = 0.0
        product.totals[...] = product.settings[...] = 0
        product.settings[rows_of.FAR], product.settings[rows_of.LIMIT] = shift, np.inf

    @classmethod
    def dithered(
        cls, product: Product, spread: Spread, most_weight: float, random: np.random.Generator
    ) -> "Stretch":
        deviation, width = np.sqrt(spread.variance), len(spread.mean)
        is_far = np.abs(spread.mean) >= _FAR_DEVIATIONS * deviation
        stretch = cls(product, np.where(is_far, spread.mean, 0), most_weight)
        sizes = random.uniform(*_DITHER_RANGE, width) * random.choice((-1, 1), width)
        product.settings[rows_of.NEAR] = np.where(is_far, 0, spread.mean)
        product.settings[rows_of.DITHER] = deviation * sizes
        product.settings[rows_of.LIMIT] = _SURPRISE * product.depth * spread.variance
        stretch._random = random
        return stretch

    def add(self, block: Array, weights: Array | None, scatter: Array) -> int:
        """Returns how many of the rows it has taken."""
        noise, running_sums, running_squares = _noise() if self._random else (_SILENCE,) * 3
        start = int(self._random.integers(MOST_ROWS)) if self._random else 0
        factors = None if weights is None else np.sqrt(weights)
        done = self.product.add_rows(block, scatter, noise[start : start + len(block)], factors)
        self.weight += done if weights is None else float(weights[:done].sum())
        if self._random:
            self._noise_sum += running_sums[start + done] - running_sums[start]
            self._noise_squares += running_squares[start + done] - running_squares[start]
        return done

    def closed(self) -> tuple[Closed, Spread]:
        far, near, dither = self.product.settings[: rows_of.LIMIT].astype(np.float64)
        sums, noise_sums, squares, _ = self.product.totals
        sums, undoing = sums + self._noise_sum * dither, None
        if self._random:
            # With h the noise's squares and g its sums, the dither d took dgᵀ + gdᵀ + h·ddᵀ away.
            root = np.sqrt(self._noise_squares)
            undoing = root * dither + noise_sums / root, noise_sums / root
            squares = squares + np.square(undoing[0]) - np.square(undoing[1])
        drift = sums / self.weight
        variance = np.fmax(squares / self.weight - np.square(drift), 0)
        return Closed(far + near, sums, self.weight, undoing), Spread(far + near + drift, variance)

    def errors(self) -> tuple[Array, Array] | None:
        """The variance and the bias that its rounding has added to each column."""
        if not self._random:
            return None
        depth, (_, _, squares, squared_squares) = self.product.depth, self.product.totals
        dither = self.product.settings[rows_of.DITHER]
        bias = rounding.bias_of_runs(depth, squares, squared_squares, dither)
        return rounding.variance_of_runs(depth, squared_squares), bias


_SILENCE = np.zeros(MOST_ROWS, np.float32)


@cache
def _noise() -> tuple[Array, Array, Array]:
    """Values from −1 to 1, with their running sums and those of their squares."""
    noise = np.random.default_rng(0).uniform(-1, 1, 2 * MOST_ROWS).astype(np.float32)
    wide = np.append(0.0, noise)
    return noise, np.cumsum(wide), np.cumsum(wide * wide)
