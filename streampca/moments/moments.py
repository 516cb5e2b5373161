"""The moments of some rows, and the law by which they merge with those of others."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from streampca.arrays import Array
from streampca.moments.blas import add_lower, add_squares, mirror, strips, zero_square
from streampca.moments.missing import BadValue

#: The arrays of `Moments` that have one value for each column.
PER_COLUMN = ("origin", "offset", "rounding", "bias")


@dataclass(frozen=True, eq=False)
class Gaps:
    """What exact mean imputation needs, since the means move as rows arrive."""

    #: The weight of the rows in which both column i and column j have a value.
    pairs: Array
    #: The weighted sum of centred column i over the rows in which column j has a value.
    cross: Array


@dataclass(frozen=True, eq=False)
class Moments:
    """The weight, the mean and the centred scatter of some rows, in float64."""

    #: The columns in which any row has a value. The arrays below cover only these.
    seen: Array
    rows: int
    weight: float
    #: The mean is `origin + offset`. One float64 is too coarse at large offsets.
    origin: Array
    offset: Array
    #: Σ weight·(x − mean)ᵀ(x − mean), true in its lower triangle; or only its diagonal.
    scatter: Array
    #: For each column, what float32 products may have done to its squares: the variance of their
    #: random errors, and their bias. `rounding.py` has the units.
    rounding: Array
    bias: Array
    gaps: Gaps | None = None
    empty_rows: int = 0
    incomplete_rows: int = 0
    #: The first row counted, for messages; None if it came in an earlier run.
    first_row: int | None = None
    #: Whether a model stands on these rows, so that no later value may have them dropped.
    is_settled: bool = False

    @classmethod
    def empty(cls, seen: Array, diagonal: bool) -> "Moments":
        width = int(seen.sum())
        origin, offset, rounding, bias = np.zeros((4, width))
        return cls(
            seen,
            0,
            0.0,
            origin,
            offset,
            np.zeros(width) if diagonal else zero_square(width),
            rounding,
            bias,
        )

    @property
    def is_diagonal(self) -> bool:
        return self.scatter.ndim == 1

    @property
    def squares(self) -> Array:
        return _diagonal(self.scatter)


def merge(first: Moments, second: Moments, missing: str, *, consume: bool = False) -> Moments:
    """The moments of both sets of rows. With `consume`, `first`'s memory may be written over."""
    seen = first.seen | second.seen
    if missing != "mean":
        first, second = _complete_in(first, seen, missing), _complete_in(second, seen, missing)
    counts: dict[str, Any] = {
        "is_settled": first.is_settled or second.is_settled,
        "empty_rows": first.empty_rows + second.empty_rows,
        "incomplete_rows": first.incomplete_rows + second.incomplete_rows,
    }
    if not second.rows and first.seen.any():
        return replace(first, **counts)
    if not first.rows:
        kept = second.scatter.copy() if consume else second.scatter
        return replace(second, scatter=kept, **counts)
    if first.gaps or second.gaps or not np.array_equal(first.seen, second.seen):
        (first, first_gaps), (second, second_gaps) = _widened(first, seen), _widened(second, seen)
        merged = _merge_with_gaps((first, first_gaps), (second, second_gaps))
    else:
        merged = _merge_complete(first, second, consume)
    first_rows = first.first_row, second.first_row
    return replace(
        merged,
        rounding=first.rounding + second.rounding,
        bias=first.bias + second.bias,
        rows=first.rows + second.rows,
        weight=first.weight + second.weight,
        first_row=None if None in first_rows else min(first_rows),  # type: ignore[type-var]
        **counts,
    )


def _complete_in(moments: Moments, seen: Array, missing: str) -> Moments:
    """A value in a column that these rows lack shows every one of them to be incomplete."""
    if np.array_equal(moments.seen, seen) or not moments.seen.any():
        return moments
    if moments.rows and (missing == "error" or moments.is_settled):
        raise BadValue("gap", moments.first_row, int(np.argmax(seen & ~moments.seen)))
    return replace(
        Moments.empty(seen, moments.is_diagonal),
        empty_rows=moments.empty_rows,
        incomplete_rows=moments.incomplete_rows + moments.rows,
    )


def _merge_complete(first: Moments, second: Moments, consume: bool) -> Moments:
    weights = np.array([[first.weight], [second.weight]])
    origin, offset, distances = pooled_mean(
        np.array([first.origin, second.origin]), np.array([first.offset, second.offset]), weights
    )
    scatter = first.scatter if consume else first.scatter.copy()
    add_lower(scatter, second.scatter)
    add_squares(scatter, distances * np.sqrt(weights))
    return replace(first, origin=origin, offset=offset, scatter=scatter)


