"""A restarted block Krylov method, which sees a symmetric matrix only through products."""

from dataclasses import dataclass, replace

import numpy as np

from streampca.arrays import MIB, Array
from streampca.solvers.rank import Wanted, tolerance

_FIRST_BLOCK = 32
# A component that barely stands out from the rest needs a few products to show itself.
_LEAST_STEPS = 3


@dataclass(frozen=True, eq=False)
class Search:
    """The state between two products. Vectors are rows."""

    #: Orthonormal blocks whose products are known, and the matrix projected on them.
    basis: tuple[Array, ...]
    projected: Array
    #: The block to multiply next.
    block: Array
    #: The Ritz values, largest first; their vectors, in the basis; and their residual norms.
    values: Array
    rotation: Array
    residuals: Array
    #: The size of the last block that was multiplied.
    width: int = 0
    steps: int = 0
    steps_at_width: int = 0

    @classmethod
    def start(cls, size: int, wanted: Wanted) -> "Search":
        width = min(size, block_for(wanted.fixed) if wanted.fixed else _FIRST_BLOCK)
        block = _orthonormal(np.random.default_rng(0).standard_normal((width, size)), ())
        return cls((), np.empty((0, 0)), block, np.empty(0), np.empty((0, 0)), np.empty(0))

    @property
    def is_complete(self) -> bool:
        return not len(self.block)

    @property
    def trusted(self) -> Array:
        """The leading values. A block finds no more copies of a repeated one than it has rows."""
        return self.values if self.is_complete else self.values[: self.width]

    def shortfall(self, count: int) -> float:
        """The worst estimated error of the first values, in units of the promised tolerance."""
        if self.is_complete:
            return 0.0
        if self.steps_at_width < _LEAST_STEPS:
            return np.inf
        return shortfall(self.trusted, self.residuals[: self.width], count)

    def vectors(self, count: int) -> Array:
        return _combined(self.rotation[:count], self.basis)


def block_for(count: int) -> int:
    """Spare vectors open a gap below the last one wanted, and that gap sets the speed."""
    return -(-(count + max(8, count // 4)) // 8) * 8


def projection_bytes(vectors: int) -> int:
    """The matrix projected on a basis, and what it takes to decompose it."""
    return 6 * 8 * vectors**2


def shortfall(values: Array, residuals: Array, count: int) -> float:
    """A Ritz value is off by at most its residual r, and by about r² over its gap to the rest."""
    gaps = values[:count] - (values[-1] + residuals[-1])
    own = residuals[:count]
    errors = own * (own / np.maximum(gaps, np.maximum(own, 1e-300)))
    return float((errors / np.maximum(tolerance(values[:count]), 1e-300)).max())


def advance(search: Search, image: Array, most_vectors: int) -> Search:
    """Extend the basis by the block, given its product with the matrix, which is used up."""
    search = _restarted(search, most_vectors)
    basis, width = (*search.basis, search.block), len(search.block)
    coupling = np.hstack([image @ part.T for part in basis])
    projected = np.pad(search.projected, (0, width))
    projected[-width:] = coupling
    values, rotation = np.linalg.eigh(projected, "L")
    # Laid out as a checkpoint would restore it, since a product's last bits follow the layout.
    values, rotation = values[::-1].copy(), np.ascontiguousarray(rotation[:, ::-1].T)
    image -= _combined(coupling, basis)
    # Scaled first, since the squares of a scatter's entries can leave float64's range.
    unit = max(values[0], 1e-300)
    image /= unit
    block = _next_block(image, basis, width, search.steps)
    residuals = np.linalg.norm(rotation[:, -width:] @ (image @ block.T), axis=1) * unit
    steps = search.steps + 1, search.steps_at_width + 1
    return Search(basis, projected, block, values, rotation, residuals, width, *steps)


def widened(search: Search, wanted: Wanted, most: int) -> Search | None:
    """A search with a block wide enough for a retained share; None if that passes `most`."""
    count = wanted.count(search.trusted)
    if search.is_complete or (count and block_for(count) <= len(search.block)):
        return search
    if search.steps_at_width < _LEAST_STEPS or len(search.block) < search.width:
        return search
    needed = count or wanted.at_least(search.trusted + search.residuals[: search.width])
    if needed > most:
        return None
    width = block_for(count or min(most, max(2 * search.width, 3 * needed // 2)))
    if width <= len(search.block):
        return search if count else None
    block = _next_block(search.block, search.basis, width, search.steps)
    return replace(search, block=block, steps_at_width=0)


def _next_block(directions: Array, basis: tuple[Array, ...], width: int, seed: int) -> Array:
    size = directions.shape[1]
    width = min(width, size - sum(map(len, basis)))
    # A trace of noise supplies fresh directions where the products have run out of them.
    block = np.random.default_rng([1, seed, width]).random((width, size))
    block -= 0.5
    block *= 1e-17 / np.sqrt(size)
    block[: len(directions)] += directions[:width]
    return _orthonormal(block, basis)


def _orthonormal(block: Array, basis: tuple[Array, ...]) -> Array:
    """Twice, since what is left of a nearly dependent vector is mostly rounding error."""
    for _ in range(2 if basis and len(block) else 1):
        for part in basis:
            block -= (block @ part.T) @ part
        block = np.ascontiguousarray(_q_factor(block.T).T)
    return block


def _q_factor(columns: Array) -> Array:
    """NumPy takes four copies. SciPy takes none, but its BLAS threads must wait out NumPy's."""
    if columns.nbytes < 16 * MIB:
        return np.linalg.qr(columns).Q
    from scipy.linalg import qr

    return qr(columns, overwrite_a=True, mode="economic", check_finite=False)[0]


def _restarted(search: Search, most_vectors: int) -> Search:
    """Shrink a full basis to its best Ritz vectors."""
    width = len(search.block)
    if len(search.values) + width <= max(most_vectors, 3 * width):
        return search
    count = min(len(search.values), max(width, most_vectors // 3))
    return replace(search, basis=(search.vectors(count),), projected=np.diag(search.values[:count]))


def _combined(coefficients: Array, basis: tuple[Array, ...]) -> Array:
    total, start = np.zeros((len(coefficients), basis[0].shape[1])), 0
    for part in basis:
        total += coefficients[:, start : start + len(part)] @ part
        start += len(part)
    return total
