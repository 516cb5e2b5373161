"""The plan of the Gram solver."""

from math import log2
from typing import NamedTuple

import numpy as np

from streampca.arrays import MIB, ceil_div
from streampca.engine import tasks
from streampca.engine.plan.demand import DENSE_RATE, Demand, Plan, is_rereadable, solve_seconds
from streampca.engine.tasks import Cuts
from streampca.moments.preprocess import sees_whole_rows
from streampca.moments.summariser import Method
from streampca.solvers.eigen import solve_bytes
from streampca.solvers.krylov import block_for


def gram_tasks(width: int) -> list[range]:
    """The columns of each task."""
    count = max(min(8, 2 ** (width // 8192).bit_length()), ceil_div(width, 2**16))
    return [range(width * at // count, width * (at + 1) // count) for at in range(count)]


def gram_step(rows: int) -> int:
    """The columns in one product. Four times as many are read at once."""
    return max(256, min(2048, 16 * MIB // max(1, rows)))


def plan_gram(demand: Demand) -> Plan:
    source, budget = demand.source, demand.budget
    rows, width = source.shape[0], demand.feed.width
    task_count, step = len(gram_tasks(width)), min(gram_step(rows), width)
    base, matrix = demand.base_bytes(120), 8 * rows**2
    stages = _columns_stored_together(demand) > 4 * step
    # A block as it is standardised and multiplied, and as it is read.
    blocks = rows * (step * 8 + min(step, 256) * 12)
    if not stages:
        blocks += rows * min(4 * step, width) * source.dtype.itemsize
        blocks += int(tasks.reading_bytes(source, 1, 1))
    task = blocks + matrix * (1 + demand.may_round / 2)
    waiting = matrix * log2(min(8, task_count))
    solving = solve_bytes(rows, demand.count, budget - base - matrix)
    need = base + max(task + waiting, matrix + max(_images_bytes(demand) + blocks, solving))
    cuts = Cuts.of(source, max(1, rows), most_rows=4 * MIB / tasks.row_bytes_of(source))
    staging = _staging(demand, cuts, budget - need) if stages else _Staging()
    need, task = need + staging.held + staging.reader, max(task, staging.reader)
    slots = 1 + int((budget - need) // task) if budget > need else 1
    computing = rows * width * (rows / DENSE_RATE + 2e-9) + solve_seconds(rows, demand.count)
    rounded = demand.may_round and rows >= 512 and bool(demand.count)
    return Plan(
        "gram",
        Method(demand.settings.missing, diagonal=True, rounded=rounded),
        cuts,
        tasks.streaming_rows(source),
        slots,
        memory=need + (demand.busy(slots, task_count) - 1) * task,
        budget=budget,
        passes=staging.passes,
        seconds=staging.passes * demand.read_seconds + computing,
        staged_columns=staging.columns,
        column_tasks=task_count,
    )


def _images_bytes(demand: Demand) -> float:
    """The components, and the parts of them that are on their way from the tasks."""
    (rows, stored), width = demand.source.shape, demand.feed.width
    count = demand.count or min(rows, width)
    # A retained share is planned at a usual size, and checked again once it is known.
    usual = min(count, 128) if isinstance(demand.settings.n_components, float) else count
    on_their_way = 4 * ceil_div(width, len(gram_tasks(width)))
    widened = 8 * count * stored * (demand.feed.columns is not None)
    return 8 * min(rows, block_for(usual)) * (width + on_their_way) + widened


class _Staging(NamedTuple):
    """The columns that are read by rows and held, and the bytes that holding and reading take."""

    columns: int = 0
    held: float = 0
    reader: float = 0
    passes: int = 2


def _staging(demand: Demand, cuts: Cuts, room: float) -> _Staging:
    source, rows, width = demand.source, demand.source.shape[0], demand.feed.width
    step, together = min(gram_step(rows), width), _columns_stored_together(demand)
    reader = tasks.reading_bytes(source, cuts.task_rows, cuts.task_rows)
    reader += 4 * cuts.task_rows * tasks.row_bytes_of(source)
    column = rows * (8 if demand.feed.steps else source.dtype.itemsize) * min(1, 6 * demand.fill)
    bands = ceil_div(width, int(max(step, 0.8 * (room - reader) // max(1, column))))
    columns = ceil_div(width, bands)
    passes = 1 if bands == 1 else 2 * min(bands, ceil_div(together, columns) + 1)
    return _Staging(columns, columns * column, reader, passes)


def _columns_stored_together(demand: Demand) -> int:
    """How many columns it is worth reading at once, since reading fewer costs as much."""
    source, feed = demand.source, demand.feed
    permuted = any(order is not None for order in feed.orders.values())
    scattered = feed.columns is not None and np.diff(feed.columns).max(initial=1) > 1
    sparse_pick = scattered and feed.width < source.shape[1] / 2
    costly = len(source.inputs) > 8 or not is_rereadable(source)
    if permuted or sparse_pick or costly or sees_whole_rows(feed.steps):
        return 2**40
    return max(one.matrix.column_bands.largest for one in source.inputs)
