"""The pass that gives a row of results for each row: scores, reconstructions, outlier scores."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from streampca.arrays import MIB, Array, as_slice
from streampca.engine.execute.cluster import threads_for
from streampca.engine.execute.cuts import Cuts, longest_task, streaming_rows
from streampca.engine.execute.feed import Feed, Piece
from streampca.engine.execute.passes import Pass, Task
from streampca.engine.execute.run import Run
from streampca.errors import BudgetError, InputError, size_text
from streampca.model.model import Model
from streampca.model.operations import Buffers, Operation
from streampca.moments.preprocess import sees_whole_rows
from streampca.settings import Resources, with_margin
from streampca.sources.lazy import LazyMatrix, computed
from streampca.sources.matrix import HeldMatrix
from streampca.sources.source import Source

# The results of one task, which wait in memory for their turn to be written.
_RESULT_BYTES = 8 * MIB

#: Takes a task's results, on the worker.
Deliver = Callable[[range, Array], None]


@dataclass(frozen=True, eq=False)
class Mapping:
    """An operation, and how a task applies it."""

    operation: Operation
    dtype: np.dtype
    block_rows: int

    def apply(self, pieces: list[Piece], out: Array | None = None) -> Array:
        count, first = sum(len(piece.rows) for piece in pieces), pieces[0].first
        out = np.empty((count, self.operation.width), self.dtype) if out is None else out
        buffers = Buffers()
        for piece in pieces:
            for rows in piece.prepared(self.block_rows):
                target = out[rows.first - first :][: len(rows)]
                with np.errstate(over="ignore"):
                    self.operation(rows.values, rows.first, target, buffers)
            if out.itemsize < 8 and np.isinf(out[piece.first - first :][: len(piece.rows)]).any():
                raise InputError(
                    f"{piece.name}: its results overflow {out.dtype}. Choose a wider dtype."
                )
        return out

    def deliver(self, deliver: Deliver, pieces: list[Piece]) -> None:
        out = self.apply(pieces)
        deliver(range(pieces[0].first, pieces[0].first + len(out)), out)


def data_feed(source: Source, model: Model) -> Feed:
    """The used columns of a source's preprocessed rows, found by name where there are names."""
    recipe = model.recipe
    recipe.check_meaning(source, "the model", joining=False)
    columns = None if model.used.all() else np.flatnonzero(model.used)
    steps = recipe.settings.preprocess
    # A row's total is another one if any column is absent or extra.
    needed = None if sees_whole_rows(steps) else model.used
    return Feed(
        source,
        recipe.features,
        steps,
        columns,
        source.aligned(recipe.features, "StreamingPCA", needed),
    )


def score_dtype(source: Source) -> np.dtype:
    narrow = (
        one.stored_dtype.itemsize < 4 or one.stored_dtype.str[1:] == "f4" for one in source.inputs
    )
    return np.dtype(np.float32 if all(narrow) else np.float64)


