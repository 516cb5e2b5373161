"""Which columns of an update's new rows are least like the rows that the model held."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.arrays import Array
from streampca.model.recipe import Recipe
from streampca.model.sums import Sums

# Few enough to read in an alert.
_REPORTED = 5


@dataclass(frozen=True, eq=False)
class ColumnSums:
    """The moments of each column's own values. They are copies, so an update leaves them be."""

    columns: Array
    weight: Array
    origin: Array
    offset: Array
    squares: Array

    @classmethod
    def of(cls, sums: Sums) -> "ColumnSums":
        moments = sums.moments
        weight = np.full(len(moments.origin), moments.weight)
        if moments.gaps:
            weight = moments.gaps.pairs.diagonal()
        arrays = weight, moments.origin, moments.offset, moments.squares
        return cls(sums.recipe.columns(moments.seen), *(one.copy() for one in arrays))

    def only(self, columns: Array) -> "ColumnSums":
        at = np.searchsorted(self.columns, columns)
        return ColumnSums(*(one[at] for one in vars(self).values()))


def largest_shifts(before: ColumnSums, after: ColumnSums, recipe: Recipe) -> list[dict[str, Any]]:
    """The new rows' moments are what the sums have gained, so this needs no pass."""
    shared = np.intersect1d(before.columns[before.weight > 1], after.columns)
    columns = shared[after.only(shared).weight > before.only(shared).weight]
    before, after = before.only(columns), after.only(columns)
    weight = after.weight - before.weight
    moved = (after.origin - before.origin) + (after.offset - before.offset)
    distance = moved * after.weight / weight
    squares = after.squares - before.squares - distance * moved * before.weight
    # A constant column has no deviation: it gives infinity if it has moved, and NaN if not.
    with np.errstate(divide="ignore", invalid="ignore"):
        deviation = np.sqrt(before.squares / (before.weight - 1))
        means = distance / deviation
        spreads = np.where(weight > 1, np.sqrt(squares.clip(0) / (weight - 1)), np.nan) / deviation
    sizes = np.fmax(np.abs(means), np.abs(spreads - 1))
    furthest = [at for at in np.argsort(-sizes, kind="stable")[:_REPORTED] if sizes[at] > 0]
    names = recipe.features.names
    return [
        {
            "column": int(columns[at]) if names is None else str(names[columns[at]]),
            "mean_shift": _finite(means[at]),
            "spread_ratio": _finite(spreads[at]),
        }
        for at in furthest
    ]


def _finite(value: float) -> float | None:
    """JSON has no infinity or NaN."""
    return float(value) if np.isfinite(value) else None
