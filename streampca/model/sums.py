"""The sums of a fit: its moments, with their ledger and recipe, to be merged and solved."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.arrays import Array
from streampca.errors import BudgetError, InputError, ModelError, PrecisionError
from streampca.model.ledger import Ledger, combine
from streampca.model.model import Model, assemble, problem_of
from streampca.model.recipe import Recipe
from streampca.moments.blas import blas_threads
from streampca.moments.missing import BadValue
from streampca.moments.moments import Gaps, Moments, merge
from streampca.moments.rounding import column_errors, rounding_error
from streampca.settings import Rank, Resources
from streampca.solvers.direct import all_values, whole_bytes
from streampca.solvers.eigen import leading, solve_threads
from streampca.solvers.graded import regraded
from streampca.solvers.rank import tolerance
from streampca.solvers.symmetric import Symmetric
from streampca.stopping import native_call

# Up to this many columns, all the variances take only a few seconds.
_QUICK_SPECTRUM_SIZE = 4096


@dataclass(frozen=True, eq=False)
class Sums:
    recipe: Recipe
    ledger: Ledger
    #: Only the diagonal after the Gram and iterative solvers, which form no n × n sums.
    moments: Moments

    def summary(self) -> dict[str, Any]:
        """In the words of a model's summary, for sums that are not solved."""
        moments, shard = self.moments, self.ledger.shard
        return {
            "n_samples": moments.rows,
            "n_features": self.recipe.features.count,
            "n_components": 0,
            "explained_variance": [],
            "explained_variance_ratio": [],
            "retained": 0.0,
            "solver": "covariance",
            "partial": True,
            "shard": shard and f"{shard.number}/{shard.count}",
            "rows_dropped": moments.empty_rows + moments.incomplete_rows,
        }

    def mean(self) -> Array:
        mean = np.zeros(self.recipe.features.count)
        mean[self.recipe.columns(self.moments.seen)] = self.moments.origin + self.moments.offset
        return mean

    def check_extensible(self) -> None:
        self.check_has_scatter("be updated")
        if shard := self.ledger.shard:
            raise ModelError(
                f"The model is shard {shard.number}/{shard.count} of a job. Merge all the shards, "
                "and update the result."
            )

    def check_has_scatter(self, purpose: str, name: str = "The model") -> None:
        if self.moments.is_diagonal:
            raise ModelError(
                f"{name} was fitted by the gram or iterative solver, which keeps no n × n sums, "
                f"so it cannot {purpose}. Run fit again on all the inputs with the k that you "
                "need. Where memory allows, solver='covariance' (--solver covariance) keeps the "
                "sums."
            )


class UnsolvedError(BudgetError):
    """The components do not fit the budget. The sums of the pass are kept in `sums`."""

    sums: Sums
    finding: str


def solve(sums: Sums, resources: Resources) -> Model:
    """Decompose the sums. No component is handed out that their precision cannot vouch for."""
    recipe, moments = sums.recipe, sums.moments
    factors, wanted = problem_of(recipe, moments)
    held = moments.scatter.nbytes * (3 if moments.gaps else 1)
    room = resources.usable - resources.resident - held
    try:
        eigen = leading(moments.scatter, factors, wanted, room, workers=resources.threads)
        if recipe.settings.whiten:
            with blas_threads(solve_threads(len(factors), resources.threads)):
                eigen = regraded(Symmetric(moments.scatter, factors), eigen, room)
    except BudgetError as error:
        unsolved = UnsolvedError(f"{error} The sums are kept, so no new pass is needed.")
        unsolved.sums, unsolved.finding = sums, str(error)
        raise unsolved from None
    if moments.rounding.any():
        values, scaled = eigen.values[: len(eigen.vectors)], recipe.settings.scale
        by_column = column_errors(moments.rounding, moments.bias)
        errors = rounding_error(values, eigen.vectors, by_column, moments.squares, factors, scaled)
        if (doubtful := ~(errors <= tolerance(values, recipe.settings.whiten))).any():
            raise PrecisionError(
                f"The sums were made with float32 products, which vouch for only the first "
                f"{doubtful.argmax()} components"
            )
    return assemble(recipe, moments, eigen, "covariance")