def pooled_mean(origins: Array, offsets: Array, weights: Array) -> tuple[Array, Array, Array]:
    """The two-part mean of some groups' two-part means, and each group's distance from it.

    `weights` has a row for each group, and one column or one for each column.
    """
    base = np.take_along_axis(origins, weights.argmax(0)[np.newaxis], 0)[0]
    means = (origins - base) + offsets
    # Measured from one group's mean, equal means give exactly zero: constants stay constant.
    anchor = np.take_along_axis(means, weights.argmax(0)[np.newaxis], 0)[0]
    centre = anchor + ((means - anchor) * weights).sum(0) / weights.sum(0)
    origin = base + centre
    return origin, (base - origin) + centre, means - centre


def _diagonal(matrix: Array) -> Array:
    return matrix.diagonal() if matrix.ndim == 2 else matrix


def _widened(moments: Moments, seen: Array) -> tuple[Moments, Gaps]:
    """The same rows over more columns, with their gaps spelled out."""
    inside = moments.seen[seen]

    def widen(values: Array) -> Array:
        if inside.all():
            return values
        wide = np.zeros((len(inside),) * values.ndim)
        wide[np.ix_(*[inside] * values.ndim)] = values
        return wide

    shape = moments.scatter.shape
    gaps = moments.gaps or Gaps(np.broadcast_to(moments.weight, shape), np.broadcast_to(0.0, shape))
    arrays = {name: widen(getattr(moments, name)) for name in (*PER_COLUMN, "scatter")}
    return replace(moments, seen=seen, **arrays), Gaps(widen(gaps.pairs), widen(gaps.cross))  # type: ignore[arg-type]


def _merge_with_gaps(*sides: tuple[Moments, Gaps]) -> Moments:
    (first, first_gaps), (second, second_gaps) = sides
    origin, offset, distances = pooled_mean(
        np.array([first.origin, second.origin]),
        np.array([first.offset, second.offset]),
        np.array([_diagonal(first_gaps.pairs), _diagonal(second_gaps.pairs)]),
    )
    scatter, cross = first.scatter + second.scatter, first_gaps.cross + second_gaps.cross
    for (_, gaps), distance in zip(sides, distances, strict=True):
        _move(gaps, distance, scatter, cross)
    gaps = Gaps(first_gaps.pairs + second_gaps.pairs, cross)
    return replace(first, origin=origin, offset=offset, scatter=scatter, gaps=gaps)


def _move(gaps: Gaps, distance: Array, scatter: Array, cross: Array) -> None:
    """Add what it changes to move each value by its column's distance, as each gap stays at 0."""
    if scatter.ndim == 1:
        scatter += (gaps.pairs * distance + 2 * gaps.cross) * distance
        cross += gaps.pairs * distance
        return
    for rows, columns in product(strips(len(scatter)), repeat=2):
        tile, down = (rows, columns), distance[rows, np.newaxis]
        moved = gaps.pairs[tile] * down
        cross[tile] += moved
        if columns.start <= rows.start:
            moved += gaps.cross[tile]
            scatter[tile] += moved * distance[columns] + gaps.cross[columns, rows].T * down


def summarise_with_gaps(block: Array, weights: Array | None, diagonal: bool) -> Moments:
    """The moments of a block in which each NaN stands for its column's final mean."""
    absent = np.isnan(block)
    seen = ~np.all(absent, 0)
    if not seen.all():
        block, absent = block.compress(seen, 1), absent.compress(seen, 1)
    origin = np.take_along_axis(block, absent.argmin(0)[np.newaxis], 0)[0].astype(np.float64)
    values, present = block - origin, (~absent).astype(np.float64)
    np.putmask(values, absent, 0)
    counts = np.ones(len(block)) if weights is None else weights
    offset = counts @ values / (counts @ present)
    values -= offset
    if weights is not None:
        present *= np.sqrt(weights)[:, np.newaxis]
    values *= present
    empty = Moments.empty(seen, diagonal)
    add_squares(empty.scatter, values)
    # Counts of rows are exact in float32.
    marks = present.astype(np.float32) if weights is None else present
    pairs = np.zeros(empty.scatter.shape, marks.dtype)
    add_squares(pairs, marks)
    pairs = (pairs if diagonal else mirror(pairs)).astype(np.float64, copy=False)
    gaps = Gaps(pairs, np.zeros_like(pairs) if diagonal else values.T @ present)
    total = float(counts.sum())
    return replace(empty, rows=len(block), weight=total, origin=origin, offset=offset, gaps=gaps)
