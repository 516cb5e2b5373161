"""The pass over the scores: a seeded sample of the rows, and the density of them all."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from streampca.arrays import Array
from streampca.engine.apply.application import Application, Compute
from streampca.engine.execute.feed import Piece
from streampca.engine.execute.passes import Pass, Task
from streampca.engine.execute.run import Run
from streampca.plot.density import Density, frame_of, widened

SAMPLE_ROWS = 20_000
# The first pass bins finely over a wide frame, from which the picture's can usually be cut.
_FINE_BINS, _DEVIATIONS = 1024, 10
# The picture has about two bins for each point, within what looks neither coarse nor like noise.
_BINS_PER_ROOT, _LEAST_BINS, _MOST_BINS = 1.5, 24, 240
# More tasks at once would make the memory grow with the cores, and wait for the disk anyway.
_MOST_TASKS = 4
# Past this, the difference of two values may overflow.
_LARGEST = 1e300


@dataclass(frozen=True, eq=False)
class Survey:
    """With one component, a point is its row's number and its score."""

    rows: int
    #: The rows that have scores: those that were left out hold NaN.
    scored: int
    #: The sample, and the row of each of its points.
    points: Array
    point_rows: Array
    #: The lowest and the highest value to show, for each column of the points.
    frame: Array
    density: Density

    @property
    def is_whole(self) -> bool:
        return len(self.points) == self.scored


@dataclass(frozen=True, eq=False)
class _Tally:
    """What some rows add to a survey."""

    scored: int
    points: Array
    point_rows: Array
    low: Array
    high: Array
    density: Density | None


def sample_rows(rows: int) -> Array:
    return np.sort(np.random.default_rng(0).choice(rows, min(rows, SAMPLE_ROWS), replace=False))


def survey(run: Run, application: Application, deviations: Array | None) -> Survey:
    """One pass if the scores spread about as `deviations` says, or are few; else two."""
    rows, width = application.shape
    guess = _guess(rows, deviations) if rows > SAMPLE_ROWS else None
    found = _one_pass(run, application, sample_rows(rows), guess, _FINE_BINS)
    frame = _frame(found) if found.scored else np.tile([-1.0, 1.0], (max(2, width), 1))
    bins = int(np.clip(_BINS_PER_ROOT * np.sqrt(found.scored), _LEAST_BINS, _MOST_BINS))
    density = found.density and found.density.cropped(frame[:2], bins)
    if len(found.points) == found.scored:
        density = Density.of(found.points, frame[:2], bins)
    elif density is None:
        density = _one_pass(run, application, np.empty(0, int), frame[:2], bins).density
    assert density
    return Survey(rows, found.scored, found.points, found.point_rows, frame, density)


def _guess(rows: int, deviations: Array | None) -> Array | None:
    if deviations is None or not (deviations[:2] > 0).all():
        return None
    frame = np.outer(deviations[:2], [-_DEVIATIONS, _DEVIATIONS])
    return frame if len(frame) == 2 else np.array([[-rows / 8, rows * 9 / 8], frame[0]])


def _frame(found: _Tally) -> Array:
    columns = zip(found.points.T, found.low.tolist(), found.high.tolist(), strict=True)
    return widened(np.array([frame_of(*column) for column in columns]))


def _one_pass(
    run: Run, application: Application, sample: Array, frame: Array | None, bins: int
) -> _Tally:
    nothing = _tallied(np.empty((0, application.shape[1])), 0, sample[:0], frame, bins)
    return reduce(_merged, _tallies(run, application, sample, frame, bins), nothing)


def _tallies(
    run: Run, application: Application, sample: Array, frame: Array | None, bins: int
) -> Iterator[_Tally]:
    feed, (cuts, slots, _) = application.feed, application.plan(run.resources)

    def work_on(rows: range) -> partial[_Tally]:
        start, stop = np.searchsorted(sample, [rows.start, rows.stop])
        return partial(_survey_rows, application.compute, sample[start:stop], frame, bins)

    tasks = (Task(work_on(rows), feed.pieces, rows) for rows in cuts.ranges())
    with Pass.over(run, "Drawing", feed, min(slots, _MOST_TASKS), cuts.reads) as one_pass:
        yield from (tally for _, tally in one_pass.map(tasks))


def _survey_rows(
    compute: Compute, sample: Array, frame: Array | None, bins: int, pieces: list[Piece]
) -> _Tally:
    return _tallied(compute(pieces)[0], pieces[0].first, sample, frame, bins)


def _tallied(scores: Array, first: int, sample: Array, frame: Array | None, bins: int) -> _Tally:
    if scores.shape[1] == 1:
        scores = np.column_stack([np.arange(first, first + len(scores)), scores])
    # NumPy reduces long rows many times faster than short ones.
    columns = np.ascontiguousarray(scores.T)
    has_score = (np.abs(columns) < _LARGEST).all(0)
    sample = sample[has_score[sample - first]]
    columns = columns if has_score.all() else columns.compress(has_score, 1)
    return _Tally(
        columns.shape[1],
        scores[sample - first],
        sample,
        columns.min(1, initial=np.inf),
        columns.max(1, initial=-np.inf),
        None if frame is None else Density.of(columns.T, frame, bins),
    )


def _merged(total: _Tally, more: _Tally) -> _Tally:
    if total.density and more.density:
        total.density.counts[...] += more.density.counts
    return _Tally(
        total.scored + more.scored,
        np.concatenate([total.points, more.points]),
        np.concatenate([total.point_rows, more.point_rows]),
        np.minimum(total.low, more.low),
        np.maximum(total.high, more.high),
        total.density,
    )
