"""The plan of the covariance solver."""

from math import log2

from streampca.arrays import ceil_div
from streampca.engine.execute.cuts import Cuts, longest_task, streaming_rows
from streampca.engine.fit import costs
from streampca.engine.fit.plan import Demand, Plan, slots_in, solve_seconds
from streampca.moments.accumulator import DENSE_FILL, Method
from streampca.moments.product import depth_for, packing_bytes
from streampca.moments.stretch import MOST_ROWS
from streampca.solvers.eigen import solve_bytes


def plan_covariance(demand: Demand) -> Plan:
    source, width = demand.source, demand.feed.width
    matrices = costs.GAP_MATRICES if demand.settings.missing == "mean" else 1
    (base, room), sums = demand.room("covariance"), 8 * width**2 * matrices
    count = min(source.shape[0], width) if demand.settings.n_components is None else demand.count
    solving = sums + solve_bytes(width, count, room - sums)
    method = _method(demand, room - max(solving, sums * matrices + _least_task_bytes(demand)))
    kept = costs.COMPILER_BYTES * method.compiled + _look_bytes(demand) * method.rounded
    base, room = base + kept, room - kept
    block_rows = _block_rows(demand, method, room - sums)
    summing = sums * matrices + _working_bytes(demand, method, block_rows)
    longest = longest_task(source, costs.READING_SHARE * (room - summing), block_rows)

    cuts = Cuts.of(source, longest, least_rows=_least_task_rows(demand))
    task = summing + source.reading_bytes(cuts.task_rows, block_rows)
    # Besides the running tasks: the total, and a finished half at each level of the merge tree.
    waiting = sums * (1 + log2(min(cuts.wave, max(1, cuts.count))))
    if in_place := task + waiting > room:
        # Such a task holds all its rows at once.
        affordable = costs.READING_SHARE * (room - summing) / source.row_bytes
        most_rows = max(block_rows, min(costs.TALL_BLOCK_ROWS, affordable))
        cuts = Cuts.of(source, longest, most_rows=most_rows)
        task = summing + source.reading_bytes(cuts.task_rows, cuts.task_rows)
    fitting = 1 if in_place else slots_in(room - waiting, task)
    slots, running, threads = demand.sharing(fitting, cuts.number(), width)
    at_once = 1 if in_place else min(cuts.wave, cuts.number())
    passing = running * task + sums * (1 + log2(max(1, at_once / running))) * (at_once > 1)
    packing = packing_bytes(width) * method.compiled * running
    threads = min(threads, 1 + int(max(0, room - passing) // max(1, packing)))
    return Plan(
        "covariance",
        method,
        cuts,
        block_rows,
        slots,
        memory=base + max(passing + (threads - 1) * packing, solving),
        passes=cuts.reads,
        seconds=cuts.reads * demand.read_seconds + _computing_seconds(demand),
        threads=threads,
        busy=min(running * threads, demand.resources.threads),
        in_place=in_place,
    )


def _method(demand: Demand, spare: float) -> Method:
    """`spare` is the room that the least plan would leave."""
    width, is_auto = demand.feed.width, demand.settings.precision == "auto"
    compiled = demand.is_worth_compiling(width, spare)
    # BLAS needs a matrix of its own for a float32 product.
    may_narrow = is_auto and width > costs.NARROW_WIDTH and (compiled or 4 * width**2 <= spare)
    can_look = _look_bytes(demand) <= spare - costs.COMPILER_BYTES * compiled
    return Method(
        demand.settings.missing,
        exact_bytes=may_narrow and compiled and demand.source.dtype.itemsize == 1,
        rounded=may_narrow and demand.may_round and can_look,
        compiled=compiled,
    )


def _look_bytes(demand: Demand) -> float:
    """The rows that the look has read are held, as whole bands, until their tasks end."""
    source = demand.source
    rows = min(source.shape[0], costs.LOOK_TASKS * max(costs.LOOK_ROWS, source.band_rows))
    return rows * source.row_bytes


def _least_task_bytes(demand: Demand) -> float:
    """With room for whole bands, since a band that is split is read more than once."""
    source, rows = demand.source, costs.TALL_BLOCK_ROWS
    reading = source.reading_bytes(max(rows, source.band_rows), rows)
    return 2 * reading + packing_bytes(demand.feed.width)


def _working_bytes(demand: Demand, method: Method, block_rows: int) -> float:
    width = demand.feed.width
    own = packing_bytes(width) if method.compiled else 4 * width**2 * method.rounded
    # The kernel reads values as they are stored. Anything else first makes them float64.
    is_direct = method.compiled and not demand.feed.steps and demand.settings.missing != "mean"
    return own + demand.block_bytes(block_rows, demand.source.dtype.itemsize if is_direct else 8)


def _least_task_rows(demand: Demand) -> int:
    enough = costs.ENOUGH_DENSE_ROWS if demand.is_dense else costs.ENOUGH_SPARSE_ROWS
    a_quarter = max(costs.TALL_BLOCK_ROWS, demand.source.shape[0] // 4)
    return min(costs.ROWS_PER_COLUMN * demand.feed.width, enough, a_quarter)


def _computing_seconds(demand: Demand) -> float:
    rows, width = demand.source.shape[0], demand.feed.width
    slowdown = costs.UNCACHED_SLOWDOWN if width > costs.CACHED_SPARSE_WIDTH else 1
    of_dense = min(1, (demand.fill / DENSE_FILL) ** 2 * slowdown)
    return rows * width**2 * of_dense / costs.DENSE_RATE + solve_seconds(width, demand.count)


def _block_rows(demand: Demand, method: Method, room: float) -> int:
    width, value_bytes = demand.source.shape[1], demand.source.dtype.itemsize
    if not demand.is_dense:
        selected = demand.feed.width if demand.feed.width < width else 0
        tall = min(costs.TALL_SPARSE_ROWS, costs.BLAS_BLOCK_BYTES // width)
        return max(streaming_rows(demand.source, selected), tall)
    if method.compiled:
        depth = depth_for(demand.feed.width, is_compiled=True)
        wanted = ceil_div(costs.KERNEL_BLOCK_BYTES, value_bytes * width * depth) * depth
    else:
        wanted = max(costs.TALL_BLOCK_ROWS, costs.BLAS_BLOCK_BYTES // ((value_bytes + 8) * width))
    affordable = min(costs.BLOCK_SHARE * room, costs.MOST_BLOCK_BYTES) / (8 * width)
    least = min(costs.SHORT_BLOCK_ROWS, costs.KERNEL_BLOCK_BYTES / width)
    return int(max(1, min(wanted, MOST_ROWS, max(affordable, least))))
