"""What a task reads: pieces of a source, with their weights, preprocessing and columns."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from streampca.arrays import Array, is_real
from streampca.errors import InputError
from streampca.model.recipe import Recipe
from streampca.moments.buffer import Rows
from streampca.moments.missing import BadValue
from streampca.moments.preprocess import prepare, sees_whole_rows
from streampca.sources.input import Input
from streampca.sources.labels import Features
from streampca.sources.matrix import Matrix
from streampca.sources.source import Source, Span
from streampca.sources.weights import HeldWeights, Weights
from streampca.storage.locations import read_errors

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

    def stored(self, block_rows: int, columns: range | None = None) -> Iterator[Rows]:
        """The rows as they are stored."""
        weights, done = self.row_weights(), 0
        columns = columns or range(self.matrix.shape[1])
        failure = f"rows {self.rows.start:,} to {self.rows.stop - 1:,} cannot be read"
        with read_errors(self.name, failure):
            for block in self.matrix.blocks(self.rows, columns, block_rows):
                own = None if weights is None else weights[done : done + block.shape[0]]
                yield Rows(block, own, self.first + done)
                done += block.shape[0]

    def prepare(self, rows: Rows) -> Rows:
        if not self.steps and self.pick is None:
            return rows
        return replace(rows, values=prepare(rows.values, self.steps, self.pick, rows.first))

    def prepared(self, block_rows: int) -> Iterator[Rows]:
        """The rows as the model sees them. Only the columns that matter are read."""
        if self.pick is None or sees_whole_rows(self.steps):
            return map(self.prepare, self.stored(block_rows))
        columns = range(self.pick.min(), self.pick.max() + 1)
        is_run = len(columns) == len(self.pick) and bool((np.diff(self.pick) == 1).all())
        narrow = replace(self, pick=None if is_run else self.pick - columns.start)
        return map(narrow.prepare, self.stored(block_rows, columns))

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
        """`other` is what messages call the recipe's side."""
        recipe.check_meaning(source, other, joining=True)
        steps = recipe.settings.preprocess
        # A first fit that names no columns must not drop those that only its later inputs have.
        is_settled = recipe.settings.named_columns or recipe.features is not source.features
        needed = recipe.columns() if is_settled and not sees_whole_rows(steps) else None
        orders = source.aligned(recipe.features, other, needed)
        return cls(source, recipe.features, steps, recipe.selected, orders, weights)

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
            one, weights = span.input, self._weights(span)
            matrix, pick = one.matrix.narrowed(span.rows), self.pick(one)
            pieces.append(Piece(one.name, matrix, span.rows, first, self.steps, pick, weights))
            first += len(span.rows)
        return pieces

    def pick(self, one: Input) -> Array | None:
        """Where an input keeps the columns that are wanted."""
        if (order := self.orders.get(one)) is None:
            return self.columns
        return order if self.columns is None else order[self.columns]

    def _weights(self, span: Span) -> Any:
        """Weights in a file are read by the worker. Those in memory are sent."""
        if not self.weights:
            return None
        read = self.weights[span.input]
        is_in_memory = span.input.origin is None or isinstance(read, HeldWeights)
        return read(span.rows) if is_in_memory else read

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Give a bad value its file, its row there and its column's name."""
        try:
            yield
        except BadValue as bad:
            raise self._explained(bad) from None

    def _explained(self, bad: BadValue) -> InputError:
        span, row = self.source.locate(bad.row or 0)
        if bad.column is None:
            return InputError(f"{span.input.name}: row {row} {_FINDINGS[bad.kind]}.")
        pick = self.pick(span.input)
        column = span.input.features.describe(int(bad.column if pick is None else pick[bad.column]))
        if bad.row is None:
            return InputError(
                f"{self.source.name}: {column} has values, but is missing (NaN) in every row "
                "that the model holds. Fit again with missing='mean', or without that column."
            )
        return InputError(f"{span.input.name}: row {row}, {column} {_FINDINGS[bad.kind]}.")
