"""What a task reads: pieces of a source, with their weights, preprocessing and columns."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from streampca.arrays import Array, Block, is_real
from streampca.containers.base import Tally
from streampca.engine.runner import Job, Runner
from streampca.errors import InputError, StorageError
from streampca.locations import RETRY_PAUSES, reading
from streampca.moments.preprocess import prepare, sees_whole_rows
from streampca.moments.summariser import Rows
from streampca.moments.summary import BadValue
from streampca.recipe import Recipe
from streampca.sources.input import Input
from streampca.sources.labels import Features
from streampca.sources.lazy import LazyMatrix, computed
from streampca.sources.matrix import Matrix
from streampca.sources.source import Source, Span
from streampca.sources.weights import HeldWeights, Weights

_FINDINGS = {
    "gap": "is missing (NaN). Set missing to 'drop' to leave such rows out, or to 'mean' to fill "
    "them (--missing)",
    "infinity": "holds infinity. Replace it with a number, or with NaN to mark it as missing",
    "overflow": "or a row soon after it holds values whose sum overflows. Rescale the data",
    "log1p": "has a value of −1 or less, which log1p cannot take. Check the key and the steps",
    "sqrt": "has a negative value, which sqrt cannot take. Check the key and the steps",
}


@dataclass(frozen=True, eq=False)
class Piece:
    """Some rows of one input. It is all that a worker needs."""

    name: str
    matrix: Matrix
    rows: range
    #: Its first row's number in the source.
    first: int
    steps: tuple[str, ...] = ()
    pick: Array | None = None
    weights: Array | Callable[[range], Array] | None = None

    def stored(self, step: int, tally: Tally, columns: range | None = None) -> Iterator[Rows]:
        """The rows as they are stored."""
        weights, done = self.row_weights(), 0
        for block in self._blocks(columns or range(self.matrix.shape[1]), step, tally):
            own = None if weights is None else weights[done : done + block.shape[0]]
            yield Rows(block, own, self.first + done)
            done += block.shape[0]

    def prepare(self, rows: Rows) -> Rows:
        if not self.steps and self.pick is None:
            return rows
        return replace(rows, values=prepare(rows.values, self.steps, self.pick, rows.first))

    def prepared(self, step: int, tally: Tally) -> Iterator[Rows]:
        """The rows as the model sees them. Only the columns that matter are read."""
        if self.pick is None or sees_whole_rows(self.steps):
            return map(self.prepare, self.stored(step, tally))
        columns = range(self.pick.min(), self.pick.max() + 1)
        is_run = len(columns) == len(self.pick) and bool((np.diff(self.pick) == 1).all())
        narrow = replace(self, pick=None if is_run else self.pick - columns.start)
        return map(narrow.prepare, self.stored(step, tally, columns))

    def _blocks(self, columns: range, step: int, tally: Tally) -> Iterator[Block]:
        given, row, absent = 0, self.rows.start, tally.absent_chunks
        for pause in (*RETRY_PAUSES, None):
            try:
                with reading(self.name, f"rows {row:,} to {self.rows.stop - 1:,} cannot be read"):
                    # A retry starts over and skips, so that the blocks are the same ones.
                    for block in islice(
                        self.matrix.blocks(self.rows, columns, step, tally), given, None
                    ):
                        given += 1
                        yield block
                return
            except StorageError:
                if pause is None:
                    raise
                tally.absent_chunks = absent
                time.sleep(pause)

    def row_weights(self) -> Array | None:
        if self.weights is None:
            return None
        weights = self.weights(self.rows) if callable(self.weights) else self.weights
        if not is_real(weights.dtype):
            raise InputError(f"{self.name}: the sample weights are not numbers. Check their key.")
        if len(wrong := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
            raise InputError(
                f"{self.name}: row {self.rows[wrong[0]]:,} has the sample weight "
                f"{weights[wrong[0]]}. Weights must be finite and not negative."
            )
        return weights.astype(np.float64, copy=False)


@dataclass(frozen=True, eq=False)
class Feed:
    """A source as one model sees it. It stays with the client, and deals out the pieces."""

    source: Source
    features: Features
    steps: tuple[str, ...] = ()
    #: The positions, among the model's features, of the columns to keep; None for all.
    columns: Array | None = None
    #: Where each input keeps the model's features, if not in the same order.
    orders: Mapping[Input, Array | None] = field(default_factory=dict)
    weights: Weights | None = None

    @classmethod
    def for_fit(cls, source: Source, recipe: Recipe, weights: Weights | None, other: str) -> "Feed":
        recipe.check_meaning(source, other, joining=True)
        orders = source.aligned(recipe.features, other)
        return cls(
            source, recipe.features, recipe.settings.preprocess, recipe.selected, orders, weights
        )

    @property
    def width(self) -> int:
        return self.features.count if self.columns is None else len(self.columns)

    def keeping(self, columns: Array | slice) -> "Feed":
        """With only some of its present columns."""
        if self.columns is not None:
            return replace(self, columns=self.columns[columns])
        kept = np.arange(self.width)[columns]
        return self if len(kept) == self.width else replace(self, columns=kept)

    def pieces(self, rows: range) -> list[Piece]:
        pieces, first = [], rows.start
        for span in self.source.cover(rows):
            matrix, pick = span.input.matrix.narrowed(span.rows), self.pick(span.input)
            pieces.append(
                Piece(
                    span.input.name, matrix, span.rows, first, self.steps, pick, self._weights(span)
                )
            )
            first += len(span.rows)
        return pieces

    def pick(self, one: Input) -> Array | None:
        order = self.orders.get(one)
        return (
            self.columns
            if order is None
            else order
            if self.columns is None
            else order[self.columns]
        )

    def _weights(self, span: Span) -> Any:
        read = self.weights and self.weights[span.input]
        # Weights in a file are read by the worker; those in memory are sent.
        return (
            read(span.rows)
            if read and (span.input.origin is None or isinstance(read, HeldWeights))
            else read
        )

    def job(self, runner: Runner, function: Callable[..., Any], rows: range) -> Job:
        """A task that calls a function on the pieces of some rows."""
        pieces = self.pieces(rows)
        if not (pieces and isinstance(matrix := pieces[0].matrix, LazyMatrix)):
            return runner.task(partial(function, pieces))
        graph, keys, first_row = matrix.dependencies(pieces[0].rows)
        waiting = partial(_read_computed, function, replace(pieces[0], matrix=None), first_row)  # type: ignore[arg-type]
        return runner.task(waiting, *keys, graph=graph)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Give a bad value its file, its row there and its column's name."""
        try:
            yield
        except BadValue as bad:
            raise self._explained(bad) from None

    def _explained(self, bad: BadValue) -> InputError:
        span, row = self.source.locate(max(0, bad.row))
        place = f"row {row}"
        if bad.column is not None:
            pick = self.pick(span.input)
            column = span.input.features.describe(
                int(bad.column if pick is None else pick[bad.column])
            )
            place += f", {column}"
            if bad.row < 0:
                return InputError(
                    f"{self.source.name}: {column} has values, but is missing (NaN) in every row "
                    "that the model holds. Fit again with missing='mean', or without that column."
                )
        return InputError(f"{span.input.name}: {place} {_FINDINGS[bad.kind]}.")


def _read_computed(function: Callable[..., Any], piece: Piece, first_row: int, *blocks: Any) -> Any:
    return function([replace(piece, matrix=computed(list(blocks), first_row))])
