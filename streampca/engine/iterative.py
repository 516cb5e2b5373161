"""The iterative solver: one pass for the columns' statistics, then one for each block product."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from streampca.arrays import Array
from streampca.containers.base import Tally
from streampca.engine.accumulate import accumulate
from streampca.engine.feed import Feed, Piece
from streampca.engine.journal import storable
from streampca.engine.plan import Plan
from streampca.engine.run import Run
from streampca.engine.runner import running
from streampca.engine.summing import Part
from streampca.errors import BudgetError, ConvergenceError, size_text
from streampca.model import problem_of
from streampca.moments.blas import blas_threads
from streampca.moments.centring import Centring
from streampca.moments.rows import Workspace
from streampca.recipe import Recipe
from streampca.solvers import krylov
from streampca.solvers.eigen import Eigen, solve_threads
from streampca.solvers.rank import Wanted
from streampca.stopping import native_call

MOST_PASSES = 300
# The estimate of the error is only that, so it must be well inside the promise.
_GOAL = 0.1

storable(krylov.Search)


def solve_iteratively(run: Run, feed: Feed, recipe: Recipe, plan: Plan) -> tuple[Part, Eigen]:
    part = accumulate(run, feed, recipe, plan)
    factors, wanted = problem_of(recipe, part.moments)
    feed, centring = (
        feed.keeping(part.moments.seen),
        Centring.of(part.moments, recipe.settings.missing),
    )
    threads = solve_threads(len(factors), run.resources.threads)
    with blas_threads(threads):
        search = run.journal.get("search") or krylov.Search.start(len(factors), wanted)
    while not ((count := wanted.count(search.trusted)) and search.shortfall(count) <= _GOAL):
        _check_patience(search, count)
        product = _Product(
            centring, np.ascontiguousarray((search.block * factors).T), plan.block_rows
        )
        image = np.ascontiguousarray(_multiply(run, feed, plan, product, search.steps).T * factors)
        basis = len(search.values) + len(image)
        with blas_threads(threads), native_call(basis * max(basis**2, image.size)):
            most = min(plan.most_vectors, max(1024, 6 * len(image)))
            search = _wide_enough(krylov.advance(search, image, most), wanted, plan)
        run.journal.put({"search": search}, replacing=("product",))
    with blas_threads(threads):
        return part, Eigen(search.values[:count], search.vectors(count))


def _check_patience(search: krylov.Search, count: int | None) -> None:
    if search.steps >= MOST_PASSES:
        distance = f"{search.shortfall(count):.2g} times too large" if count else "unknown"
        raise ConvergenceError(
            f"The iterative solver has not converged in {MOST_PASSES} passes: its error is "
            f"{distance}. The last components lie among many of nearly equal variance. Ask for "
            "fewer, raise memory, or use solver='covariance'."
        )


def _wide_enough(search: krylov.Search, wanted: Wanted, plan: Plan) -> krylov.Search:
    if wanted.fixed is not None:
        return search
    # A wider block needs a basis of three blocks, and the sums and temporaries of about ten more.
    most = min(max(24, plan.most_vectors // 8), wanted.limit)
    if wider := krylov.widened(search, wanted, most):
        return wider
    needed = wanted.at_least(search.trusted + search.residuals[: search.width])
    raise BudgetError(
        f"Retaining {wanted.rank} of the variance takes at least {max(needed, most + 1):,} "
        f"components, and the memory budget of {size_text(plan.budget)} holds {most:,}. The first "
        f"{search.width} retain {search.trusted.sum() / wanted.total:.1%}. Ask for a count or a "
        "smaller share, or raise memory."
    )


@dataclass(frozen=True, eq=False)
class _Product:
    """The scatter times some vectors, as Xᵀ(X·vectors) with X centred."""

    centring: Centring
    vectors: Array
    block_rows: int

    def multiply(self, pieces: list[Piece]) -> Array:
        total, work = np.zeros_like(self.vectors), Workspace(np.float64)
        for piece in pieces:
            for rows in piece.prepared(self.block_rows, Tally()):
                block, weights = rows.values, rows.weights
                if weights is not None and not weights.all():
                    block, weights = block[np.flatnonzero(weights)], weights[weights > 0]
                centred = self.centring(block, rows.first, work)
                scores = centred.times(self.vectors)
                centred.add_transposed_times(
                    scores if weights is None else scores * weights[:, None], total
                )
        return total


def _add(first: Array, second: Array, consume: bool) -> Array:
    return np.add(first, second, out=first if consume else None)


def _multiply(run: Run, feed: Feed, plan: Plan, product: _Product, step: int) -> Array:
    with (
        feed.explaining(),
        run.one_pass(f"Product {step + 1}", feed.source, plan.cuts.rereads),
        running(run.resources, feed.source, plan.slots) as runner,
    ):
        task_of = partial(feed.job, runner, product.multiply)
        return run.fold(
            "product", runner, plan.cuts.waves(), task_of, _add, size=plan.cuts.wave, ahead=False
        )
