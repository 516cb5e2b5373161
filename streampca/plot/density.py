"""Counts of points on a grid, and the choice of a frame that outliers cannot spoil."""

from dataclasses import dataclass

import numpy as np

from streampca.arrays import Array, ceil_div

# Fewer points than this have no bulk to tell an outlier from.
_FEWEST_TO_TRIM = 20


def frame_of(sample: Array, low: float, high: float) -> tuple[float, float]:
    """The range to show: all of it, unless that would squeeze the bulk into a corner."""
    if len(sample) >= _FEWEST_TO_TRIM:
        trimmed = ceil_div(len(sample), 200)
        first, last = np.sort(sample)[[trimmed, -1 - trimmed]].tolist()
        if 0 < 6 * (last - first) < high - low:
            return max(low, first - (last - first) / 2), min(high, last + (last - first) / 2)
    if high - low > 1e-9 * abs(high):
        return low, high
    room = abs(high) / 2 or 1.0
    return low - room, high + room


def widened(frame: Array, share: float = 0.03) -> Array:
    return frame + np.diff(frame) * [-share, share]


@dataclass(frozen=True, eq=False)
class Density:
    #: The lowest and the highest value, for x and for y.
    frame: Array
    #: By x and then y, with one more cell on each side for all that lies beyond the frame.
    counts: Array

    @classmethod
    def of(cls, points: Array, frame: Array, bins: int) -> "Density":
        x, y = (_cells(points[:, axis], frame[axis], bins) for axis in (0, 1))
        side = bins + 2
        return cls(frame, np.bincount(x * side + y, minlength=side**2).reshape(side, side))

    @property
    def beyond(self) -> int:
        return int(self.counts.sum() - self.counts[1:-1, 1:-1].sum())

    def image(self) -> Array:
        """By y and then x. What lies beyond the frame counts on its edge, so no row is lost."""
        counts = self.counts
        for axis in (0, 1):
            counts = np.add.reduceat(counts, [0, *range(2, counts.shape[axis] - 2)], axis)
        return counts.T

    def cropped(self, frame: Array, bins: int) -> "Density | None":
        """Near enough the given frame and bins, or None if this is too small or too coarse."""
        counts, found = self.counts, []
        for axis, ((low, high), wanted) in enumerate(zip(self.frame, frame, strict=True)):
            own = counts.shape[axis] - 2
            cell = (high - low) / own
            start, stop = np.floor((wanted - low) / cell) + np.array([0, 1])
            step = max(1, np.round((stop - start) / bins))
            stop = start + step * np.ceil((stop - start) / step)
            if start < 0 or stop > own or stop - start < bins / 2:
                return None
            edges = [0, *range(int(start) + 1, int(stop) + 2, int(step))]
            counts = np.add.reduceat(counts, edges, axis)
            found.append((low + start * cell, low + stop * cell))
        return Density(np.array(found), counts)


def _cells(values: Array, limits: Array, bins: int) -> Array:
    low, high = limits
    with np.errstate(over="ignore"):
        return ((values - low) * (bins / (high - low)) + 1).clip(0, bins + 1).astype(np.intp)
