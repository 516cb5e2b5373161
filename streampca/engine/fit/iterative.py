"""The iterative solver: one pass for the columns' statistics, then one for each block product."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import partial

import numpy as np

from streampca.arrays import Array
from streampca.engine.execute.checkpoint import storable
from streampca.engine.execute.cuts import Cuts, longest_task, streaming_rows
from streampca.engine.execute.feed import Feed, Piece
from streampca.engine.execute.passes import Pass, Task
from streampca.engine.execute.run import Run
from streampca.engine.fit import costs
from streampca.engine.fit.covariance import accumulate
from streampca.engine.fit.plan import Demand, Plan, slots_in
from streampca.engine.fit.planned import PlannedFit
from streampca.errors import BudgetError, ConvergenceError, size_text
from streampca.model.model import Model, assemble, problem_of
from streampca.model.sums import Sums
from streampca.moments.accumulator import Method
from streampca.moments.blas import blas_threads
from streampca.moments.centring import Centring
from streampca.moments.rows import Workspace
from streampca.solvers import krylov
from streampca.solvers.eigen import solve_threads
from streampca.solvers.rank import Wanted
from streampca.solvers.symmetric import Eigen
from streampca.stopping import native_call

# The estimate of the error is only that, so it must be well inside the promise.
_GOAL = 0.1

storable(krylov.Search)


def plan_iterative(demand: Demand) -> Plan:
    source, (base, room) = demand.source, demand.room("iterative")
    rows, width = source.shape[0], demand.feed.width
    is_share = isinstance(demand.settings.n_components, float)
    count = demand.count or min(rows, width)
    block = min(width, costs.FIRST_BLOCK if is_share else krylov.block_for(count))
    block_bytes, block_rows = 8 * width * block, streaming_rows(source)

    multiplying = 2 * block_bytes + demand.block_bytes(block_rows)
    longest = longest_task(source, (room - multiplying) / 3, block_rows)
    least_rows = int(costs.TASK_TO_PRODUCT * block_bytes / source.row_bytes)
    cuts = Cuts.of(source, longest, least_rows=least_rows)
    task = multiplying + source.reading_bytes(cuts.task_rows, block_rows)
    fixed = task + costs.STEP_TEMPORARIES * block_bytes

    # What is left goes half to the basis, and half to more tasks.
    spare, least = (room - fixed) / 2, costs.LEAST_BASIS * block
    useful = max(costs.USEFUL_BASIS * block, costs.CHEAP_BASIS)
    sizes = range(least, costs.SHARE_GROWTH * width if is_share else useful)
    most = least + bisect_right(sizes, spare, key=partial(_basis_bytes, width))
    basis = _basis_bytes(width, min(most, costs.USUAL_PASSES * block, width))
    slots = 1 + slots_in(spare, task) if spare >= task else 1

    vectors = block * (costs.SHARE_GROWTH if is_share else 1)
    rate = costs.DENSE_RATE if demand.fill == 1 else costs.SPARSE_RATE
    each = 2 * cuts.reads * demand.read_seconds + 4 * rows * width * demand.fill * vectors / rate
    each += costs.STEP_OPERATIONS * width * block**2 / costs.DENSE_RATE
    return Plan(
        "iterative",
        Method(demand.settings.missing, diagonal=True),
        cuts,
        block_rows,
        slots,
        memory=base + fixed + basis + (demand.busy(slots, cuts.count) - 1) * task,
        passes=costs.USUAL_PASSES * cuts.reads,
        seconds=costs.USUAL_PASSES * each,
        most_vectors=most,
    )


def _basis_bytes(width: int, vectors: int) -> int:
    return 8 * width * vectors + krylov.projection_bytes(vectors)


def solve_iteratively(run: Run, fit: PlannedFit) -> tuple[Sums, Model]:
    recipe, plan, summed = fit.recipe, fit.plan, accumulate(run, fit)
    moments = summed.moments
    factors, wanted = problem_of(recipe, moments)
    feed, centring = fit.feed.keeping(moments.seen), Centring.of(moments, recipe.settings.missing)
    threads = solve_threads(len(factors), run.resources.threads)
    with blas_threads(threads):
        signature = moments.squares + moments.origin
        search = run.checkpoint.get("search") or krylov.Search.start(signature, wanted.fixed)
    # A product that is resumed must go on with the very block that it began with.
    run.checkpoint.put({"search": search})
    while not ((count := wanted.count(search.trusted)) and search.shortfall(count) <= _GOAL):
        _check_patience(search, count)
        vectors = np.ascontiguousarray((search.block * factors).T)
        product = _multiply(run, feed, plan, _Product(centring, vectors, plan.block_rows), search)
        image = np.ascontiguousarray(product.T * factors)
        del product
        basis = len(search.values) + len(image)
        with blas_threads(threads), native_call(basis * max(basis**2, image.size)):
            most = min(plan.most_vectors, max(costs.CHEAP_BASIS, costs.USEFUL_BASIS * len(image)))
            search = _wide_enough(krylov.advance(search, image, most), wanted, plan)
        run.checkpoint.put({"search": search}, replacing=("product",))
    with blas_threads(threads):
        eigen = Eigen(search.values[:count], search.vectors(count))
    return fit.sums_of(moments, summed.segments), assemble(recipe, moments, eigen, "iterative")


def _check_patience(search: krylov.Search, count: int | None) -> None:
    if search.products >= costs.MOST_PASSES:
        distance = f"{search.shortfall(count):.2g} times too large" if count else "unknown"
        raise ConvergenceError(
            f"The iterative solver has not converged in {costs.MOST_PASSES} passes: its error is "
            f"{distance}. The last components lie among many of nearly equal variance. Ask for "
            "fewer, raise memory, or use solver='covariance'."
        )


def _wide_enough(search: krylov.Search, wanted: Wanted, plan: Plan) -> krylov.Search:
    if wanted.fixed is not None:
        return search
    affordable = plan.most_vectors // costs.SHARE_GROWTH
    most = min(max(krylov.FIRST_COUNT, affordable), wanted.limit)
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
            for rows in piece.prepared(self.block_rows):
                block, weights = rows.values, rows.weights
                if weights is not None and not weights.all():
                    block, weights = block[np.flatnonzero(weights)], weights[weights > 0]
                centred = self.centring(block, rows.first, work)
                scores = centred.times(self.vectors)
                weighted = scores if weights is None else scores * weights[:, np.newaxis]
                centred.add_transposed_times(weighted, total)
        return total


def _add(first: Array, second: Array, consume: bool) -> Array:
    return np.add(first, second, out=first if consume else None)


def _multiply(run: Run, feed: Feed, plan: Plan, product: _Product, search: krylov.Search) -> Array:
    waves = (
        [Task(product.multiply, feed.pieces, rows) for rows in wave] for wave in plan.cuts.waves()
    )
    title = f"Product {search.products + 1}"
    with Pass.over(run, title, feed, plan.slots, plan.cuts.reads) as one_pass:
        return one_pass.fold("product", waves, _add)
