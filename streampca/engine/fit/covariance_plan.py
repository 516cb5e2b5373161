"""The plan of the covariance solver."""

from math import log2

from streampca.engine.execute.cluster import uses_cluster
from streampca.engine.execute.cuts import Cuts, longest_task, streaming_rows
from streampca.engine.fit import costs
from streampca.engine.fit.plan import Demand, Plan, slots_in, solve_seconds
from streampca.moments.accumulator import DENSE_FILL
from streampca.moments.float32 import EXACT_ROWS
from streampca.moments.summariser import Method
from streampca.solvers.eigen import REPEATABLE_SIZE, solve_bytes


def plan_covariance(demand: Demand) -> Plan:
    source, width = demand.source, demand.feed.width
    matrices = costs.GAP_MATRICES if demand.settings.missing == "mean" else 1
    (base, room), sums = demand.room("covariance"), 8 * width**2 * matrices
    block_rows = _block_rows(demand, room - sums)
    summing = sums * matrices + demand.block_bytes(block_rows)
    method = _method(demand, room - summing - source.reading_bytes(block_rows, block_rows))
    summing += 4 * width**2 * (method.rounded or method.exact_bytes)
    longest = longest_task(source, 0.9 * (room - summing - min(5 * sums, room / 8)), block_rows)

    cuts = Cuts.of(source, longest, least_rows=_least_task_rows(demand))
    reading = source.reading_bytes(cuts.task_rows, block_rows)
    # Besides the running tasks: the total, and a finished half at each level of the merge tree.
    waiting = sums * (1 + log2(min(cuts.wave, max(1, cuts.count))))
    is_wide = width > REPEATABLE_SIZE and not uses_cluster(demand.resources)
    if in_place := is_wide or summing + reading + waiting > room:
        cuts, slots = Cuts.of(source, longest, most_rows=block_rows), 1
        passing = summing + source.reading_bytes(cuts.task_rows, cuts.task_rows)
    else:
        slots = slots_in(room - waiting, summing + reading)
        busy, at_once = demand.busy(slots, cuts.number()), min(cuts.wave, cuts.number())
        waiting = sums * (1 + log2(max(1, at_once / busy))) * (at_once > 1)
        passing = busy * (summing + reading) + waiting

    count = min(source.shape[0], width) if demand.settings.n_components is None else demand.count
    solving = sums + solve_bytes(width, count, room - sums)
    seconds = cuts.reads * demand.read_seconds + _computing_seconds(demand)
    memory = base + max(passing, solving)
    return Plan(
        "covariance",
        method,
        cuts,
        block_rows,
        slots,
        memory,
        cuts.reads,
        seconds,
        in_place=in_place,
    )


def _least_task_rows(demand: Demand) -> int:
    enough = costs.ENOUGH_DENSE_ROWS if demand.is_dense else costs.ENOUGH_SPARSE_ROWS
    a_quarter = max(costs.TALL_BLOCK_ROWS, demand.source.shape[0] // 4)
    return min(costs.ROWS_PER_COLUMN * demand.feed.width, enough, a_quarter)


def _has_exact_bytes(demand: Demand) -> bool:
    """Whether float32 products are exact, and wide enough to be worth their short blocks."""
    asked = demand.settings.precision == "auto" and demand.source.dtype.itemsize == 1
    return asked and 128 <= demand.feed.width <= REPEATABLE_SIZE


def _method(demand: Demand, room: float) -> Method:
    fits = 4 * demand.feed.width**2 <= room
    rounded = fits and demand.may_round and demand.source.dtype.itemsize > 1
    return Method(demand.settings.missing, exact_bytes=_has_exact_bytes(demand), rounded=rounded)


def _computing_seconds(demand: Demand) -> float:
    rows, width = demand.source.shape[0], demand.feed.width
    slowdown = costs.UNCACHED_SLOWDOWN if width > costs.CACHED_SPARSE_WIDTH else 1
    of_dense = min(1, (demand.fill / DENSE_FILL) ** 2 * slowdown)
    return rows * width**2 * of_dense / costs.DENSE_RATE + solve_seconds(width, demand.count)


def _block_rows(demand: Demand, room: float) -> int:
    """Narrow blocks should stay in cache. Wide ones must be tall, to pay for touching n² sums."""
    width = demand.source.shape[1]
    if not demand.is_dense:
        selected = demand.feed.width if demand.feed.width < width else 0
        tall = min(costs.TALL_SPARSE_ROWS, costs.CACHED_BLOCK_BYTES // width)
        return max(streaming_rows(demand.source, selected), tall)
    if _has_exact_bytes(demand):
        return EXACT_ROWS
    value_bytes = demand.source.dtype.itemsize + (4 if demand.may_round else 8)
    cached = costs.CACHED_BLOCK_BYTES // (value_bytes * width) // 64 * 64
    tall = max(costs.TALL_BLOCK_ROWS, min(costs.MOST_BLOCK_ROWS, cached))
    affordable = min(room / 4, 2**29 if demand.feed.width > 512 else 2**25) / (16 * width)
    return int(max(1, min(tall, max(affordable, min(costs.SHORT_BLOCK_ROWS, 2**21 / width)))))
