"""The ledger: which rows of which files a model holds."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import xxhash

from streampca.arrays import Array, Block, is_sparse
from streampca.errors import ModelError, listing


class Digest:
    """The xxh3-128 hash of some rows, whatever the blocks that they came in."""

    def __init__(self) -> None:
        self._values, self._indices, self._lengths, self._weights = (
            xxhash.xxh3_128() for _ in range(4)
        )

    def add(self, block: Block, weights: Array | None = None) -> None:
        if is_sparse(block):
            self._values.update(block.data.astype(np.float64, copy=False).data)
            self._indices.update(block.indices.astype(np.int32, copy=False).data)
            self._lengths.update(np.diff(block.indptr).astype(np.int32, copy=False).data)
        else:
            self._values.update(np.ascontiguousarray(block).data)
        if weights is not None:
            self._weights.update(np.ascontiguousarray(weights).data)

    def text(self) -> str:
        parts = (self._values, self._indices, self._lengths, self._weights)
        return xxhash.xxh3_128_hexdigest(b"".join(part.digest() for part in parts))


class Segment(NamedTuple):
    """A range of an input's rows, with the hash of all of them and of the first alone."""

    start: int
    stop: int
    digest: str
    #: Differs only where the content does, so it rules most look-alikes out for one row's cost.
    head: str

    def overlaps(self, other: "Segment") -> bool:
        return self.start < other.stop and other.start < self.stop


@dataclass(frozen=True)
class Entry:
    """One array in one file."""

    name: str
    key: str
    #: Whether the key was left to the format's default.
    default_key: bool
    #: The file's stamp when its content was last known; "" if that is in doubt.
    stamp: str
    companions: Sequence[str]
    #: All the rows that it had then, and those of them that the model holds.
    rows: int
    segments: Sequence[Segment]
    #: The rows that came in under this name, and not under the name of a copy.
    counted: int

    @property
    def held(self) -> int:
        return sum(segment.stop - segment.start for segment in self.segments)

    @property
    def is_whole(self) -> bool:
        return self.held == self.rows

    def __str__(self) -> str:
        return f"{self.name}:{self.key}" if self.key else self.name


@dataclass(frozen=True)
class Shard:
    #: Tells one job array from another.
    job: str
    number: int
    count: int


@dataclass(frozen=True)
class Ledger:
    entries: Sequence[Entry] = ()
    #: Set while the sums are one part of a job array.
    shard: Shard | None = None

    def recording(self, entries: Iterable[Entry]) -> "Ledger":
        """With these entries in place of any of the same name and key."""
        fresh = {(entry.name, entry.key): entry for entry in entries}
        kept = [entry for entry in self.entries if not _superseded(entry, fresh)]
        return replace(self, entries=(*kept, *fresh.values()))

    def as_json(self) -> dict[str, Any]:
        return {"entries": list(map(vars, self.entries)), "shard": self.shard and vars(self.shard)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Ledger":
        entries = [
            Entry(**entry | {"segments": [Segment(*one) for one in entry["segments"]]})
            for entry in stored["entries"]
        ]
        return cls(entries, stored["shard"] and Shard(**stored["shard"]))


def _superseded(entry: Entry, fresh: dict[tuple[str, str], Entry]) -> bool:
    # One name can have held other content too, in a part that was merged. That record stays.
    newer = fresh.get((entry.name, entry.key))
    return newer is not None and set(entry.segments) <= set(newer.segments)


def disjoint(segments: Iterable[Segment]) -> list[Segment]:
    """The segments in order, without any that overlaps an earlier one."""
    kept: list[Segment] = []
    for segment in sorted(segments, key=lambda one: (one.start, -one.stop)):
        if not kept or segment.start >= kept[-1].stop:
            kept.append(segment)
    return kept


def combine(ledgers: Sequence[Ledger], names: Sequence[str]) -> Ledger:
    """The ledger of merged parts, which must not overlap nor leave out a shard."""
    _check_shards(ledgers, names)
    suspects: dict[Any, list[tuple[int, Entry]]] = defaultdict(list)
    for part, ledger in enumerate(ledgers):
        for entry in (entry for entry in ledger.entries if entry.segments):
            suspects[entry.name, entry.key].append((part, entry))
            suspects[entry.segments[0].start, entry.segments[0].head].append((part, entry))
    for group in suspects.values():
        for (first, one), (second, other) in combinations(group, 2):
            if (
                not _same_run(ledgers[first], ledgers[second])
                and first != second
                and _repeats(one, other)
            ):
                copy = "" if one.name == other.name else f" (also named {other})"
                raise ModelError(
                    f"{names[first]} and {names[second]} overlap: both hold rows of {one}{copy}. "
                    "Leave one of them out."
                )
    return Ledger(_joined([entry for ledger in ledgers for entry in ledger.entries]))


def _same_run(first: Ledger, second: Ledger) -> bool:
    return bool(first.shard and second.shard and first.shard.job == second.shard.job)


def _repeats(one: Entry, other: Entry) -> bool:
    if (one.name, one.key) != (other.name, other.key):
        shorter, longer = sorted((set(one.segments), set(other.segments)), key=len)
        return shorter <= longer
    clash = any(a.overlaps(b) for a in one.segments for b in other.segments)
    first, second = one.segments[0], other.segments[0]
    # A name that is used again for other data, as a staging file's is, repeats nothing.
    return clash and not (first.start == second.start and first.head != second.head)


def _joined(entries: list[Entry]) -> list[Entry]:
    """One entry for each input that was fitted in parts."""
    found: dict[Any, Entry] = {}
    for position, entry in enumerate(entries):
        key: Any = entry.name, entry.key
        if (earlier := found.get(key)) is None:
            found[key] = entry
            continue
        segments = disjoint([*earlier.segments, *entry.segments])
        if len(segments) < len(earlier.segments) + len(entry.segments):
            found[position] = entry
        else:
            stamp = entry.stamp if entry.stamp == earlier.stamp else ""
            counted = earlier.counted + entry.counted
            found[key] = replace(entry, segments=segments, stamp=stamp, counted=counted)
    return list(found.values())


def _check_shards(ledgers: Sequence[Ledger], names: Sequence[str]) -> None:
    jobs: dict[tuple[str, int], dict[int, str]] = defaultdict(dict)
    for ledger, name in zip(ledgers, names, strict=True):
        if shard := ledger.shard:
            parts = jobs[shard.job, shard.count]
            if shard.number in parts:
                raise ModelError(
                    f"{parts[shard.number]} and {name} overlap: both are shard "
                    f"{shard.number}/{shard.count} of one job. Leave one of them out."
                )
            parts[shard.number] = name
    for (_, count), parts in jobs.items():
        if absent := [f"{number}/{count}" for number in range(count) if number not in parts]:
            raise ModelError(
                f"The shards beside {next(iter(parts.values()))} have a part missing: "
                f"{listing(absent)}. Fit it on the same inputs, and merge them all."
            )
