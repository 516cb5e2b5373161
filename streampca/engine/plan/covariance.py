"""The plan of the covariance solver."""

from math import log2

from streampca.arrays import MIB
from streampca.engine import tasks
from streampca.engine.plan.demand import (
    DENSE_RATE,
    Demand,
    Plan,
    slots_in,
    solve_seconds,
)
from streampca.engine.runner import uses_cluster
from streampca.engine.tasks import Cuts
from streampca.moments.accumulator import DENSE_FILL
from streampca.moments.float32 import EXACT_ROWS
from streampca.moments.summariser import Method
from streampca.solvers.eigen import REPEATABLE_SIZE, solve_bytes


def plan_covariance(demand: Demand) -> Plan:
    source, width = demand.source, demand.feed.width
    imputes, dense = demand.settings.missing == "mean", demand.fill >= DENSE_FILL
    base, sums = demand.base_bytes(100), 8 * width**2 * (3 if imputes else 1)
    room = demand.budget - base
    step = _product_rows(demand, room - sums)
    # Merging sums with gaps takes widened copies of both sides, and their products.
    own = sums * (3 if imputes else 1) + demand.block_bytes(step)
    method = _method(demand, room - own - tasks.reading_bytes(source, step, step))
    own += 4 * width**2 * (method.rounded or method.exact_bytes)
    longest = tasks.longest_task(source, 0.9 * (room - own - min(5 * sums, room / 8)), step)
    # Each task pays once for n² sums of its own.
    least = min(64 * width, 2**14 if dense else 2**17, max(2048, source.shape[0] // 4))
    cuts = Cuts.of(source, longest, least_rows=least)
    reading = tasks.reading_bytes(source, cuts.task_rows, step)
    # Besides the running tasks: the total, and a finished half at each level of the merge tree.
    waiting = sums * (1 + log2(min(cuts.wave, max(1, cuts.count))))
    wide = width > REPEATABLE_SIZE and not uses_cluster(demand.resources)
    serial = wide or own + reading + waiting > room
    slots = 1 if serial else slots_in(room - waiting, own + reading)
    shares = cuts.parts if slots > 1 else 1
    tasks_at_once = min(cuts.wave, cuts.number() * shares)
    busy, readers = (demand.busy(slots, cuts.number() * each) for each in (shares, 1))
    waiting = sums * (1 + log2(max(1, tasks_at_once / busy))) * (tasks_at_once > 1 and not serial)
    passing = busy * own + readers * reading + waiting
    count = min(source.shape[0], width) if demand.settings.n_components is None else demand.count
    solving = sums + solve_bytes(width, count, room - sums)
    return Plan(
        "covariance",
        method,
        cuts,
        step,
        slots,
        memory=base + max(passing, solving),
        budget=demand.budget,
        passes=cuts.rereads,
        seconds=cuts.rereads * demand.read_seconds + _computing_seconds(demand),
        serial=serial,
        shares=shares,
    )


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
    share = min(1, (demand.fill / DENSE_FILL) ** 2 * (1 + 3 * (width > 4096)))
    return rows * width**2 * share / DENSE_RATE + solve_seconds(width, demand.count)


def _product_rows(demand: Demand, room: float) -> int:
    """Narrow blocks should stay in cache. Wide ones must be tall, to pay for touching n² sums."""
    width = demand.source.shape[1]
    if demand.fill < DENSE_FILL:
        dense = demand.feed.width if demand.feed.width < width else 0
        return max(tasks.streaming_rows(demand.source, dense), min(1024, 8 * MIB // width))
    if _has_exact_bytes(demand):
        return EXACT_ROWS
    value_bytes = demand.source.dtype.itemsize + (4 if demand.may_round else 8)
    tall = max(2048, min(2**16, 8 * MIB // (value_bytes * width) // 64 * 64))
    affordable = min(room / 4, 512 * MIB if demand.feed.width > 512 else 32 * MIB) / (16 * width)
    return int(max(1, min(tall, max(affordable, min(64, 2 * MIB / width)))))