@dataclass(frozen=True, eq=False)
class Projection:
    feed: Feed
    mapping: Mapping

    @classmethod
    def of(cls, feed: Feed, operation: Operation, dtype: Any) -> "Projection":
        step = streaming_rows(feed.source, operation.width)
        return cls(feed, Mapping(operation, np.dtype(dtype), step))

    @property
    def shape(self) -> tuple[int, int]:
        return self.feed.source.shape[0], self.mapping.operation.width

    def plan(self, resources: Resources) -> tuple[Cuts, int, float]:
        """The tasks, how many fit at once, and the predicted peak memory."""
        source, mapping, budget = self.feed.source, self.mapping, resources.usable
        result_bytes = self.shape[1] * mapping.dtype.itemsize
        arrays = sum(getattr(held, "nbytes", 0) for held in vars(mapping.operation).values())
        base = resources.resident + source.library_bytes + 3 * arrays
        dense_width = self.shape[1] + (0 if source.is_sparse else self.feed.width)
        work = mapping.block_rows * (20 * dense_width + source.row_bytes)
        room = (budget - base - work) / 2
        longest = min(
            longest_task(source, room, mapping.block_rows),
            max(1, int(room / 4 / result_bytes)),
        )
        cuts = Cuts.of(source, longest, most_rows=_RESULT_BYTES / result_bytes)
        results = cuts.task_rows * result_bytes
        task = work + source.reading_bytes(cuts.task_rows, mapping.block_rows) + results
        if (need := base + task + 2 * results) > budget:
            raise BudgetError(
                f"{source.name}: this pass needs {size_text(with_margin(need))}, and the memory "
                f"budget is {size_text(resources.budget)}. Raise memory (--memory), or use "
                "smaller chunks."
            )
        slots = 1 + int((budget - need) // max(task, 1))
        busy = min(slots, threads_for(resources, source), max(1, cuts.count))
        return cuts, slots, with_margin(need + (busy - 1) * task)

    def summary(self, resources: Resources) -> dict[str, Any]:
        cuts, _, memory = self.plan(resources)
        return self.feed.source.summary() | {
            "passes": cuts.reads,
            "tasks": cuts.number(),
            "predicted_memory": int(memory),
            "memory_budget": resources.budget,
        }

    def stream(
        self, run: Run, ranges: Iterable[range] | None = None, deliver: Deliver | None = None
    ) -> Iterator[tuple[range, Any]]:
        """Each task's rows and results, in order. With `deliver`, the workers keep the results."""
        function = partial(self.mapping.deliver, deliver) if deliver else self.mapping.apply
        return self._map(run, ranges, lambda rows, in_process: function)

    def _map(
        self, run: Run, ranges: Iterable[range] | None, work_on: Callable[[range, bool], Any]
    ) -> Iterator[tuple[range, Any]]:
        cuts, slots, _ = self.plan(run.resources)
        with Pass.over(run, "Projecting", self.feed, slots, cuts.reads) as one_pass:
            yield from one_pass.map(
                Task(work_on(rows, one_pass.runner.in_process), self.feed.pieces, rows)
                for rows in ranges or cuts.ranges()
            )

    def collect(self, run: Run) -> Array:
        """All the results, in memory."""
        out = np.empty(self.shape, self.mapping.dtype)

        def work_on(rows: range, in_process: bool) -> Any:
            return partial(self.mapping.apply, out=out[as_slice(rows)] if in_process else None)

        for rows, results in self._map(run, None, work_on):
            if results.base is not out:
                out[as_slice(rows)] = results
        return out

    def lazy(self) -> Any:
        """The results as a Dask array, for a source that is one."""
        (span,) = self.feed.source.spans
        assert isinstance(span.input.matrix, LazyMatrix)
        array = span.input.matrix.array[as_slice(span.rows)]
        bare = replace(
            span.input,
            matrix=HeldMatrix.of(np.empty((0, array.shape[1]))),
            labels={},
            lookup=None,
            frames=None,
        )
        feed = replace(
            self.feed,
            source=Source.of([bare], self.feed.source.habit),
            orders={bare: self.feed.orders.get(span.input)},
        )
        chunks, meta = (array.chunks[0], (self.shape[1],)), np.empty((0, 0), self.mapping.dtype)
        return array.map_blocks(_LazyBlock(feed, self.mapping), chunks=chunks, meta=meta, name=None)


@dataclass(frozen=True, eq=False)
class _LazyBlock:
    feed: Feed
    mapping: Mapping

    def __call__(self, block: Any, block_info: Any = None) -> Array:
        rows, one = range(*block_info[0]["array-location"][0]), self.feed.source.first
        piece = Piece(
            one.name,
            computed([block], rows.start),
            rows,
            rows.start,
            self.feed.steps,
            self.feed.pick(one),
        )
        with self.feed.explaining():
            return self.mapping.apply([piece])
