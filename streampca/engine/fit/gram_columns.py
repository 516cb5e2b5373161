"""Reading a source by columns, for the Gram solver."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from streampca.arrays import Array, Block, as_slice, is_sparse, split_range, stacked
from streampca.engine.execute.feed import Feed, Piece
from streampca.engine.execute.passes import Pass, Task, Wave
from streampca.engine.fit import costs
from streampca.engine.fit.gram_plan import column_tasks, product_columns
from streampca.engine.fit.plan import Plan
from streampca.sources.matrix import HeldMatrix

#: Takes all the rows of a task's columns, a few columns at a time.
ColumnWork = Callable[[Iterator[Array]], Any]


@dataclass
class ColumnReader:
    """Where columns are cheap to read apart, each task reads its own.

    Elsewhere, as in files chunked by row, as many columns as the budget allows are staged: read
    once, in parallel by rows, and shared by the tasks. A stage of all columns serves both passes.
    """

    feed: Feed
    plan: Plan
    _staged: tuple[range, Block] | None = None

    def waves(self, one_pass: Pass, work_on: Callable[[range], ColumnWork]) -> Iterator[Wave]:
        """The tasks, in the order of their columns."""
        width = self.feed.width
        for stage in split_range(range(width), self.plan.staged_columns or width):
            tasks = column_tasks(stage)
            for wave in map(as_slice, split_range(range(len(tasks)), costs.GRAM_WAVE)):
                yield [self._task(one_pass, stage, own, work_on(own)) for own in tasks[wave]]

    def _task(self, one_pass: Pass, stage: range, columns: range, work: ColumnWork) -> Task:
        rows, extent = range(self.feed.source.shape[0]), len(columns) / self.feed.width
        if self.plan.staged_columns:
            staged = partial(self._staged_pieces, one_pass, stage, columns)
            return Task(partial(_on_staged, work), staged, rows, extent)
        feed = replace(self.feed.keeping(as_slice(columns)), weights=None)
        return Task(partial(_on_pieces, work, len(columns)), feed.pieces, rows, extent)

    def _staged_pieces(
        self, one_pass: Pass, stage: range, columns: range, rows: range
    ) -> list[Piece]:
        if self._staged is None or self._staged[0] != stage:
            self._staged = None
            self._staged = stage, self._stage(one_pass, stage)
        block = self._staged[1][:, as_slice(columns, stage.start)]
        return [Piece(self.feed.source.name, HeldMatrix.of(block), rows, 0)]

    def _stage(self, one_pass: Pass, columns: range) -> Block:
        feed = replace(self.feed.keeping(as_slice(columns)), weights=None)
        read = partial(_read_rows, self.plan.block_rows)
        blocks = one_pass.map(Task(read, feed.pieces, rows, 0) for rows in self.plan.cuts.ranges())
        if feed.source.is_sparse:
            return stacked([block for _, block in blocks]).tocsc()
        dtype = np.float64 if feed.steps else feed.source.dtype
        held = np.empty((feed.source.shape[0], len(columns)), dtype)
        for rows, block in blocks:
            held[as_slice(rows)] = block.toarray() if is_sparse(block) else block
        return held


def _read_rows(block_rows: int, pieces: list[Piece]) -> Block:
    return stacked([rows.values.copy() for piece in pieces for rows in piece.prepared(block_rows)])


def _on_pieces(work: ColumnWork, width: int, pieces: list[Piece]) -> Any:
    return work(_read_columns(pieces, width))


def _on_staged(work: ColumnWork, pieces: list[Any]) -> Any:
    return work(_dense_blocks(pieces[0].matrix.values))


def _read_columns(pieces: list[Piece], width: int) -> Iterator[Array]:
    height = sum(len(piece.rows) for piece in pieces)
    at_once = costs.GRAM_PRODUCTS_PER_READ * product_columns(height)
    for columns in split_range(range(width), at_once):
        blocks = []
        for piece in pieces:
            pick = np.array(columns) if piece.pick is None else piece.pick[as_slice(columns)]
            for rows in replace(piece, pick=pick).prepared(height):
                blocks.append(rows.lasting(len(piece.rows)).values)
        yield from _dense_blocks(stacked(blocks))


def _dense_blocks(block: Block) -> Iterator[Array]:
    block = block.tocsc() if is_sparse(block) else block
    for columns in split_range(range(block.shape[1]), product_columns(block.shape[0])):
        narrow = block[:, as_slice(columns)]
        yield narrow.toarray(order="C") if is_sparse(narrow) else narrow
