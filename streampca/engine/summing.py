"""What one task of the summing pass does: read, hash and summarise its rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from streampca.arrays import as_slice, steps
from streampca.containers.base import Tally
from streampca.engine.feed import Feed, Piece
from streampca.engine.journal import storable
from streampca.engine.runner import Job, Runner
from streampca.ledger import Digest
from streampca.moments.summariser import Method, Rows, Summariser
from streampca.moments.summary import Gaps, Moments, merge
from streampca.sources.matrix import row_slice


@dataclass(frozen=True, eq=False)
class Part:
    """What a pass has found in some rows."""

    moments: Moments
    #: For each piece: its first row in the source, its length, and its two hashes.
    hashes: tuple[tuple[int, int, str, str], ...] = ()
    absent_chunks: int = 0


storable(Part, Moments, Gaps)


@dataclass
class _Reading:
    """What a task learns of its pieces beside their values."""

    tally: Tally = field(default_factory=Tally)
    hashes: list[tuple[int, int, str, str]] = field(default_factory=list)

    def part(self, moments: Moments) -> Part:
        return Part(moments, tuple(self.hashes), self.tally.absent_chunks)


_Loaded = tuple[list[tuple[Piece, Rows]], _Reading]


@dataclass(frozen=True)
class Summing:
    width: int
    method: Method
    block_rows: int
    hashed: bool
    #: Weights that lie in the file are a part of its content.
    weights_hashed: bool
    #: How many tasks share the rows that one has read.
    shares: int = 1

    def job(self, runner: Runner, feed: Feed, rows: range) -> Job:
        if self.shares == 1:
            return feed.job(runner, self.summarise, rows)
        loading = feed.job(runner, self._load, rows)
        shares = (partial(self._summarise_share, number) for number in range(self.shares))
        jobs = [runner.task(share, loading.key, graph=loading.graph) for share in shares]
        return runner.tree(jobs, self.merge)

    def summarise(self, pieces: list[Piece], start: Moments | None = None) -> Part:
        summariser = Summariser(self.width, self.method, self.block_rows, pieces[0].first, start)
        reading = _Reading()
        for piece in pieces:
            for rows in self._prepared(piece, reading):
                summariser.add(rows)
        return reading.part(summariser.result())

    def merge(self, first: Part, second: Part, consume: bool) -> Part:
        moments = merge(first.moments, second.moments, self.method.missing, consume=consume)
        absent = first.absent_chunks + second.absent_chunks
        return Part(moments, first.hashes + second.hashes, absent)

    def _prepared(self, piece: Piece, reading: _Reading) -> Iterator[Rows]:
        if self.hashed:  # A hash covers every column, used or not.
            return map(piece.prepare, self._hashing(piece, self.block_rows, reading))
        return piece.prepared(self.block_rows, reading.tally)

    def _stored(self, piece: Piece, step: int, reading: _Reading) -> Iterator[Rows]:
        if self.hashed:
            return self._hashing(piece, step, reading)
        return piece.stored(step, reading.tally)

    def _hashing(self, piece: Piece, step: int, reading: _Reading) -> Iterator[Rows]:
        whole, head = Digest(), Digest()
        for rows in piece.stored(step, reading.tally):
            if rows.first == piece.first:
                head.add(row_slice(rows.values, slice(0, 1)))
            whole.add(rows.values, rows.weights if self.weights_hashed else None)
            yield rows
        reading.hashes.append((piece.first, len(piece.rows), whole.text(), head.text()))

    def _load(self, pieces: list[Piece]) -> _Loaded:
        reading = _Reading()
        blocks = [
            (piece, rows.lasting(len(piece.rows)))
            for piece in pieces
            for rows in self._stored(piece, len(piece.rows), reading)
        ]
        return blocks, reading

    def _summarise_share(self, number: int, loaded: _Loaded) -> Part:
        blocks, reading = loaded
        seed = blocks[0][1].first + number
        summariser = Summariser(self.width, self.method, self.block_rows, seed)
        for piece, rows in blocks:
            own = range(len(rows) * number // self.shares, len(rows) * (number + 1) // self.shares)
            for part in map(as_slice, steps(own, self.block_rows)):
                weights = None if rows.weights is None else rows.weights[part]
                block = Rows(row_slice(rows.values, part), weights, rows.first + part.start)
                summariser.add(piece.prepare(block))
        return (_Reading() if number else reading).part(summariser.result())
