"""The plan of the Gram solver."""

from math import log2
from typing import NamedTuple

import numpy as np

from streampca.arrays import ceil_div
from streampca.engine.execute.cuts import Cuts, streaming_rows
from streampca.engine.fit import costs
from streampca.engine.fit.plan import Demand, Plan, solve_seconds
from streampca.moments.accumulator import Method
from streampca.moments.preprocess import sees_whole_rows
from streampca.moments.product import packing_bytes
from streampca.solvers.eigen import solve_bytes
from streampca.solvers.krylov import block_for


def column_tasks(columns: range) -> list[range]:
    """The columns of each task."""
    width, (least, most) = len(columns), costs.GRAM_TASK_COLUMNS
    count = max(min(costs.GRAM_WAVE, 2 ** (width // least).bit_length()), ceil_div(width, most))
    return [columns[width * at // count : width * (at + 1) // count] for at in range(count)]


def product_columns(rows: int) -> int:
    least, most = costs.GRAM_PRODUCT_COLUMNS
    return max(least, min(most, costs.GRAM_PRODUCT_VALUES // max(1, rows)))


def plan_gram(demand: Demand) -> Plan:
    source, (base, room) = demand.source, demand.room("gram")
    rows, width = source.shape[0], demand.feed.width
    task_count, matrix = len(column_tasks(range(width))), 8 * rows**2
    at_once = min(product_columns(rows), width)
    read_at_once = costs.GRAM_PRODUCTS_PER_READ * at_once
    is_staged = _columns_stored_together(demand) > read_at_once

    # A block in float64, and a strip of it with its mask as it is centred.
    blocks = rows * (8 * at_once + 12 * min(at_once, costs.GRAM_PRODUCT_COLUMNS[0]))
    if not is_staged:
        blocks += rows * min(read_at_once, width) * source.dtype.itemsize
        blocks += int(source.reading_bytes(1, 1))
    task = blocks + matrix * (1 + demand.may_round / 2)
    waiting = matrix * log2(min(costs.GRAM_WAVE, task_count))
    solving = solve_bytes(rows, demand.count, room - matrix)
    need = max(task + waiting, matrix + max(_images_bytes(demand) + blocks, solving))

    cuts = Cuts.of(source, max(1, rows), most_rows=costs.STAGING_TASK_BYTES / source.row_bytes)
    staging = _staging(demand, cuts, room - need) if is_staged else _Staging()
    need, task = need + staging.held + staging.reader, max(task, staging.reader)
    # Staging comes first, since it saves whole reads of the input.
    if compiled := demand.is_worth_compiling(rows, room - need - task):
        base, room = base + costs.COMPILER_BYTES, room - costs.COMPILER_BYTES

    slots, running, threads = demand.sharing(1 + int(max(0, room - need) // task), task_count, rows)
    each_value = rows / costs.DENSE_RATE + costs.GRAM_SECONDS_PER_VALUE
    computing = rows * width * each_value + solve_seconds(rows, demand.count)
    rounded = demand.may_round and rows >= costs.GRAM_FLOAT32_ROWS and bool(demand.count)
    return Plan(
        "gram",
        Method(demand.settings.missing, diagonal=True, rounded=rounded, compiled=compiled),
        cuts,
        streaming_rows(source),
        slots,
        memory=base + need + (running - 1) * task + running * (threads - 1) * packing_bytes(rows),
        passes=staging.passes,
        seconds=staging.passes * demand.read_seconds + computing,
        threads=threads,
        busy=min(running * threads, demand.resources.threads),
        column_tasks=task_count,
        staged_columns=staging.columns,
    )


def _images_bytes(demand: Demand) -> float:
    """The components, and those of four tasks on their way to them."""
    (rows, stored), width = demand.source.shape, demand.feed.width
    count = demand.count or min(rows, width)
    is_share = isinstance(demand.settings.n_components, float)
    usual = min(count, costs.GRAM_USUAL_COUNT) if is_share else count
    on_their_way = 4 * len(column_tasks(range(width))[-1])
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
    # A task's rows: as they are read, and then copied, joined, sent and waiting.
    reader = source.reading_bytes(cuts.task_rows, cuts.task_rows)
    reader += 4 * cuts.task_rows * source.row_bytes
    column = rows * (8 if demand.feed.steps else source.dtype.itemsize)
    column_bytes = column * min(1, costs.STAGED_SPARSE_COST * demand.fill)
    fitting = costs.STAGING_SHARE * (room - reader) // max(1, column_bytes)
    stages = ceil_div(width, int(max(min(product_columns(rows), width), fitting)))
    columns = ceil_div(width, stages)
    # A chunk is read for each stage that it has columns of, in both passes.
    reads = min(stages, ceil_div(_columns_stored_together(demand), columns) + 1)
    return _Staging(columns, columns * column_bytes, reader, 1 if stages == 1 else 2 * reads)


def _columns_stored_together(demand: Demand) -> int:
    """How many columns it is worth reading at once, since reading fewer costs as much."""
    source, feed = demand.source, demand.feed
    is_permuted = any(order is not None for order in feed.orders.values())
    is_scattered = feed.columns is not None and np.diff(feed.columns).max(initial=1) > 1
    is_thin_pick = is_scattered and feed.width < source.shape[1] / 2
    is_costly = len(source.inputs) > costs.FEW_FILES or not source.is_rereadable
    if is_permuted or is_thin_pick or is_costly or sees_whole_rows(feed.steps):
        return np.iinfo(np.int64).max
    return max(one.matrix.column_bands.largest for one in source.inputs)
