"""Reading a source by columns, for the Gram solver."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from streampca.arrays import Array, Block, as_slice, is_sparse, stacked, steps
from streampca.containers.base import Tally
from streampca.engine.feed import Feed, Piece
from streampca.engine.plan import Plan
from streampca.engine.plan.gram import gram_step, gram_tasks
from streampca.engine.runner import Runner

#: Gives all the rows of a task's columns, a few columns at a time, on the worker.
Loader: TypeAlias = Callable[[Tally], Iterator[Array]]


@dataclass
class ColumnReader:
    """Where columns are cheap to read apart, each task reads its own.

    Elsewhere, as in files chunked by row, as wide a band as the budget allows is read once, in
    parallel by rows, and the tasks share it. A band that holds every column serves both passes.
    """

    feed: Feed
    plan: Plan
    absent_chunks: int = 0
    _held: tuple[range, Block] | None = None

    def bands(self) -> list[range]:
        return list(steps(range(self.feed.width), self.plan.staged_columns or self.feed.width))

    def tasks(self, band: range) -> list[range]:
        return [band[as_slice(task)] for task in gram_tasks(len(band))]

    def loader(
        self, runner: Runner, band: range, on_wait: Callable[[], None], task: range
    ) -> Loader:
        if not self.plan.staged_columns:
            rows = range(self.feed.source.shape[0])
            return partial(_read, self.feed.keeping(as_slice(task)).pieces(rows), task)
        if self._held is None or self._held[0] != band:
            self._held = None
            self._held = band, self._stage(runner, band, on_wait)
        return partial(_in_steps, self._held[1][:, as_slice(task, band.start)])

    def _stage(self, runner: Runner, band: range, on_wait: Callable[[], None]) -> Block:
        feed, ranges = self.feed.keeping(as_slice(band)), list(self.plan.cuts.ranges())
        feed = replace(feed, weights=None)
        jobs = (
            feed.job(runner, partial(_read_rows, self.plan.block_rows), rows) for rows in ranges
        )
        dtype = np.float64 if feed.steps else feed.source.dtype
        held, sparse_parts = np.empty((feed.source.shape[0], len(band)), dtype), []
        all_sparse = all(one.matrix.nonzeros is not None for one in feed.source.inputs)
        for rows, (block, absent) in zip(ranges, runner.results(jobs, 1, on_wait), strict=True):
            self.absent_chunks += absent
            if all_sparse:
                sparse_parts.append(block)
            else:
                held[as_slice(rows)] = block.toarray() if is_sparse(block) else block
        return stacked(sparse_parts).tocsc() if all_sparse else held


def _read_rows(step: int, pieces: list[Piece]) -> tuple[Block, int]:
    tally = Tally()
    blocks = [rows.values.copy() for piece in pieces for rows in piece.prepared(step, tally)]
    return stacked(blocks), tally.absent_chunks


def _read(pieces: list[Piece], task: range, tally: Tally) -> Iterator[Array]:
    rows = sum(len(piece.rows) for piece in pieces)
    for part in steps(range(len(task)), 4 * gram_step(rows)):
        blocks = []
        for piece in pieces:
            pick = np.array(part) if piece.pick is None else piece.pick[as_slice(part)]
            for found in replace(piece, pick=pick, weights=None).prepared(rows, tally):
                blocks.append(found.lasting(len(piece.rows)).values)
        yield from _in_steps(stacked(blocks), tally)


def _in_steps(block: Block, tally: Tally) -> Iterator[Array]:
    block = block.tocsc() if is_sparse(block) else block
    for columns in steps(range(block.shape[1]), gram_step(block.shape[0])):
        part = block[:, as_slice(columns)]
        yield part.toarray(order="C") if is_sparse(part) else part
