"""A symmetric matrix that is read from its lower triangle, and never written to."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from streampca.arrays import Array
from streampca.moments.blas import strips

# Below this size, starting threads takes longer than the work that they would share.
_LEAST_SHARED_SIZE = 1024


@dataclass(frozen=True, eq=False)
class Eigen:
    #: The leading eigenvalues that are known, largest first: at least one for each vector.
    values: Array
    #: Orthonormal rows.
    vectors: Array
    #: Whether each value is accurate beside the columns that it comes from, however small.
    is_graded: bool = False


@dataclass(frozen=True, eq=False)
class Symmetric:
    """The matrix `factors·lower·factors`."""

    lower: Array
    factors: Array
    #: The threads that share its strips. The strips are fixed, so any count gives the same bytes.
    threads: int = 1

    def __len__(self) -> int:
        return len(self.lower)

    def share(self, work: Callable[[slice], None], parts: Iterable[slice]) -> None:
        if self.threads == 1 or len(self) < _LEAST_SHARED_SIZE:
            for part in parts:
                work(part)
        else:
            with ThreadPoolExecutor(self.threads) as pool:
                list(pool.map(work, parts))

    def times(self, rows: Array) -> Array:
        """`rows @ matrix`."""
        scaled, image = rows * self.factors, np.empty_like(rows)

        def fill(own: slice) -> None:
            corner = self.lower[own, own].copy()
            total = scaled[:, own] @ np.where(np.tri(len(corner), dtype=bool), corner, corner.T)
            total += scaled[:, : own.start] @ self.lower[own, : own.start].T
            total += scaled[:, own.stop :] @ self.lower[own.stop :, own]
            np.multiply(total, self.factors[own], out=image[:, own])

        self.share(fill, strips(len(self)))
        return image

    def for_lapack(self) -> Array:
        """A copy in Fortran's order, of which the upper triangle is true."""
        copy = np.zeros(self.lower.shape)

        def fill(rows: slice) -> None:
            left = slice(rows.stop)
            np.multiply(self.lower[rows, left], self.factors[left], out=copy[rows, left])
            copy[rows, left] *= self.factors[rows, np.newaxis]

        self.share(fill, strips(len(self)))
        return copy.T
