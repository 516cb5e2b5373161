"""Finding which rows of some inputs a model already holds, by their content."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

from streampca.arrays import MIB, ceil_div
from streampca.containers.base import Tally
from streampca.engine.feed import Piece
from streampca.engine.plan import resident_bytes
from streampca.engine.run import Run
from streampca.engine.runner import running
from streampca.engine.tasks import reading_bytes, streaming_rows
from streampca.errors import InputError
from streampca.ledger import Digest, Entry, Ledger, Segment, disjoint
from streampca.sources.input import Input
from streampca.sources.matrix import row_slice
from streampca.sources.source import Source
from streampca.sources.weights import Weights

#: The hash of each range of rows that was asked for.
Hashes = dict[tuple[Input, int, int], str]


@dataclass(frozen=True)
class Holding:
    """What the model holds of one input."""

    segments: Sequence[Segment] = ()
    #: The entry under which it was counted, if that has another name.
    original: Entry | None = None


def holdings(
    run: Run, source: Source, ledger: Ledger, weights: Weights | None, trust_appends: bool
) -> dict[Input, Holding]:
    """Refuses an input whose counted rows have changed. `weights` are those in the files."""
    named, by_head = defaultdict(list), defaultdict(list)
    for entry in (entry for entry in ledger.entries if entry.segments):
        named[entry.name, entry.key].append(entry)
        by_head[entry.segments[0].start, entry.segments[0].head].append(entry)
    own = {
        one: named[one.origin.location.identity, one.origin.key]
        for one in source.inputs
        if one.origin
    }
    trusted = {
        one: own[one][-1]
        for one in own
        if own[one] and _is_trusted(one, own[one][-1], trust_appends)
    }
    doubted = [one for one in own if one not in trusted]
    first_rows = {start for start, _ in by_head}
    probes = [
        (one, row, row + 1) for one in doubted for row in first_rows if row < one.matrix.shape[0]
    ]
    suspects: dict[Input, list[Entry]] = defaultdict(list)
    for (one, row, _), head in _hashes(run, source, probes, None).items():
        suspects[one] += by_head.get((row, head), ())
    ranges = {
        (one, part.start, part.stop)
        for one in doubted
        for entry in suspects[one]
        for part in _within(entry, one)
    }
    hashes = _hashes(run, source, ranges, weights, counted=True)
    matches = {
        one: [entry for entry in suspects[one] if _matches(entry, one, hashes)] for one in doubted
    }
    claimed = {id(entry) for one in doubted for entry in matches[one] if entry not in own[one]}
    found = {one: Holding(entry.segments) for one, entry in trusted.items()}
    return found | {one: _holding(one, own[one], matches[one], claimed) for one in doubted}


def _is_trusted(one: Input, entry: Entry, trust_appends: bool) -> bool:
    assert one.origin
    return entry.stamp == one.origin.stamp or (trust_appends and one.matrix.shape[0] > entry.rows)


def _within(entry: Entry, one: Input) -> list[Segment]:
    """The entry's segments that the input would hold if it were that file, now or earlier."""
    rows = one.matrix.shape[0]
    segments = [segment for segment in entry.segments if segment.start < rows]
    return segments if segments and segments[-1].stop <= rows else []


def _matches(entry: Entry, one: Input, hashes: Hashes) -> bool:
    segments = _within(entry, one)
    return bool(segments) and all(
        hashes[one, part.start, part.stop] == part.digest for part in segments
    )


def _holding(one: Input, own: list[Entry], matches: list[Entry], claimed: set[int]) -> Holding:
    segments = disjoint(segment for entry in matches for segment in _within(entry, one))
    intact = any(
        entry in matches and len(_within(entry, one)) == len(entry.segments) for entry in own
    )
    whole = sum(segment.stop - segment.start for segment in segments) == one.matrix.shape[0]
    swapped = whole and all(id(entry) in claimed for entry in own)
    if own and not (intact or swapped):
        raise InputError(
            f"{one.name}: rows that the model already holds have changed, and old rows cannot be "
            "taken out of its sums. The model is as it was. If this is new data, give it a new "
            "name. If it is a correction, fit again; or keep one 'fit --partial' for each day, fit "
            "the changed day again, and 'merge' the parts."
        )
    return Holding(segments, None if intact or not matches else matches[0])


def _hashes(
    run: Run,
    source: Source,
    ranges: Iterable[tuple[Input, int, int]],
    weights: Weights | None,
    counted: bool = False,
) -> Hashes:
    """Ranges that start at one row are hashed in one read."""
    stops = defaultdict(set)
    for one, start, stop in ranges:
        stops[one, start].add(stop)
    if not stops:
        return {}
    reads = [
        (
            Piece(
                one.name,
                one.matrix,
                range(start, max(ends)),
                start,
                weights=weights[one] if weights else None,
            ),
            sorted(ends),
        )
        for (one, start), ends in stops.items()
    ]
    rows, step = sum(len(piece.rows) for piece, _ in reads), streaming_rows(source)
    run.notes["rows_verified"] = run.notes.get("rows_verified", 0) + rows * counted
    task_bytes = reading_bytes(source, max(len(piece.rows) for piece, _ in reads), step)
    room = (run.resources.budget - resident_bytes(source, run.resources)) / 2
    slots = max(1, int(room / max(task_bytes, MIB)))
    remaining = iter(reads)
    batches = iter(lambda: list(islice(remaining, ceil_div(len(reads), 64))), [])
    with running(run.resources, source, slots) as runner:
        jobs = (runner.task(partial(_hash_ranges, batch, step)) for batch in batches)
        digests = [found for batch in runner.results(jobs, 1, lambda: None) for found in batch]
    return {
        (one, start, stop): digest
        for (one, start), found in zip(stops, digests, strict=True)
        for stop, digest in found.items()
    }


def _hash_ranges(reads: list[tuple[Piece, list[int]]], step: int) -> list[dict[int, str]]:
    return [_hash_prefixes(piece, stops, step) for piece, stops in reads]


def _hash_prefixes(piece: Piece, stops: list[int], step: int) -> dict[int, str]:
    digest, found = Digest(), {}
    for rows in piece.stored(step, Tally()):
        end, start = rows.first + len(rows), rows.first
        for stop in [*(stop for stop in stops if start < stop < end), end]:
            part = slice(start - rows.first, stop - rows.first)
            digest.add(
                row_slice(rows.values, part), None if rows.weights is None else rows.weights[part]
            )
            if stop in stops:
                found[stop] = digest.text()
            start = stop
    return found
