"""Whether some sums hold every row of others, so that those may be replaced."""

from collections import defaultdict

import numpy as np

from streampca.model.ledger import Segment
from streampca.model.sums import Sums
from streampca.moments.moments import Moments

# Merging the same parts in another order moves the sums by no more than this share.
_ROUNDING = 1e-12


def holds_all_rows(whole: Sums, part: Sums) -> bool:
    """Rows from memory are in no ledger, so only equal sums can vouch for them."""
    moments, entries = part.moments, part.ledger.entries
    offered = moments.rows + moments.empty_rows + moments.incomplete_rows
    if offered > sum(entry.counted for entry in entries):
        return _are_equal(whole.moments, moments)
    hashed: set[Segment] = set()
    by_version: dict[tuple[str, str, str], list[Segment]] = defaultdict(list)
    for entry in whole.ledger.entries:
        hashed.update(entry.segments)
        if entry.stamp:
            by_version[entry.name, entry.key, entry.stamp] += entry.segments
    return all(
        segment in hashed or _covers(by_version[entry.name, entry.key, entry.stamp], segment)
        for entry in entries
        for segment in entry.segments
    )


def _covers(segments: list[Segment], wanted: Segment) -> bool:
    reached = wanted.start
    for segment in sorted(segments):
        if segment.start <= reached:
            reached = max(reached, segment.stop)
    return reached >= wanted.stop


def _are_equal(one: Moments, other: Moments) -> bool:
    if (one.rows, one.scatter.shape) != (other.rows, other.scatter.shape):
        return False
    means = [moments.origin + moments.offset for moments in (one, other)]
    squares = [moments.scatter.diagonal() for moments in (one, other)]
    return all(np.allclose(a, b, rtol=_ROUNDING, atol=0) for a, b in (means, squares))
