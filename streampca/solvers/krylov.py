"""A restarted block Krylov method, which sees a symmetric matrix only through products."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import xxhash

from streampca.arrays import MIB, Array
from streampca.solvers.rank import Wanted, tolerance

#: A search for a retained share starts as if for this many components.
FIRST_COUNT = 24
#: A residual below this share of the largest eigenvalue is only rounding error.
NOISE = 1e-14
# A component that barely stands out from the rest needs a few products to show itself.
_LEAST_PRODUCTS = 3
# A block is a whole number of BLAS's tiles, with at least one tile or this share to spare.
_TILE, _SPARE_SHARE = 8, 1 / 4
# In blocks: the least basis, the most that helps, and the temporaries of a step.
_LEAST_BASIS, _USEFUL_BASIS, _TEMPORARIES = 3, 6, 6
# Each step decomposes a matrix as large as the basis, which past this size is what takes the time.
_COSTLY_BASIS = 1536
# The copies of that matrix that a step holds.
_PROJECTED_COPIES = 6
# Below the rounding of a unit vector, so that it matters only where nothing else is left.
_TRACE = 1e-17
# Past this size, a block's copies cost more than a change of BLAS library does.
_LARGE_BLOCK_BYTES = 16 * MIB
# The least divisor.
_TINY = 1e-300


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
    products: int = 0
    products_at_width: int = 0

    @classmethod
    def start(cls, signature: Array, count: int | None, apart: tuple[Array, ...] = ()) -> "Search":
        """A random block, orthogonal to `apart`, seeded by a number from each column of the data.

        So the same data starts the same way, and no direction is missed for all data.
        """
        size, taken = len(signature), sum(map(len, apart))
        random = np.random.default_rng([xxhash.xxh3_64_intdigest(signature.tobytes()), taken])
        width = min(size - taken, block_for(count or FIRST_COUNT))
        block = _orthonormal(random.standard_normal((width, size)), apart)
        return cls((), np.empty((0, 0)), block, np.empty(0), np.empty((0, 0)), np.empty(0))

    @property
    def is_complete(self) -> bool:
        return not len(self.block)

    @property
    def is_warm(self) -> bool:
        return self.products_at_width >= _LEAST_PRODUCTS

    @property
    def trusted(self) -> Array:
        """The leading values. A block finds no more copies of a repeated one than it has rows."""
        return self.values if self.is_complete else self.values[: self.width]

    def shortfall(self, count: int) -> float:
        """The worst estimated error of the first values, in units of the promised tolerance."""
        if self.is_complete:
            return 0.0
        if not self.is_warm:
            return np.inf
        # A random vector has about this much of any one direction.
        overlap = self.block.shape[1] ** -0.5
        return shortfall(self.trusted, self.residuals[: self.width], count, overlap)

    def vectors(self, count: int) -> Array:
        return _combined(self.rotation[:count], self.basis)


def block_for(count: int) -> int:
    """Spare vectors open a gap below the last one wanted, and that gap sets the speed."""
    return -(-(count + max(_TILE, int(count * _SPARE_SHARE))) // _TILE) * _TILE


def basis_for(block: int) -> int:
    """The basis of a search in memory. Wide blocks keep fewer of their past."""
    return max(_LEAST_BASIS * block, min(_USEFUL_BASIS * block, _COSTLY_BASIS))


def search_bytes(size: int, count: int) -> float:
    block = block_for(count)
    basis = basis_for(block)
    return 8 * size * (basis + _TEMPORARIES * block) + projection_bytes(basis)


def most_within(size: int, room: float) -> int:
    """The most components that a search in memory has room for."""
    return bisect_right(range(1, size + 1), room, key=partial(search_bytes, size))


def projection_bytes(vectors: int) -> int:
    """The matrix projected on a basis, and what it takes to decompose it."""
    return _PROJECTED_COPIES * 8 * vectors**2


def shortfall(values: Array, residuals: Array, count: int, overlap: float = 1) -> float:
    """A Ritz value with residual r is off by about r² over its gap to the rest.

    With no gap it lies on a plateau, within r of some eigenvalue but perhaps not of the largest.
    One that is δ higher, and of which the vector has only `overlap`, adds just δ·overlap to r.
    """
    gaps = values[:count] - (values[-1] + residuals[-1])
    own = residuals[:count]
    with_gap = own * (own / np.maximum(gaps, np.maximum(own, _TINY)))
    on_plateau = np.maximum(own, (own - NOISE * values[0]) / overlap)
    errors = np.where(gaps > own, with_gap, on_plateau)
    return float((errors / np.maximum(tolerance(values[:count]), _TINY)).max())


def advance(
    search: Search, image: Array, most_vectors: int, apart: tuple[Array, ...] = ()
) -> Search:
    """Extend the basis by the block, given its product with the matrix, which is used up."""
    _take_out(image, apart)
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
    unit = max(values[0], _TINY)
    image /= unit
    block = _next_block(image, (*apart, *basis), width, search.products)
    residuals = np.linalg.norm(rotation[:, -width:] @ (image @ block.T), axis=1) * unit
    products = search.products + 1, search.products_at_width + 1
    return Search(basis, projected, block, values, rotation, residuals, width, *products)


def widened(search: Search, wanted: Wanted, most: int) -> Search | None:
    """A search with a block wide enough for a retained share; None if that passes `most`."""
    count = wanted.count(search.trusted)
    if search.is_complete or (count and block_for(count) <= len(search.block)):
        return search
    if not search.is_warm or len(search.block) < search.width:
        return search
    needed = count or wanted.at_least(search.trusted + search.residuals[: search.width])
    if needed > most:
        return None
    # Each widening starts the wait anew, so it at least doubles, and passes the bound by half.
    width = block_for(count or min(most, max(2 * search.width, needed + needed // 2)))
    if width <= len(search.block):
        return search if count else None
    block = _next_block(search.block, search.basis, width, search.products)
    return replace(search, block=block, products_at_width=0)


def _next_block(directions: Array, basis: tuple[Array, ...], width: int, seed: int) -> Array:
    size = directions.shape[1]
    width = min(width, size - sum(map(len, basis)))
    # A trace of noise supplies fresh directions where the products have run out of them.
    block = np.random.default_rng([1, seed, width]).random((width, size))
    block -= 0.5
    block *= _TRACE / np.sqrt(size)
    block[: len(directions)] += directions[:width]
    return _orthonormal(block, basis)


def _orthonormal(block: Array, basis: tuple[Array, ...]) -> Array:
    """Twice, since what is left of a nearly dependent vector is mostly rounding error."""
    for _ in range(2 if basis and len(block) else 1):
        _take_out(block, basis)
        block = np.ascontiguousarray(_q_factor(block.T).T)
    return block


def _take_out(block: Array, basis: tuple[Array, ...]) -> None:
    for part in basis:
        block -= (block @ part.T) @ part


def _q_factor(columns: Array) -> Array:
    """NumPy takes four copies. SciPy takes none, but its BLAS threads must wait out NumPy's."""
    if columns.nbytes < _LARGE_BLOCK_BYTES:
        return np.linalg.qr(columns).Q
    from scipy.linalg import qr

    return qr(columns, overwrite_a=True, mode="economic", check_finite=False)[0]


def _restarted(search: Search, most_vectors: int) -> Search:
    """Shrink a full basis to its best Ritz vectors."""
    width = len(search.block)
    if len(search.values) + width <= max(most_vectors, _LEAST_BASIS * width):
        return search
    count = min(len(search.values), max(width, most_vectors // _LEAST_BASIS))
    return replace(search, basis=(search.vectors(count),), projected=np.diag(search.values[:count]))


def _combined(coefficients: Array, basis: tuple[Array, ...]) -> Array:
    total, start = np.zeros((len(coefficients), basis[0].shape[1])), 0
    for part in basis:
        total += coefficients[:, start : start + len(part)] @ part
        start += len(part)
    return total
