"""What float32 products do to the sums. docs/method.md derives these estimates."""

import numpy as np

from streampca.arrays import Array

ROUNDOFF = 2.0**-24
# The random error is taken at this many deviations. Its variance is already an upper bound.
_DEVIATIONS = 3
# A square that is near zero is more often rounded down than up. This is the mean loss of one
# addition, in units of (its last place)^1.5 over the dither, at the usual size of that place.
_BIAS = 0.03


def variance_of_runs(depth: int, squared_squares: Array) -> Array:
    """The variance of the rounding errors in a column's sum of squares, over ROUNDOFF².

    Each of a run's additions is off by up to ROUNDOFF times its partial sum, evenly, and dither
    makes those errors independent. No partial sum is larger than the run's sum of squares.
    """
    return depth / 3 * squared_squares


def bias_of_runs(depth: int, squares: Array, squared_squares: Array, dither: Array) -> Array:
    """The part of a column's error that has one sign, over ROUNDOFF."""
    # By Cauchy and Schwarz, this is at least the sum over the runs of their squares^1.5.
    powers = np.sqrt(squares) * np.sqrt(squared_squares)
    over_dither = np.divide(powers, np.abs(dither), out=np.zeros_like(powers), where=dither != 0)
    return _BIAS * depth * np.sqrt(8 * ROUNDOFF) * over_dither


def column_errors(variance: Array, bias: Array) -> Array:
    """A bound on each column's share of any component's error. Pairs of columns count twice."""
    return ROUNDOFF * (_DEVIATIONS * np.sqrt(2 * variance) + bias)


def from_format_1(squared_diagonals: Array, squares: Array) -> tuple[Array, Array]:
    """The variance and the bias that give the estimate which held for that format's products."""
    return squared_diagonals * (384 / _DEVIATIONS) ** 2 / 2, (squared_diagonals > 0) * squares / 2


def rounding_error(
    values: Array, vectors: Array, errors: Array, squares: Array, factors: Array, scaled: bool
) -> Array:
    """An estimate, from above, of the error in each component's scatter, given `column_errors`."""
    loadings = np.square(vectors)
    found = loadings @ (errors * factors**2)
    if scaled:  # The scale comes from the same diagonal, and so has its errors.
        relative = np.divide(errors, squares, out=np.zeros_like(errors), where=squares > 0)
        found = np.hypot(found, values * (loadings @ relative))
    # Among m equal variances, the errors form a random matrix whose norm grows as √m.
    reach = found * np.sqrt(len(squares))
    equals = _equal_variances(values, reach, float(squares @ factors**2), len(squares))
    return found * np.maximum(1, np.sqrt(equals) / _DEVIATIONS) + 2 * ROUNDOFF * values


def _equal_variances(values: Array, reach: Array, total: float, size: int) -> Array:
    """For each of the leading variances, how many of all may lie within its reach."""
    rising, unknown = values[::-1], size - len(values)
    low, high = values - reach, values + reach
    known = np.searchsorted(rising, high, "right") - np.searchsorted(rising, low)
    rest_is_equal = np.abs(total - values.sum() - unknown * values) <= unknown * reach
    reaches_rest = (values[-1] >= low) & (known > 1)
    return np.maximum(known, 1) + unknown * (rest_is_equal | reaches_rest)
