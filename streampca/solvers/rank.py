"""The promised accuracy, and how many components to keep."""

from dataclasses import dataclass

import numpy as np

from streampca.arrays import Array
from streampca.settings import Rank

#: A variance below this share of the largest is too near rounding error to divide by.
NUMERICAL_RANK = 3e-11
# The promise: a variance is within these shares of itself and of the largest.
_OF_ITSELF, _OF_LARGEST = 1e-6, 1e-13
# Whitening divides by variances, so small ones too must be within this share of themselves.
_OF_DIVISOR = 3e-5
# A retained share counts as reached if only rounding is missing.
_SHARE_SLACK = 1e-12


def tolerance(values: Array, whitened: bool = False) -> Array:
    """How far each of some eigenvalues, the largest first, may be from the truth."""
    allowed = _OF_ITSELF * np.abs(values) + _OF_LARGEST * values[0]
    return np.where(whitened & (values > 0), np.minimum(allowed, _OF_DIVISOR * values), allowed)


@dataclass(frozen=True)
class Wanted:
    """A request for components, with the facts that turn it into a count."""

    rank: Rank
    #: The sum of all the eigenvalues.
    total: float
    samples: float
    #: The most components that there can be.
    limit: int

    @property
    def fixed(self) -> int | None:
        """The count, if it does not depend on the eigenvalues."""
        return (
            self.limit if self.rank is None else self.rank if isinstance(self.rank, int) else None
        )

    def count(self, values: Array) -> int | None:
        """The count, given the leading eigenvalues; None if more of them are needed."""
        complete = len(values) >= self.limit
        if self.fixed is not None:
            return self.fixed if self.fixed <= len(values) else None
        if self.rank == "mle":
            return most_likely_rank(values, self.samples) if complete else None
        enough = np.cumsum(values[: self.limit]) >= self._target
        return int(enough.argmax()) + 1 if enough.any() else self.limit if complete else None

    def at_least(self, values: Array) -> int:
        """A lower bound on the count, from leading eigenvalues that do not reach it."""
        if not isinstance(self.rank, float):
            return self.fixed or self.limit
        more = (self._target - values.sum()) / max(values[-1], 1e-16 * values[0])
        return min(self.limit, len(values) + max(1, int(more)))

    @property
    def _target(self) -> float:
        return (float(self.rank or 1) - _SHARE_SLACK) * self.total


def most_likely_rank(values: Array, samples: float) -> int:
    """The rank with the highest evidence, by Minka's Laplace approximation (NIPS 2000)."""
    from scipy.special import gammaln

    size = len(values)
    if size == 1:
        return 1
    values = np.maximum(values / values[0], 1e-15)
    ranks = np.arange(1, min(size - 1, int((values > 1e-15).sum())) + 1)
    noise = np.cumsum(values[::-1])[::-1][ranks] / (size - ranks)
    halves = (size - ranks + 1) / 2
    prior = np.cumsum(gammaln(halves) - np.log(np.pi) * halves) - ranks * np.log(2)
    fit = -samples / 2 * (np.cumsum(np.log(values))[ranks - 1] + (size - ranks) * np.log(noise))
    freedom = size * ranks - ranks * (ranks + 1) / 2
    curvature = _log_curvature(values, ranks, noise) + freedom * np.log(samples)
    volume = (freedom + ranks) / 2 * np.log(2 * np.pi) - curvature / 2 - ranks / 2 * np.log(samples)
    return int(ranks[np.argmax(prior + fit + volume)])


def _log_curvature(values: Array, ranks: Array, noise: Array) -> Array:
    """For each rank, the log determinant of the Hessian, less its factor for the samples."""

    def log_sum(differences: Array) -> float:
        # Equal variances make the determinant zero; the floor keeps its logarithm a number.
        return float(np.log(np.maximum(differences, 1e-300)).sum())

    inverse, kept, found = 1 / values, 0.0, []
    for rank, level in zip(ranks, noise, strict=True):
        kept += log_sum(values[rank - 1] - values[rank:])
        kept += log_sum(inverse[rank - 1] - inverse[: rank - 1])
        found.append(kept + (len(values) - rank) * log_sum(1 / level - inverse[:rank]))
    return np.array(found)
