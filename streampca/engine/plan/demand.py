"""What a plan is made from, what it holds, and the costs that all the solvers share."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from streampca.arrays import MIB
from streampca.engine import tasks
from streampca.engine.feed import Feed
from streampca.engine.runner import threads_for
from streampca.engine.tasks import Cuts
from streampca.moments.accumulator import DENSE_FILL
from streampca.moments.summariser import Method
from streampca.settings import Resources, Settings
from streampca.solvers.krylov import block_for
from streampca.sources.lazy import LazyMatrix
from streampca.sources.source import Source

# Rough rates, which only have to rank the solvers: operations, and bytes, in a second.
DENSE_RATE, SPARSE_RATE, _LOCAL_READ, _REMOTE_READ = 200e9, 40e9, 4e9, 2e8
# Below this many bytes, float32 products save too little to be worth a look.
_LEAST_FLOAT32 = 32 * MIB
# What the libraries that some inputs load take up.
_SPARSE_LIBRARIES, _PARQUET_LIBRARIES = 100e6, 80e6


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
    #: How many tasks share the rows that one has read.
    shares: int = 1
    #: Gram: the columns that are held at once; 0 if each task reads its own.
    staged_columns: int = 0
    #: Iterative: the most vectors in the basis.
    most_vectors: int = 0
    #: The tasks of a pass, if they are not the cuts of the rows.
    column_tasks: int = 0

    @property
    def fits(self) -> bool:
        return self.memory <= self.budget

    def summary(self) -> dict[str, Any]:
        return {
            "solver": self.solver,
            "reason": self.reason,
            "passes": self.passes,
            "tasks": self.column_tasks or self.cuts.number(),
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

    @property
    def budget(self) -> int:
        """What the arrays may take."""
        return int(self.resources.usable)

    def base_bytes(self, per_column: int) -> float:
        """What is held all through: the libraries, the caller's arrays and some for each column."""
        own = self.held + per_column * self.source.shape[1]
        return resident_bytes(self.source, self.resources) + own

    def block_bytes(self, rows: int) -> float:
        """The buffers that a block passes through after it is read."""
        feed, imputes = self.feed, self.settings.missing == "mean"
        copies = 1.25 + bool(feed.steps) + (feed.columns is not None) / 2 + 3 * imputes
        dense_row = feed.width * (6 if self.may_round else 8)
        row = dense_row if self.fill >= DENSE_FILL else tasks.row_bytes_of(self.source)
        # Each of a task's buffers is rounded up to whole huge pages.
        size = min(rows, self.source.shape[0]) * row * copies
        return size + min(2 * size, 8 * MIB)

    def busy(self, slots: int, task_count: int) -> int:
        """The tasks that will run at once."""
        return max(1, min(slots, threads_for(self.resources, self.source), task_count))


def is_rereadable(source: Source) -> bool:
    """Whether a second pass would be cheap, and would see the same values."""
    return source.is_local and not isinstance(source.first.matrix, LazyMatrix)


def resident_bytes(source: Source, resources: Resources) -> float:
    parquet = type(source.first.matrix).__name__ == "ParquetMatrix"
    sparse = any(one.matrix.nonzeros is not None for one in source.inputs)
    return resources.resident + sparse * _SPARSE_LIBRARIES + parquet * _PARQUET_LIBRARIES


def slots_in(room: float, task_bytes: float) -> int:
    return int(max(1, min(room // max(1, task_bytes), 2**16)))


def solve_seconds(size: int, count: int | None) -> float:
    whole = 25 * size**3 / DENSE_RATE
    return min(whole, size**2 * (40 * block_for(count or 64) / DENSE_RATE + 1e-8))
