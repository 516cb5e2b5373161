"""An operation applied to a source: the pass that gives a row of results for each row."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from streampca.arrays import MIB, Array, as_slice
from streampca.engine.execute.cluster import TINY_BYTES, threads_for
from streampca.engine.execute.cuts import Cuts, longest_task, streaming_rows
from streampca.engine.execute.feed import Feed, Piece
from streampca.engine.execute.passes import Pass, Task
from streampca.engine.execute.run import Run
from streampca.errors import BudgetError, InputError, size_text
from streampca.model.operations import Buffers, Operation, Totals
from streampca.settings import Resources, with_margin
from streampca.sources.lazy import computed
from streampca.sources.matrix import HeldMatrix
from streampca.sources.source import Source
from streampca.writers.base import Write, Writer

# The results of one task, which may wait in memory for their turn to be written.
_RESULT_BYTES = 8 * MIB
# The results that the client may hold: those that it is writing, and the next.
_WAITING_RESULTS = 2
# An operation's arrays are held as they are, in float32, and in the copy that is sent to a worker.
_OPERATION_COPIES = 3
# For each value of a block: a float64 buffer, a float64 temporary and a float32 buffer.
_WORK_BYTES = 20
# Of the memory that is free, the share for a task's reading, and the share for its results.
_READING_SHARE, _RESULT_SHARE = 1 / 2, 1 / 8

#: Gives the results of a task's pieces, and their totals.
Compute = Callable[..., tuple[Any, Totals]]


@dataclass(frozen=True, eq=False)
class Application:
    feed: Feed
    operation: Operation
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, int]:
        return self.feed.source.shape[0], self.operation.width

    @property
    def block_rows(self) -> int:
        return streaming_rows(self.feed.source, self.operation.width)

    @property
    def compute(self) -> Compute:
        """What a task does. It can be sent to a worker, since it leaves the source behind."""
        return partial(_compute, self.operation, self.dtype, self.block_rows)

    def plan(self, resources: Resources) -> tuple[Cuts, int, float]:
        """The tasks, how many fit at once, and the predicted peak memory."""
        source, block_rows, budget = self.feed.source, self.block_rows, resources.usable
        result_bytes = self.shape[1] * self.dtype.itemsize
        base = resources.resident + source.library_bytes + _OPERATION_COPIES * self.operation.nbytes
        dense_width = self.shape[1] + (0 if source.is_sparse else self.feed.width)
        work = block_rows * (_WORK_BYTES * dense_width + source.row_bytes)
        free = budget - base - work
        longest = min(
            longest_task(source, _READING_SHARE * free, block_rows),
            max(1, int(_RESULT_SHARE * free / result_bytes)),
        )
        cuts = Cuts.of(source, longest, most_rows=_RESULT_BYTES / result_bytes)
        results = cuts.task_rows * result_bytes
        task = work + source.reading_bytes(cuts.task_rows, block_rows) + results
        if (need := base + task + _WAITING_RESULTS * results) > budget:
            raise BudgetError(
                f"{source.name}: this pass needs {size_text(with_margin(need))}, and the memory "
                f"budget is {size_text(resources.budget)}. Raise memory (--memory), or use "
                "smaller chunks."
            )
        slots = 1 + int((budget - need) // max(task, 1))
        busy = min(slots, threads_for(resources, source), max(1, cuts.count))
        return cuts, slots, with_margin(need + (busy - 1) * task)

    def dry_run(self, resources: Resources) -> dict[str, Any]:
        cuts, _, memory = self.plan(resources)
        return self.feed.source.summary() | {
            "passes": cuts.reads,
            "tasks": cuts.number(),
            "predicted_memory": int(memory),
            "memory_budget": resources.budget,
        }

    def write(self, run: Run, writer: Writer) -> Totals:
        """The tasks write their own results where the format allows. Else they come back here."""

        def work(in_process: bool) -> Compute:
            can_write = writer.takes_threads if in_process else writer.takes_processes
            return partial(_and_write, self.compute, writer.write) if can_write else self.compute

        return self._run(run, work, writer.write, writer.ranges())

    def collect(self, run: Run) -> tuple[Array, Totals]:
        """All the results, in memory. Tasks in this process compute them in their place."""
        source, out = self.feed.source, np.empty(self.shape, self.dtype)
        if len(out) and source.is_in_memory and max(source.stored_bytes, out.nbytes) <= TINY_BYTES:
            with self.feed.explaining():
                return out, self.compute(self.feed.pieces(range(len(out))), out)[1]

        def work(in_process: bool) -> Compute:
            return partial(self.compute, whole=out if in_process else None)

        def keep(rows: range, results: Array) -> None:
            out[as_slice(rows)] = results  # NumPy skips a copy onto itself.

        return out, self._run(run, work, keep, None)

    def _run(
        self, run: Run, work: Callable[[bool], Compute], keep: Write, ranges: Iterable[range] | None
    ) -> Totals:
        """`keep` takes, in order, whatever results the tasks give back."""
        cuts, slots, _ = self.plan(run.resources)
        totals: Totals = 0
        with Pass.over(run, "Projecting", self.feed, slots, cuts.reads) as one_pass:
            compute = work(one_pass.runner.in_process)
            tasks = (Task(compute, self.feed.pieces, rows) for rows in ranges or cuts.ranges())
            for rows, (results, own) in one_pass.map(tasks):
                totals = totals + own
                if results is not None:
                    keep(rows, results)
        return totals

    def results(self, run: Run) -> Any:
        """An array of the source's own kind: a Dask array for one, and else NumPy's."""
        return self._lazy() if self.feed.source.first.matrix.is_lazy else self.collect(run)[0]

    def _lazy(self) -> Any:
        (span,) = self.feed.source.spans
        array = span.input.matrix.array[as_slice(span.rows)]  # type: ignore[attr-defined]
        # The graph carries what names a bad value, and not the input's own graph or labels.
        no_rows = HeldMatrix.of(np.empty((0, array.shape[1])))
        bare = replace(span.input, matrix=no_rows, labels={}, lookup=None, frames=None)
        source = Source.of([bare], self.feed.source.habit)
        feed = replace(self.feed, source=source, orders={bare: self.feed.orders.get(span.input)})
        return array.map_blocks(
            partial(_compute_lazy_block, self.compute, feed),
            chunks=(array.chunks[0], (self.shape[1],)),
            meta=np.empty((0, 0), self.dtype),
            name=None,
        )


def _compute(
    operation: Operation,
    dtype: np.dtype,
    block_rows: int,
    pieces: list[Piece],
    whole: Array | None = None,
) -> tuple[Array, Totals]:
    """`whole` has room for the results of all the source's rows."""
    count, first = sum(len(piece.rows) for piece in pieces), pieces[0].first
    out = np.empty((count, operation.width), dtype) if whole is None else whole[first:][:count]
    buffers = Buffers()
    totals: Totals = 0
    for piece in pieces:
        for rows in piece.prepared(block_rows):
            own = out[rows.first - first :][: len(rows)]
            with np.errstate(over="ignore"):
                totals = totals + operation(rows.values, rows.first, own, buffers)
            if dtype != np.float64 and np.isinf(own).any():
                raise InputError(
                    f"{piece.name}: its results overflow {dtype}. Choose a wider dtype."
                )
    return out, totals


def _and_write(compute: Compute, write: Write, pieces: list[Piece]) -> tuple[None, Totals]:
    results, totals = compute(pieces)
    write(range(pieces[0].first, pieces[0].first + len(results)), results)
    return None, totals


def _compute_lazy_block(compute: Compute, feed: Feed, block: Any, block_info: Any = None) -> Array:
    rows, one = range(*block_info[0]["array-location"][0]), feed.source.first
    matrix = computed([block], rows.start)
    with feed.explaining():
        return compute([Piece(one.name, matrix, rows, rows.start, feed.steps, feed.pick(one))])[0]
