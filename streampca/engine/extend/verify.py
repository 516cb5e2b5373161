"""Finding which rows of some inputs a model already holds, by their content."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from streampca.arrays import MIB, ceil_div, split_range
from streampca.engine.execute.cuts import streaming_rows
from streampca.engine.execute.feed import Feed, Piece
from streampca.engine.execute.passes import Pass, Task
from streampca.engine.execute.run import Run
from streampca.engine.fit.plan import slots_in
from streampca.errors import InputError
from streampca.model.ledger import Digest, Entry, Ledger, Segment, disjoint
from streampca.model.sums import Sums
from streampca.sources.input import Input, Reading
from streampca.sources.opening import open_files
from streampca.sources.source import Source, Span
from streampca.sources.weights import Weights, weights_of
from streampca.storage.locations import Location

# Reads are dealt out to about this many tasks, which keeps the cores even.
_TASKS = 64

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
    spans = tuple(Span(one, range(start, max(ends))) for (one, start), ends in stops.items())
    feed = Feed(Source(spans), source.features, weights=weights)
    ends, starts, block_rows = list(stops.values()), feed.source.starts, streaming_rows(source)
    run.notes["rows_verified"] = run.notes.get("rows_verified", 0) + starts[-1] * counted
    reading = source.reading_bytes(max(len(span.rows) for span in spans), block_rows)
    room = run.resources.usable - run.resources.resident - source.library_bytes
    tasks = (
        Task(
            partial(_hash_pieces, ends[own.start : own.stop], block_rows),
            feed.pieces,
            range(starts[own.start], starts[own.stop]),
        )
        for own in split_range(range(len(spans)), ceil_div(len(spans), _TASKS))
    )
    slots = slots_in(room / 2, max(reading, MIB))  # The other half is for the sums.
    with Pass.over(run, "Checking", feed, slots, reads=0) as one_pass:
        digests = [found for _, each in one_pass.map(tasks) for found in each]
    return {
        (one, start, stop): digest
        for (one, start), found in zip(stops, digests, strict=True)
        for stop, digest in found.items()
    }


def _hash_pieces(stops: list[set[int]], block_rows: int, pieces: list[Piece]) -> list[dict]:
    return [_hash_prefixes(*pair, block_rows) for pair in zip(pieces, stops, strict=True)]


def _hash_prefixes(piece: Piece, stops: set[int], block_rows: int) -> dict[int, str]:
    """The hash of a piece's rows up to each of some rows of its input."""
    digest, found, first = Digest(), {}, piece.rows.start
    for rows in piece.stored(block_rows):
        start, end = first, first + len(rows)
        for stop in [*sorted(stop for stop in stops if first < stop < end), end]:
            run = rows[start - first : stop - first]
            digest.add(run.values, run.weights)
            if stop in stops:
                found[stop] = digest.text()
            start = stop
        first = end
    return found


def check_one_version(run: Run, sums: Sums, entry: Entry) -> None:
    """Shards saw other stamps on a file. Each may have had a copy, or it changed between them."""
    if (location := Location.of(entry.name)).is_remote or not location.exists():
        return
    source = open_files([location], sums.recipe.reading(Reading(entry.key or None)))
    try:
        holdings(run, source, sums.ledger, weights_of(source, sums.recipe.weight_key), False)
    except InputError:
        raise InputError(
            f"{entry}: it changed while the shards ran, so they hold a mix of old and new rows. "
            "Fit the shards again."
        ) from None
