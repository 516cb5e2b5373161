"""The Gram matrix of centred rows, summed over blocks of columns.

A block holds all the rows of its columns, so it gives their means and scales at once. Each gap
is taken as its column's mean. Whether that is allowed is judged later, from `GramSums.gaps`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from streampca.arrays import Array, as_slice, split_range
from streampca.moments.accumulator import Method
from streampca.moments.blas import add_lower, zero_square
from streampca.moments.missing import absent_values
from streampca.moments.moments import PER_COLUMN, Moments
from streampca.moments.product import Product, depth_for
from streampca.moments.rows import Workspace, subtract
from streampca.moments.stretch import typical_row

_NO_GAP = np.iinfo(np.int64).max
# A strip of columns has about this many values, and at least this many columns.
_STRIP_VALUES, _LEAST_STRIP = 2**19, 128
_ODD_LENGTH = 16
# Below this share of a column's squares, the mean's second part changes nothing.
_NEGLIGIBLE = 1e-24


@dataclass(frozen=True, eq=False)
class GramSums:
    #: True in its lower triangle.
    matrix: Array
    #: Of the columns from `first_column` on. Its counts of rows are not yet set.
    moments: Moments
    first_column: int
    #: For each row: its gaps in the columns that have any value, and the first of those columns.
    gaps: Array
    first_gap: Array


@dataclass(frozen=True, eq=False)
class Standardiser:
    """Centres, scales and weights the blocks of one run of columns."""

    first_column: int
    weights: Array
    scaled: bool
    column_weights: Array | None

    def measure(
        self, block: Array, at: int, work: Workspace
    ) -> tuple[Array, Moments, Array | None]:
        """The block centred and row-weighted, its columns' statistics, and where its gaps are."""
        weights, seen, absent = self.weights, np.ones(block.shape[1], bool), None
        even = bool((weights == 1).all())
        origin = typical_row(block) if even else block[weights.argmax()].astype(np.float64)
        values = subtract(block, origin, work(block.shape))
        offset = weights @ values / weights.sum()
        if not np.isfinite(offset).all():
            absent = self._absent(block, at)
            seen, present = ~np.all(absent, 0), ~absent
            block, absent, present = (array.compress(seen, 1) for array in (block, absent, present))
            origin = np.take_along_axis(block, absent.argmin(0)[np.newaxis], 0)[0].astype(
                np.float64
            )
            values = subtract(block, origin, work(block.shape))
            np.putmask(values, absent, 0)
            offset = weights @ values / (weights @ present)
        self._finish(values, offset, absent)
        squares = np.einsum("ij,ij->j", values, values)
        # The origin is a row of the data, and a model must hold none.
        mean = origin + offset
        origin, offset = mean, (origin - mean) + offset
        return (
            values,
            Moments(seen, 0, 0.0, origin, offset, squares, *np.zeros((2, len(origin)))),
            absent,
        )

    def centre(self, block: Array, moments: Moments, work: Workspace) -> Array:
        """The same centred block, from statistics that are known."""
        block = block if moments.seen.all() else block.compress(moments.seen, 1)
        values = subtract(block, moments.origin, work(block.shape))
        absent = None if np.isfinite(np.vdot(values, values)) else ~np.isfinite(values)
        is_negligible = len(values) * np.square(moments.offset) <= _NEGLIGIBLE * moments.squares
        return self._finish(values, None if is_negligible.all() else moments.offset, absent)

    def factors(self, moments: Moments, at: int) -> Array | None:
        """Scaling brings a column to unit length, since the number of rows is not yet known."""
        factors = None
        if self.scaled:
            factors = 1 / np.sqrt(np.where(moments.squares > 0, moments.squares, 1))
        if self.column_weights is not None:
            own = self.column_weights[at : at + len(moments.seen)][moments.seen]
            factors = own if factors is None else factors * own
        return factors

    def _absent(self, block: Array, at: int) -> Array:
        counted = np.where((self.weights > 0)[:, np.newaxis], block, np.nan)
        return absent_values(counted, range(len(block)), self.first_column + at)

    def _finish(self, values: Array, offset: Array | None, absent: Array | None) -> Array:
        if offset is not None:
            subtract(values, offset, values)
        if absent is not None:
            np.putmask(values, absent, 0)
        if (self.weights != 1).any():
            values *= np.sqrt(self.weights)[:, np.newaxis]
        return values