def with_rank(
    model: Model | None, load_sums: Callable[[], Sums], rank: Rank, resources: Resources
) -> Model:
    """The model with another k. The sums are loaded only if it holds too few components."""
    if model and (smaller := model.truncated(rank)):
        return smaller
    sums = load_sums()
    sums.check_has_scatter(f"give more than the {model.count if model else 0} components it holds")
    larger = solve(replace(sums, recipe=sums.recipe.asking(rank)), resources)
    return replace(larger.following(model), id=model.id, drift=model.drift) if model else larger


def with_whole_spectrum(model: Model, load_sums: Callable[[], Sums], resources: Resources) -> Model:
    """The model with all its variances, where its sums can give them in a few seconds."""
    size = int(model.used.sum())
    cheap = (
        size <= _QUICK_SPECTRUM_SIZE and whole_bytes(size) <= resources.usable - resources.resident
    )
    if len(model.spectrum) >= model.limit or model.facts.solver != "covariance" or not cheap:
        return model
    moments = load_sums().moments
    with blas_threads(resources.threads), native_call(size**3):
        values = all_values(Symmetric(moments.scatter, problem_of(model.recipe, moments)[0]))
    further = values[len(model.spectrum) : model.limit].clip(0) / (moments.weight - 1)
    return replace(model, spectrum=np.append(model.spectrum, further))


def merge_sums(parts: Iterator[Sums], names: Sequence[str]) -> Sums:
    """The sums of all the parts' rows. Only one part's sums are held at a time."""
    first = next(parts)
    first.check_has_scatter("be merged", names[0])
    recipe, total, ledgers = first.recipe, first.moments, [first.ledger]
    del first
    for position, name in enumerate(names[1:]):
        part = next(parts)
        part.check_has_scatter("be merged", name)
        ledgers.append(part.ledger)
        moments = part.moments
        if (order := recipe.order_of(part.recipe, name)) is not None:
            moments = _reordered(
                moments, np.searchsorted(part.recipe.columns(), order[recipe.columns()])
            )
        recipe = replace(recipe, attrs=(part.recipe.attrs or {}) | (recipe.attrs or {}))
        sharded = part.ledger.shard is not None
        total = _merged(total, moments, recipe, name, sharded, consume=position > 0)
        del part, moments
    return Sums(recipe, combine(ledgers, names), replace(total, first_row=None, is_settled=False))


def _merged(
    total: Moments, part: Moments, recipe: Recipe, name: str, sharded: bool, consume: bool
) -> Moments:
    # Shards are one fit, in which a late value makes earlier rows incomplete. Between models,
    # that would discard a whole model's rows.
    first, second = (replace(side, is_settled=not sharded) for side in (total, part))
    try:
        with blas_threads(1):
            merged = merge(first, second, recipe.settings.missing, consume=consume)
    except BadValue as error:
        column = recipe.features.describe(int(recipe.columns()[error.column]))
        raise InputError(
            f"{name}: {column} is wholly missing (NaN) in some of the parts and has values in "
            "others. Fit the parts with missing='mean', or leave that column out with columns."
        ) from None
    # The next merge writes into this one, which must then not be a caller's array.
    shared = not consume and any(merged.scatter is side.scatter for side in (total, part))
    return replace(merged, scatter=merged.scatter.copy()) if shared else merged


def _reordered(moments: Moments, order: Array) -> Moments:
    """The same rows, with column i taken from column `order[i]`."""
    seen = moments.seen[order]
    inside = (np.cumsum(moments.seen) - 1)[order[seen]]
    both = np.ix_(inside, inside)
    scatter = moments.scatter[both]
    # An entry that came from above the diagonal is replaced by its twin from below.
    for row, source in enumerate(inside):
        np.copyto(scatter[row], moments.scatter[inside, source], where=inside > source)
    return replace(
        moments,
        seen=seen,
        origin=moments.origin[inside],
        offset=moments.offset[inside],
        rounding=moments.rounding[inside],
        bias=moments.bias[inside],
        scatter=scatter,
        gaps=moments.gaps and Gaps(moments.gaps.pairs[both], moments.gaps.cross[both]),
    )
