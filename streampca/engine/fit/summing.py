"""The pass that sums the rows, and hashes them for the ledger as they go by."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from streampca.arrays import as_slice, split_range
from streampca.engine.execute.checkpoint import storable
from streampca.engine.execute.feed import Piece
from streampca.engine.execute.passes import Pass, Task
from streampca.engine.fit import costs
from streampca.engine.fit.planned import PlannedFit
from streampca.model.ledger import Digest, Segment
from streampca.moments.accumulator import Method
from streampca.moments.buffer import Rows
from streampca.moments.moments import Gaps, Moments, merge
from streampca.moments.summariser import Summariser


@dataclass(frozen=True, eq=False)
class Summed:
    """What a pass has found in some rows."""

    moments: Moments
    #: For each piece: its first row in the source, the row after its last, and its two hashes.
    hashes: tuple[tuple[int, int, str, str], ...] = ()

    @property
    def segments(self) -> list[Segment]:
        return [Segment(*one) for one in self.hashes]


storable(Summed, Moments, Gaps)


def sum_rows(
    one_pass: Pass, fit: PlannedFit, pieces: Callable[[range], list[Piece]], start: Summed | None
) -> Summed:
    """Add the feed's rows to `start`, which a plan in place writes over."""
    plan, summing = fit.plan, _Summing.of(fit)
    work = summing.load if plan.in_place else summing.summarise
    waves = ([Task(work, pieces, rows) for rows in wave] for wave in plan.cuts.waves())
    if plan.in_place:
        return one_pass.fold_in_place("sums", waves, summing.add, start)
    is_small = plan.method.diagonal or 8 * fit.feed.width**2 <= costs.SMALL_SUMS
    return one_pass.fold("sums", waves, summing.merge, start, ahead=is_small)


_Hashes = list[tuple[int, int, str, str]]
_Loaded = tuple[list[tuple[Piece, Rows]], _Hashes]


@dataclass(frozen=True)
class _Summing:
    """What a task of this pass does."""

    width: int
    method: Method
    block_rows: int
    threads: int
    is_hashed: bool
    #: Weights that lie in the file are a part of its content.
    are_weights_hashed: bool

    @classmethod
    def of(cls, fit: PlannedFit) -> "_Summing":
        hashed = bool(fit.feed.source.origins), fit.recipe.weight_key is not None
        return cls(fit.feed.width, fit.plan.method, fit.plan.block_rows, fit.plan.threads, *hashed)

    def summarise(self, pieces: list[Piece]) -> Summed:
        summariser = self._summariser(pieces[0].first, None)
        hashes: _Hashes = []
        for piece in pieces:
            # A hash covers every column, used or not.
            hashing = map(piece.prepare, self._stored(piece, self.block_rows, hashes))
            for rows in hashing if self.is_hashed else piece.prepared(self.block_rows):
                summariser.add(rows)
        return Summed(summariser.result(), tuple(hashes))

    def merge(self, first: Summed, second: Summed, consume: bool) -> Summed:
        moments = merge(first.moments, second.moments, self.method.missing, consume=consume)
        return Summed(moments, first.hashes + second.hashes)

    def load(self, pieces: list[Piece]) -> _Loaded:
        hashes: _Hashes = []
        blocks = [
            (piece, rows.lasting(len(piece.rows)))
            for piece in pieces
            for rows in self._stored(piece, len(piece.rows), hashes)
        ]
        return blocks, hashes

    def add(self, total: Summed | None, loaded: Iterator[tuple[range, _Loaded]]) -> Summed:
        hashes, summariser = list(total.hashes if total else ()), None
        for task_rows, (blocks, more_hashes) in loaded:
            summariser = summariser or self._summariser(task_rows.start, total)
            hashes += more_hashes
            while blocks:  # Each is let go once it is added, before the next task reads.
                self._add_in_blocks(summariser, *blocks.pop(0))
        assert summariser
        return Summed(summariser.result(), tuple(hashes))

    def _summariser(self, seed: int, total: Summed | None) -> Summariser:
        start = total.moments if total else None
        return Summariser(self.width, self.method, self.block_rows, seed, start, self.threads)

    def _add_in_blocks(self, summariser: Summariser, piece: Piece, rows: Rows) -> None:
        for block in split_range(range(len(rows)), self.block_rows):
            summariser.add(piece.prepare(rows[as_slice(block)]))

    def _stored(self, piece: Piece, block_rows: int, hashes: _Hashes) -> Iterator[Rows]:
        whole, head = Digest(), Digest()
        for rows in piece.stored(block_rows):
            if self.is_hashed and rows.first == piece.first:
                head.add(rows[0:1].values)
            if self.is_hashed:
                whole.add(rows.values, rows.weights if self.are_weights_hashed else None)
            yield rows
        if self.is_hashed:
            hashes.append((piece.first, piece.first + len(piece.rows), whole.text(), head.text()))
