"""The solved result: components, and all that it takes to use them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xxhash

from streampca.arrays import Array
from streampca.errors import InputError, SettingsError, listing, require
from streampca.model.recipe import Recipe
from streampca.moments.moments import Moments
from streampca.settings import Rank
from streampca.solvers.rank import NUMERICAL_RANK, Wanted
from streampca.solvers.symmetric import Eigen

# Weights that sum to about 1 are shares, and the divisor would be no more than their rounding.
_LEAST_WEIGHT = 1.1
# Sums of squares below this have lost digits to underflow, as have those of values below its root.
_LEAST_SQUARES = 1e-290
# Entries of a component that are this close count as equal when its sign is chosen.
_SIGN_TIE = 1e-6


@dataclass(frozen=True)
class Drift:
    """How an update moved the components."""

    cosines: Sequence[float]
    largest_angle_degrees: float


@dataclass(frozen=True)
class Facts:
    """How a model was made."""

    solver: str
    #: "float32" if any of the products were rounded to it, else "float64".
    precision: str
    rows: int
    weight: float
    empty_rows: int
    incomplete_rows: int
    #: Of the columns as they were decomposed: scaled and weighted.
    total_variance: float
    #: Whether each variance is accurate beside its own columns, and not only beside the largest.
    is_graded: bool = False


@dataclass(frozen=True, eq=False)
class Model:
    """Every array is as wide as the input. A column that is left out has mean 0 and scale 1."""

    recipe: Recipe
    facts: Facts
    mean: Array
    var: Array
    #: The standard deviation if asked for, over the feature weight.
    scale: Array
    used: Array
    components: Array
    #: The variances of the components, and of as many further ones as are known.
    spectrum: Array
    #: Shared by the models that differ only in k.
    id: str = ""
    drift: Drift | None = None
    #: What rounding took from `mean`: their sum is the exact mean. Zeros unless it is given.
    mean_remainder: Array = field(default_factory=lambda: np.empty(0))

    def __post_init__(self) -> None:
        if not len(self.mean_remainder):
            object.__setattr__(self, "mean_remainder", np.zeros_like(self.mean))

    @property
    def count(self) -> int:
        return len(self.components)

    @property
    def variances(self) -> Array:
        return self.spectrum[: self.count]

    @property
    def shares(self) -> Array:
        return self.variances / self.facts.total_variance

    @property
    def is_resolved(self) -> Array:
        """Which components have a variance that stands clear of its rounding error."""
        sizes = self.variances[0]
        if self.facts.is_graded:
            # The variance that each would have if none of its columns cancelled another.
            uncancelled = np.square(np.abs(self.components) @ (np.sqrt(self.var) / self.scale))
            sizes = np.minimum(sizes, uncancelled)
        return self.variances > NUMERICAL_RANK * sizes

    @property
    def limit(self) -> int:
        return most_components(self.facts.rows, self.facts.weight, int(self.used.sum()))

    @property
    def noise_variance(self) -> float:
        """The mean variance of the components that were not kept."""
        if self.count >= self.limit:
            return 0.0
        if len(self.spectrum) >= self.limit:
            return float(self.spectrum[self.count : self.limit].mean())
        return max(0.0, self.facts.total_variance - self.variances.sum()) / (
            self.limit - self.count
        )

    def wanting(self, rank: Rank) -> Wanted:
        wanted = Wanted(rank, self.facts.total_variance, self.facts.weight, self.limit)
        check_rank(rank, self.limit, self.facts.weight, int(self.used.sum()))
        return wanted

    def truncated(self, rank: Rank) -> "Model | None":
        """The model with another k, or None if it does not hold that many components."""
        vouched = self.variances if self.facts.precision == "float32" else self.spectrum
        count = self.wanting(rank).count(vouched)
        if count is None or count > self.count:
            return None
        return replace(self, recipe=self.recipe.asking(rank), components=self.components[:count])

    def treating_gaps(self, missing: str | None) -> "Model":
        """With another rule for the gaps in rows that it projects."""
        if missing in (None, self.recipe.settings.missing):
            return self
        settings = replace(self.recipe.settings, missing=str(missing))
        return replace(self, recipe=replace(self.recipe, settings=settings))

    def following(self, earlier: "Model") -> "Model":
        """With the signs of an earlier model, and a record of how far it has moved from it."""
        count = min(self.count, earlier.count)
        overlaps = self.components[:count] @ earlier.components[:count].T
        components = self.components.copy()
        components[:count] *= np.where(overlaps.diagonal() < 0, -1, 1)[:, np.newaxis]
        least = np.linalg.svd(overlaps, compute_uv=False).min().clip(0, 1)
        cosines = np.abs(overlaps.diagonal()).clip(0, 1).tolist()
        drift = Drift(cosines, float(np.degrees(np.arccos(least))))
        return _identified(replace(self, components=components, drift=drift))

    def summary(self) -> dict[str, Any]:
        facts, features = self.facts, self.recipe.features
        constant = np.flatnonzero(self.used & (self.var == 0))
        spread = self.var / np.square(self.scale)
        return {
            "n_samples": facts.rows,
            "n_features": features.count,
            "n_components": self.count,
            "explained_variance": self.variances.tolist(),
            "explained_variance_ratio": self.shares.tolist(),
            "retained": min(1.0, float(self.shares.sum())),
            "total_variance": facts.total_variance,
            "total_weight": facts.weight,
            "scaled": self.recipe.settings.scale,
            "solver": facts.solver,
            "precision": facts.precision,
            "model_id": self.id,
            "rows_dropped": facts.empty_rows + facts.incomplete_rows,
            "rows_wholly_missing": facts.empty_rows,
            "columns_used": int(self.used.sum()),
            "columns_wholly_missing": self.recipe.width - int(self.used.sum()),
            "constant_columns": self.names_of(constant),
            "largest_column": self.names_of(np.array([spread.argmax()]))[0],
            "largest_column_share": float(spread.max() / facts.total_variance),
            "drift": self.drift and vars(self.drift),
        }

    def components_on_grid(self) -> Any:
        features = self.recipe.features
        values = np.where(self.used, self.components, np.nan).reshape(-1, *features.shape)
        if not features.dims:
            return values
        coords = {name: (one.dims, one.values, one.attrs) for name, one in features.coords.items()}
        numbers = {"component": np.arange(1, self.count + 1)}
        xarray = require("xarray", "A grid with coordinates")
        return xarray.DataArray(values, numbers | coords, ("component", *features.dims))

    def names_of(self, columns: Array) -> list[Any]:
        names = self.recipe.features.names
        return (columns if names is None else names[columns]).tolist()


def most_components(rows: int, weight: float, columns: int) -> int:
    # A row of weight 3 stands for three rows.
    return min(max(rows, int(weight)), columns)


def check_rank(rank: Rank, limit: int, rows: float, columns: int) -> None:
    if isinstance(rank, int) and rank > limit:
        raise SettingsError(
            f"n_components is {rank}, but {rows:,.0f} rows (n_samples={rows:.0f}) of {columns:,} "
            f"columns (n_features={columns}) have at most {limit:,} components. Ask for fewer."
        )
    if rank == "mle" and rows < columns:
        raise SettingsError(
            f"n_components='mle' needs at least as many rows ({rows:,.0f}) as columns "
            f"({columns:,}). Give a count or a share."
        )


def check_enough_rows(rows: int, weight: float, dropped: int = 0) -> None:
    if rows > 1 and weight > _LEAST_WEIGHT:
        return
    if rows > 1 or (rows and weight > 1):
        raise InputError(
            f"The sample weights sum to {weight:g}, over {rows:,} rows. They are frequencies, so "
            "two or more rows must have them, and their sum must be well above 1. If they are "
            "shares, multiply them by the number of rows."
        )
    found = "only one row is left (1 sample)" if rows else "no rows are left (0 samples)"
    cause = f" after leaving out {dropped:,} with missing values" if dropped else ""
    hint = " Check the sample axes (--sample-axes)." if rows and not dropped else ""
    raise InputError(f"PCA needs two or more rows of non-zero weight, and {found}{cause}.{hint}")


def column_factors(recipe: Recipe, squares: Array, columns: Array, divisor: float) -> Array:
    """What each centred column is multiplied by before the decomposition."""
    factors = np.ones(len(squares))
    if recipe.settings.scale:
        np.divide(np.sqrt(divisor), np.sqrt(squares.clip(0)), out=factors, where=squares > 0)
    return factors if recipe.column_weights is None else factors * recipe.column_weights[columns]


def problem_of(recipe: Recipe, moments: Moments) -> tuple[Array, Wanted]:
    """The column factors, and the request in units of the scatter, once the data can meet it."""
    check_enough_rows(moments.rows, moments.weight, moments.empty_rows + moments.incomplete_rows)
    columns = recipe.columns(moments.seen)
    _check_range(recipe, moments, columns)
    factors = column_factors(recipe, moments.squares, columns, moments.weight - 1)
    total = float((moments.squares.clip(0) * factors * factors).sum())
    if not total > 0:
        raise InputError(
            "All the rows are equal, so there is no variance to explain. Check the key."
        )
    rank = recipe.settings.n_components
    limit = most_components(moments.rows, moments.weight, len(columns))
    check_rank(rank, limit, max(moments.rows, moments.weight), len(columns))
    return factors, Wanted(rank, total, moments.weight, limit)


def _check_range(recipe: Recipe, moments: Moments, columns: Array) -> None:
    squares, sizes = moments.squares, np.abs(moments.origin)
    small = squares < _LEAST_SQUARES
    # Squares that have vanished matter only where nothing larger is beside them.
    tiny = small & ((squares > 0) | ((sizes > 0) & (sizes < _LEAST_SQUARES**0.5)))
    tiny &= recipe.settings.scale or small.all()
    check_overflow(recipe, moments)
    _refuse_squares(recipe, columns[tiny], "underflow")


def check_overflow(recipe: Recipe, moments: Moments) -> None:
    _refuse_squares(recipe, recipe.columns(moments.seen)[~np.isfinite(moments.squares)], "overflow")


def _refuse_squares(recipe: Recipe, columns: Array, verb: str) -> None:
    if len(columns):
        raise InputError(
            f"The squares of {listing(map(recipe.features.describe, columns[:6]))} {verb} float64. "
            "Rescale the data, or mark fill values as NaN."
        )


def assemble(recipe: Recipe, moments: Moments, eigen: Eigen, solver: str) -> Model:
    """A model, from the eigenpairs of the scatter with the column factors applied."""
    factors, wanted = problem_of(recipe, moments)
    columns, width = recipe.columns(moments.seen), recipe.features.count
    divisor = moments.weight - 1

    def widened(values: Array, fill: Any) -> Array:
        if len(columns) == width:
            return values
        wide = np.full((*values.shape[:-1], width), fill, values.dtype)
        wide[..., columns] = values
        return wide

    precision = "float32" if moments.rounding.any() else "float64"
    rows = moments.rows, moments.weight, moments.empty_rows, moments.incomplete_rows
    with np.errstate(divide="ignore"):
        scale = 1 / factors
    model = Model(
        recipe,
        Facts(solver, precision, *rows, wanted.total / divisor, eigen.is_graded),
        mean=widened(moments.origin + moments.offset, 0),
        mean_remainder=widened(remainder_of(moments.origin, moments.offset), 0),
        var=widened(moments.squares.clip(0) / divisor, 0),
        scale=widened(scale, 1),
        used=widened(np.ones(len(columns), bool), False),
        components=widened(_with_fixed_signs(eigen.vectors), 0),
        spectrum=eigen.values[: wanted.limit].clip(0) / divisor,
    )
    return _identified(model)


def remainder_of(origin: Array, offset: Array) -> Array:
    """Exactly what `origin + offset` rounds away, whichever is the larger (Knuth's two-sum)."""
    total = origin + offset
    from_offset = total - origin
    return (origin - (total - from_offset)) + (offset - from_offset)


def _with_fixed_signs(vectors: Array) -> Array:
    """The largest entry is positive. Near ties go to the first, so rounding cannot decide them."""
    for vector in vectors:
        sizes = np.abs(vector)
        if vector[np.argmax(sizes >= sizes.max() - _SIGN_TIE)] < 0:
            vector *= -1
    return vectors


def _identified(model: Model) -> Model:
    digest = xxhash.xxh3_128(
        repr((model.recipe.settings.whiten, model.recipe.settings.preprocess)).encode()
    )
    for array in (model.mean, model.scale, model.components, model.variances):
        digest.update(np.ascontiguousarray(array).data)
    return replace(model, id=digest.hexdigest())