@np.errstate(invalid="ignore", over="ignore")
def gram_sums(
    standardiser: Standardiser, method: Method, threads: int, blocks: Iterable[Array]
) -> GramSums:
    rows, first = len(standardiser.weights), standardiser.first_column
    matrix, gaps, first_gap = zero_square(rows), np.zeros(rows, np.int64), np.full(rows, _NO_GAP)
    real, depth = np.float32 if method.rounded else np.float64, depth_for(rows, method.compiled)
    product = Product(rows, real, depth, method.compiled, threads)
    work, operand, measured, at = Workspace(np.float64), Workspace(real), [], 0
    for block in blocks:
        # Rows of an odd length keep the kernel's reads down a column from thrashing the cache.
        standardised, filled = operand((rows, block.shape[1] | _ODD_LENGTH)), 0
        for strip in _strips_of(block):
            values, moments, absent = standardiser.measure(strip, at, work)
            if absent is not None and absent.size:
                gaps += absent.sum(1)
                columns = first + at + np.flatnonzero(moments.seen)[absent.argmax(1)]
                first_gap = np.minimum(first_gap, np.where(absent.any(1), columns, _NO_GAP))
            if (factors := standardiser.factors(moments, at)) is not None:
                values *= factors
            standardised[:, filled : filled + values.shape[1]] = values
            measured.append(moments)
            at, filled = at + strip.shape[1], filled + values.shape[1]
        if not product.add_columns(standardised[:, :filled], matrix):
            matrix[0, 0] = np.inf
    return GramSums(matrix, _side_by_side(measured), first, gaps, first_gap)


def _strips_of(block: Array) -> Iterator[Array]:
    """A few columns at a time, which stay in cache through the steps that standardise them."""
    step = max(_LEAST_STRIP, _STRIP_VALUES // len(block) // 16 * 16)
    return (block[:, as_slice(columns)] for columns in split_range(range(block.shape[1]), step))


def merge_sums(first: GramSums, second: GramSums, consume: bool) -> GramSums:
    left, right = sorted((first, second), key=lambda sums: sums.first_column)
    matrix = first.matrix if consume else first.matrix.copy()
    add_lower(matrix, second.matrix)
    return GramSums(
        matrix,
        _side_by_side([left.moments, right.moments]),
        left.first_column,
        first.gaps + second.gaps,
        np.minimum(first.first_gap, second.first_gap),
    )


@np.errstate(invalid="ignore", over="ignore")
def images(
    standardiser: Standardiser,
    moments: Moments,
    vectors: Array,
    with_products: bool,
    blocks: Iterable[Array],
) -> tuple[Array, Array]:
    """`vectors`·X over these columns, and if asked their share of `vectors`·X·Xᵀ."""
    found, products = np.empty((len(vectors), len(moments.origin))), np.zeros_like(vectors)
    work, at, filled = Workspace(np.float64), 0, 0
    for block in chain.from_iterable(map(_strips_of, blocks)):
        own = of_columns(moments, slice(at, at + block.shape[1]))
        values = standardiser.centre(block, own, work)
        factors = standardiser.factors(own, at)
        image = vectors @ values if factors is None else vectors @ values * factors
        found[:, filled : filled + image.shape[1]] = image
        if with_products:
            products += (image if factors is None else image * factors) @ values.T
        at, filled = at + block.shape[1], filled + image.shape[1]
    return found, products


_PER_COLUMN = (*PER_COLUMN, "scatter")


def of_columns(moments: Moments, columns: slice) -> Moments:
    """The statistics of a run of columns."""
    seen, before = moments.seen[columns], int(moments.seen[: columns.start].sum())
    inside = slice(before, before + int(seen.sum()))
    arrays: dict[str, Any] = {name: getattr(moments, name)[inside] for name in _PER_COLUMN}
    return replace(moments, seen=seen, **arrays)


def _side_by_side(parts: list[Moments]) -> Moments:
    names = ("seen", *_PER_COLUMN)
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(one, name) for one in parts]) for name in names
    }
    return replace(parts[0], **arrays)
