"""From the eigenvectors of a Gram matrix to components."""

import numpy as np

from streampca.arrays import Array, as_slice, split_range
from streampca.solvers.krylov import shortfall
from streampca.solvers.symmetric import Eigen

# A direction whose variance is below this share of the largest is only rounding error.
_NOISE = 2e-14
# Each Cholesky QR squares the error, so this many bring the overlaps down to rounding.
_MOST_QRS, _ORTHOGONAL = 3, 1e-14
# The columns that are transformed at once, which bounds the temporary.
_COLUMNS = 4096


def components_from(images: Array, count: int) -> tuple[Eigen, Array]:
    """Turn U·X, for near-eigenvectors U of X·Xᵀ, into components, in its own memory.

    Also returns the rotation of U that gives the Ritz vectors.
    """
    values, rotation = np.linalg.eigh(images @ images.T)
    values, rotation = values[::-1], rotation[:, ::-1].T
    real = values[:count] > _NOISE * values[0]
    lengths = np.sqrt(np.where(real, values[:count], np.inf))
    vectors = _transform(images, rotation[:count] / lengths[:, np.newaxis])
    # Past the data's rank, any direction that is orthogonal to the others will do.
    random = np.random.default_rng(0)
    for row in np.flatnonzero(~real):
        vectors[row] = random.standard_normal(vectors.shape[1]) / np.sqrt(vectors.shape[1])
    # Small components pick up traces of large ones. A Cholesky QR takes those out, in order.
    for _ in range(_MOST_QRS):
        overlaps = vectors @ vectors.T
        if np.abs(overlaps - np.eye(count)).max() < _ORTHOGONAL:
            break
        _transform(vectors, np.linalg.inv(np.linalg.cholesky(overlaps)))
    return Eigen(values, vectors), rotation


def _transform(rows: Array, matrix: Array) -> Array:
    """`matrix @ rows`, written over the first rows."""
    for columns in map(as_slice, split_range(range(rows.shape[1]), _COLUMNS)):
        rows[: len(matrix), columns] = matrix @ rows[:, columns]
    return rows[: len(matrix)]


def ritz_shortfall(values: Array, vectors: Array, products: Array, count: int) -> float:
    """How far Ritz pairs are from the promise, given the exact products of their vectors."""
    unit = max(values[0], 1e-300)
    residuals = np.linalg.norm((products - values[:, np.newaxis] * vectors) / unit, axis=1)
    return shortfall(values / unit, residuals, count)
