"""What a plan is made from, and what it holds."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from streampca.arrays import ceil_div
from streampca.engine.execute.cluster import threads_for, uses_cluster
from streampca.engine.execute.cuts import Cuts
from streampca.engine.execute.feed import Feed
from streampca.engine.fit import costs
from streampca.moments.accumulator import DENSE_FILL, Method
from streampca.moments.kernel.shape import vector_bytes
from streampca.moments.product import COLUMNS_PER_THREAD
from streampca.settings import Resources, Settings
from streampca.solvers.krylov import block_for
from streampca.sources.source import Source


@dataclass(frozen=True)
class Plan:
    solver: str
    method: Method
    cuts: Cuts
    block_rows: int
    #: The tasks that fit in one process at once, and the predicted peak of that process.
    slots: int
    memory: float
    passes: int
    seconds: float
    budget: int = 0
    reason: str = ""
    #: The threads that share each task's products, and all those that are kept busy.
    threads: int = 1
    busy: int = 1
    #: Covariance: one sum that is added to in place, where there is no room for each task's own.
    in_place: bool = False
    #: Gram: the tasks of a pass, and the columns that are held at once (0: tasks read their own).
    column_tasks: int = 0
    staged_columns: int = 0
    #: Iterative: the most vectors in the basis.
    most_vectors: int = 0

    @property
    def fits(self) -> bool:
        return self.memory <= self.budget

    @property
    def shape(self) -> tuple[Any, ...]:
        """All that decides the bytes of the result. A checkpoint serves only the same shape."""
        cuts = self.cuts.count, self.cuts.longest, self.block_rows, self.in_place
        return self.solver, str(self.method), cuts, self.staged_columns, self.most_vectors

    def summary(self) -> dict[str, Any]:
        return {
            "solver": self.solver,
            "reason": self.reason,
            "passes": self.passes,
            "tasks": self.column_tasks or self.cuts.number(),
            "busy_workers": self.busy,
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

    @cached_property
    def fill(self) -> float:
        """The share of the values that take part in products."""
        if not self.source.is_sparse:
            return 1
        matrices = [one.matrix for one in self.source.inputs]
        cells = sum(matrix.shape[0] * matrix.shape[1] for matrix in matrices)
        return sum(matrix.nonzeros or 0 for matrix in matrices) / max(1, cells)

    @property
    def is_dense(self) -> bool:
        return self.fill >= DENSE_FILL

    @property
    def read_seconds(self) -> float:
        rate = costs.LOCAL_READ_RATE if self.source.is_rereadable else costs.REMOTE_READ_RATE
        return self.source.shape[0] * self.source.row_bytes / rate

    @property
    def may_round(self) -> bool:
        """Whether float32 products are worth trying. A look at the data has the last word."""
        source, settings = self.source, self.settings
        is_asked = settings.precision == "auto" and isinstance(settings.n_components, int | float)
        is_plain = self.is_dense and not (self.extensible or self.feed.weights or self.feed.steps)
        is_large = source.shape[0] * self.feed.width >= costs.LEAST_FLOAT32_VALUES
        is_narrow = np.can_cast(source.dtype, np.float32) and source.dtype.itemsize > 1
        return is_asked and is_plain and is_large and is_narrow and source.is_rereadable

    def is_worth_compiling(self, size: int, room: float) -> bool:
        """Whether the kernel would win back its start, for a scatter of some size."""
        values = self.source.shape[0] * self.feed.width
        is_large = values >= costs.LEAST_COMPILED_VALUES
        is_large |= values * size >= costs.LEAST_COMPILED_OPERATIONS
        return (
            is_large
            and (self.is_dense or size != self.feed.width)
            and room >= costs.COMPILER_BYTES
            and vector_bytes() > 0
        )

    def sharing(self, slots: int, task_count: int, size: int) -> tuple[int, int, int]:
        """For tasks that each hold sums of some size: their slots, how many run, and their threads.

        Large sums are few, however many cores there are, and the other cores share their products.
        """
        slots = min(slots, max(costs.FEW_SUMS, costs.ALL_SUMS // (8 * size**2)))
        running = self.busy(slots, task_count)
        threads = ceil_div(self.resources.threads, running)
        if uses_cluster(self.resources) and slots > 1:
            threads = 1
        return slots, running, max(1, min(threads, size // COLUMNS_PER_THREAD))

    def room(self, solver: str) -> tuple[float, float]:
        """The bytes that are held all through, and those that the budget leaves beside them."""
        own = self.held + costs.COLUMN_BYTES[solver] * self.source.shape[1]
        base = self.resources.resident + self.source.library_bytes + own
        return base, int(self.resources.usable) - base

    def block_bytes(self, rows: int, value_bytes: int = 8) -> float:
        """The buffers that a block passes through after it is read."""
        copies = (
            costs.BLOCK_COPIES
            + costs.PREPROCESSING_COPIES * bool(self.feed.steps)
            + costs.SELECTING_COPIES * (self.feed.columns is not None)
            + costs.FILLING_COPIES * (self.settings.missing == "mean")
        )
        row = value_bytes * self.feed.width if self.is_dense else self.source.row_bytes
        size = min(rows, self.source.shape[0]) * row * copies
        return size + min(2 * size, costs.PAGE_SLACK)

    def busy(self, slots: int, task_count: int) -> int:
        """The tasks that will run at once."""
        return max(1, min(slots, threads_for(self.resources, self.source), task_count))


def slots_in(room: float, task_bytes: float) -> int:
    return int(max(1, min(room // max(1, task_bytes), costs.MOST_SLOTS)))


def solve_seconds(size: int, count: int | None) -> float:
    whole = costs.DECOMPOSITION_OPERATIONS * size**3 / costs.DENSE_RATE
    operations = costs.SEARCH_OPERATIONS * block_for(count or costs.USUAL_COUNT)
    return min(whole, size**2 * (operations / costs.DENSE_RATE + costs.SEARCH_SECONDS_PER_VALUE))
