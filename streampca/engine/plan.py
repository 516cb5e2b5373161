"""Choosing the solver, and shaping its passes to the memory budget."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import log2
from typing import Any

import numpy as np

from streampca.arrays import MIB, ceil_div
from streampca.engine import tasks
from streampca.engine.feed import Feed
from streampca.engine.runner import uses_cluster
from streampca.engine.tasks import Cuts
from streampca.errors import BudgetError, size_text
from streampca.moments.accumulator import DENSE_FILL
from streampca.moments.float32 import EXACT_ROWS
from streampca.moments.preprocess import sees_whole_rows
from streampca.moments.summariser import Method
from streampca.settings import Resources, Settings
from streampca.solvers.eigen import REPEATABLE_SIZE, solve_bytes
from streampca.solvers.krylov import block_for
from streampca.sources.lazy import LazyMatrix
from streampca.sources.source import Source

# Rough rates, which only have to rank the solvers: operations, and bytes, in a second.
_DENSE_RATE, _SPARSE_RATE, _LOCAL_READ, _REMOTE_READ = 200e9, 40e9, 4e9, 2e8
_USUAL_PASSES = 12
# Up to this width the sums cost little, and they make a model that can be updated.
_ALWAYS_COVARIANCE = 2048
# Below this many bytes, float32 products save too little to be worth a look.
_LEAST_FLOAT32 = 32 * MIB
# What the libraries that some inputs load take up.
_SPARSE_LIBRARIES, _PARQUET_LIBRARIES = 110e6, 110e6


@dataclass(frozen=True)
class Plan:
    solver: str
    method: Method
    cuts: Cuts
    block_rows: int
    #: The tasks that fit in one process at once, and the predicted peak of that process.
    slots: int
    memory: float
    budget: int
    passes: int
    seconds: float
    reason: str = ""
    #: One accumulator and threaded BLAS, in place of a copy for each task.
    serial: bool = False
    #: Gram: the columns that are held at once; 0 if each task reads its own.
    staged_columns: int = 0
    #: Iterative: the most vectors in the basis.
    most_vectors: int = 0

    @property
    def fits(self) -> bool:
        return self.memory <= self.budget

    def summary(self) -> dict[str, Any]:
        gram = self.solver == "gram"
        return {
            "solver": self.solver,
            "reason": self.reason,
            "passes": self.passes,
            "tasks": len(gram_tasks(self.cuts.source.shape[1])) if gram else self.cuts.number(),
            "predicted_memory": int(self.memory),
            "memory_budget": self.budget,
        }


@dataclass(frozen=True)
class Demand:
    """The facts that a plan is made from."""

    feed: Feed
    settings: Settings
    resources: Resources
    #: The sums are made to be extended, so they must be the covariance solver's, in float64.
    extensible: bool = False
    #: Bytes that the caller holds throughout.
    held: float = 0

    @property
    def source(self) -> Source:
        return self.feed.source

    @property
    def count(self) -> int | None:
        rank = self.settings.n_components
        return rank if isinstance(rank, int) else None

    @property
    def fill(self) -> float:
        """The share of the values that take part in products."""
        if not tasks.is_sparse_source(self.source):
            return 1
        matrices = [one.matrix for one in self.source.inputs]
        cells = sum(matrix.shape[0] * matrix.shape[1] for matrix in matrices)
        return sum(matrix.nonzeros or 0 for matrix in matrices) / max(1, cells)

    @property
    def read_seconds(self) -> float:
        rate = _LOCAL_READ if is_rereadable(self.source) else _REMOTE_READ
        return self.source.shape[0] * tasks.row_bytes_of(self.source) / rate

    @property
    def may_round(self) -> bool:
        """Whether float32 products are worth trying. A look at the data has the last word."""
        source, settings = self.source, self.settings
        plain = (
            not (self.extensible or self.feed.weights or settings.preprocess)
            and self.fill >= DENSE_FILL
        )
        large = source.shape[0] * self.feed.width * 4 >= _LEAST_FLOAT32
        asked = settings.precision == "auto" and isinstance(settings.n_components, int | float)
        return (
            plain
            and large
            and asked
            and is_rereadable(source)
            and np.can_cast(source.dtype, np.float32)
        )


def is_rereadable(source: Source) -> bool:
    """Whether a second pass would be cheap, and would see the same values."""
    return source.is_local and not isinstance(source.first.matrix, LazyMatrix)


def resident_bytes(source: Source, resources: Resources) -> float:
    parquet = type(source.first.matrix).__name__ == "ParquetMatrix"
    sparse = any(one.matrix.nonzeros is not None for one in source.inputs)
    return resources.resident + sparse * _SPARSE_LIBRARIES + parquet * _PARQUET_LIBRARIES


def plan_fit(demand: Demand) -> Plan:
    """The plan of the solver that was asked for, or of the best that fits."""
    asked = "covariance" if demand.extensible else demand.settings.solver
    if asked != "auto":
        reason = "the sums must be extensible" if demand.extensible else "it was asked for"
        return _checked(replace(_PLANNERS[asked](demand), reason=reason), demand)
    covariance, width = _plan_covariance(demand), demand.feed.width
    reason = f"the {width:,} × {width:,} sums fit the memory budget"
    if covariance.fits and width <= _ALWAYS_COVARIANCE:
        return replace(covariance, reason=reason)
    others = [_plan_gram(demand), _plan_iterative(demand)]
    best = min((plan for plan in others if plan.fits), key=lambda plan: plan.seconds, default=None)
    if covariance.fits and (best is None or covariance.seconds <= 2 * best.seconds + 0.5):
        return replace(covariance, reason=reason)
    if best is None:
        return _checked(min([covariance, *others], key=lambda plan: plan.memory), demand)
    if covariance.fits:
        cost = f"take about {covariance.seconds / best.seconds:,.0f} times as long"
    else:
        cost = f"need {size_text(covariance.memory)}, over the budget of {size_text(best.budget)}"
    return replace(best, reason=f"the covariance solver would {cost}")


def _checked(plan: Plan, demand: Demand) -> Plan:
    if plan.fits:
        return plan
    ways = ["raise memory (--memory)", "select fewer columns"]
    if demand.extensible:
        ways.append("use a plain fit, which has solvers for wide data")
    elif demand.settings.solver != "auto":
        ways.append("use solver='auto'")
    if tasks.reading_bytes(demand.source, 1, 1) > plan.budget / 4:
        ways.append("store the data in smaller chunks")
    raise BudgetError(
        f"{demand.source.name}: {demand.feed.width:,} columns with the {plan.solver} solver need "
        f"{size_text(plan.memory)}, and the memory budget is {size_text(plan.budget)}. "
        f"To make it fit, {', or '.join(ways)}."
    )


def _slots(room: float, task_bytes: float) -> int:
    return int(max(1, min(room // max(1, task_bytes), 2**16)))


def _busy(demand: Demand, slots: int, task_count: int) -> int:
    return max(1, min(slots, demand.resources.threads, task_count))


def _block_bytes(demand: Demand, rows: int) -> float:
    """The buffers that a block passes through after it is read."""
    feed = demand.feed
    dense = demand.fill >= DENSE_FILL
    copies = (
        1
        + bool(feed.steps)
        + (feed.columns is not None) / 2
        + 3 * (demand.settings.missing == "mean")
    )
    return rows * (8 * feed.width if dense else tasks.row_bytes_of(demand.source)) * (copies + 0.5)


def _solve_seconds(size: int, count: int | None) -> float:
    whole = 25 * size**3 / _DENSE_RATE
    return min(whole, size**2 * (40 * block_for(count or 64) / _DENSE_RATE + 1e-8))


def _plan_covariance(demand: Demand) -> Plan:
    source, settings, budget = demand.source, demand.settings, demand.resources.budget
    rows, width = source.shape[0], demand.feed.width
    exact = (
        settings.precision == "auto"
        and source.dtype.itemsize == 1
        and 128 <= width <= REPEATABLE_SIZE
    )
    method = Method(settings.missing, False, exact, demand.may_round and source.dtype.itemsize > 1)
    sums = 8 * width**2 * (3 if settings.missing == "mean" else 1)
    base = resident_bytes(source, demand.resources) + demand.held + 100 * source.shape[1]
    step = _product_rows(demand, exact, room=budget - base - sums)
    # Merging sums with gaps takes widened copies of both sides, and their products.
    own = sums * (4 if settings.missing == "mean" else 1) + _block_bytes(demand, min(step, rows))
    if (
        method.rounded
        and base + own + 4 * width**2 + tasks.reading_bytes(source, step, step) > budget
    ):
        method = replace(method, rounded=False)
    own += 4 * width**2 * (method.rounded or exact)
    dense = demand.fill >= DENSE_FILL
    longest = tasks.longest_task(
        source, 0.9 * (budget - base - own - min(5 * sums, budget / 8)), step
    )
    cuts = Cuts.of(source, longest, least_rows=min(64 * width, 2**14 if dense else 2**16))
    task = own + tasks.reading_bytes(source, cuts.task_rows, step)
    # Besides the running tasks: the total, and a finished half at each level of the merge tree.
    waiting = sums * (1 + log2(min(cuts.wave, max(1, cuts.count))))
    wide = width > REPEATABLE_SIZE and not uses_cluster(demand.resources)
    serial = wide or base + task + waiting > budget
    slots = 1 if serial else _slots(budget - base - waiting, task)
    passing = (
        task if serial else _busy(demand, slots, cuts.count) * task + waiting * (cuts.count > 1)
    )
    solving = sums + solve_bytes(
        width,
        min(rows, width) if settings.n_components is None else demand.count,
        budget - base - sums,
    )
    products = rows * width**2 * min(1, (demand.fill / DENSE_FILL) ** 2 * (1 + 3 * (width > 4096)))
    seconds = (
        cuts.rereads * demand.read_seconds
        + products / _DENSE_RATE
        + _solve_seconds(width, demand.count)
    )
    memory = base + max(passing, solving)
    return Plan(
        "covariance",
        method,
        cuts,
        step,
        slots,
        memory,
        budget,
        cuts.rereads,
        seconds,
        serial=serial,
    )


def _product_rows(demand: Demand, exact: bool, room: float) -> int:
    """Narrow blocks should stay in cache. Wide ones must be tall, to pay for touching n² sums."""
    width = demand.source.shape[1]
    if demand.fill < DENSE_FILL:
        dense = demand.feed.width if demand.feed.width < width else 0
        return max(tasks.streaming_rows(demand.source, dense), min(1024, 8 * MIB // width))
    if exact:
        return EXACT_ROWS
    value_bytes = demand.source.dtype.itemsize + (4 if demand.may_round else 8)
    tall = max(2048, min(2**16, 8 * MIB // (value_bytes * width) // 64 * 64))
    affordable = min(room / 4, 512 * MIB if demand.feed.width > 512 else 16 * MIB) / (16 * width)
    return int(max(1, min(tall, max(affordable, min(64, 2 * MIB / width)))))


def gram_tasks(width: int) -> list[range]:
    """The columns of each task."""
    count = max(min(8, 2 ** (width // 8192).bit_length()), ceil_div(width, 2**16))
    return [range(width * at // count, width * (at + 1) // count) for at in range(count)]


def gram_step(rows: int) -> int:
    """The columns in one product. Four times as many are read at once."""
    return max(256, min(2048, 16 * MIB // max(1, rows)))


def _plan_gram(demand: Demand) -> Plan:
    source, feed, budget = demand.source, demand.feed, demand.resources.budget
    rows, width = source.shape[0], feed.width
    count = demand.count or min(rows, width)
    matrix, step = 8 * rows**2, min(gram_step(rows), width)
    # A retained share is planned at a usual size, and checked again once it is known.
    vectors = min(
        rows,
        block_for(min(count, 128) if isinstance(demand.settings.n_components, float) else count),
    )
    base = resident_bytes(source, demand.resources) + demand.held + 120 * source.shape[1]
    read_bytes = rows * min(4 * step, width) * source.dtype.itemsize
    task = matrix * (1 + demand.may_round / 2) + rows * step * 20 + read_bytes
    task_count = len(gram_tasks(width))
    waiting = matrix * (1 + log2(min(8, task_count)))
    images = 8 * vectors * (width + 4 * ceil_div(width, task_count)) + 8 * count * source.shape[
        1
    ] * (feed.columns is not None)
    later = matrix + max(
        images + task - matrix, solve_bytes(rows, demand.count, budget - base - matrix)
    )
    need = base + max(task + waiting, later)
    cuts = Cuts.of(source, max(1, rows), most_rows=8 * MIB / tasks.row_bytes_of(source))
    staged, passes = 0, 2
    if (chunk_columns := _columns_stored_together(demand)) > 4 * step:
        reader = tasks.reading_bytes(
            source, cuts.task_rows, cuts.task_rows
        ) + 4 * cuts.task_rows * tasks.row_bytes_of(source)
        column_bytes = rows * (8 if feed.steps else source.dtype.itemsize) * min(1, 6 * demand.fill)
        room = 0.8 * (budget - need - reader)
        bands = ceil_div(width, int(max(min(step, width), room // max(1, column_bytes))))
        staged = ceil_div(width, bands)
        passes = 1 if bands == 1 else 2 * min(bands, ceil_div(chunk_columns, staged) + 1)
        need, task = need + staged * column_bytes + reader, max(task, reader)
    slots = 1 + _slots(budget - need, task) if budget - need >= task else 1
    memory = need + (_busy(demand, slots, task_count) - 1) * task
    seconds = (
        passes * demand.read_seconds
        + rows * width * (rows / _DENSE_RATE + 2e-9)
        + _solve_seconds(rows, demand.count)
    )
    method = Method(
        demand.settings.missing,
        True,
        False,
        demand.may_round and rows >= 512 and bool(demand.count),
    )
    block_rows = tasks.streaming_rows(source)
    return Plan(
        "gram",
        method,
        cuts,
        block_rows,
        slots,
        memory,
        budget,
        passes,
        seconds,
        staged_columns=staged,
    )


def _columns_stored_together(demand: Demand) -> int:
    """How many columns it is worth reading at once, since reading fewer costs as much."""
    source, feed = demand.source, demand.feed
    permuted = any(order is not None for order in feed.orders.values())
    if (
        permuted
        or sees_whole_rows(feed.steps)
        or len(source.inputs) > 8
        or not is_rereadable(source)
    ):
        return 2**40
    if (
        feed.columns is not None
        and np.diff(feed.columns).max(initial=1) > 1
        and feed.width < source.shape[1] / 2
    ):
        return 2**40
    return max(one.matrix.column_bands.largest for one in source.inputs)


def _plan_iterative(demand: Demand) -> Plan:
    source, settings, budget = demand.source, demand.settings, demand.resources.budget
    rows, width = source.shape[0], demand.feed.width
    is_share = isinstance(settings.n_components, float)
    block = min(width, 32 if is_share else block_for(demand.count or min(rows, width)))
    vector = 8 * width
    base = resident_bytes(source, demand.resources) + demand.held + 200 * source.shape[1]
    step = tasks.streaming_rows(source)
    own = 2 * block * vector + _block_bytes(demand, min(step, rows))
    longest = tasks.longest_task(source, (budget - base - own) / 3, step)
    cuts = Cuts.of(
        source, longest, least_rows=int(32 * block * vector / tasks.row_bytes_of(source))
    )
    task = own + tasks.reading_bytes(source, cuts.task_rows, step)
    # In blocks: the waiting sums of a pass, or else the temporaries of a step and a restart.
    fixed = base + task + 6 * block * vector
    spare = (budget - fixed) / 2
    most = int(max(3 * block, min(spare / vector, 2**30 if is_share else max(6 * block, 1024))))
    usual = min(most, _USUAL_PASSES * block, width)
    slots = 1 + _slots(spare, task) if spare >= task else 1
    memory = fixed + usual * vector + (_busy(demand, slots, cuts.count) - 1) * task
    rate = _DENSE_RATE if demand.fill == 1 else _SPARSE_RATE
    each = (
        2 * cuts.rereads * demand.read_seconds
        + 4 * rows * width * demand.fill * block * (8 if is_share else 1) / rate
    )
    seconds = _USUAL_PASSES * (each + 60 * width * block**2 / _DENSE_RATE)
    passes, method = _USUAL_PASSES * cuts.rereads, Method(settings.missing, diagonal=True)
    return Plan(
        "iterative", method, cuts, step, slots, memory, budget, passes, seconds, most_vectors=most
    )


_PLANNERS: dict[str, Callable[[Demand], Plan]] = {
    "covariance": _plan_covariance,
    "gram": _plan_gram,
    "iterative": _plan_iterative,
}
