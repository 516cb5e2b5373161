"""A look at the first rows, to judge whether float32 products would keep the promise.

It only saves time: the solve checks every component, and the pass is repeated if this was wrong.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from streampca.arrays import Array, is_sparse, overlap
from streampca.engine.execute.feed import Piece
from streampca.engine.execute.passes import Pass, Task
from streampca.engine.fit import costs
from streampca.engine.fit.planned import PlannedFit
from streampca.model.model import column_factors
from streampca.moments.product import depth_for
from streampca.moments.rounding import column_errors, rounding_error, variance_of_runs
from streampca.solvers.rank import Wanted, tolerance
from streampca.sources.matrix import HeldMatrix


def look(one_pass: Pass, fit: PlannedFit) -> tuple[bool, Callable[[range], list[Piece]]]:
    """The verdict; and the feed's pieces, among which the rows that were read here are held."""
    cuts, feed, heads = fit.plan.cuts, fit.feed, []
    for rows in next(cuts.waves())[: costs.LOOK_TASKS]:
        heads.append(overlap(rows, range(cuts.end(rows.start, costs.LOOK_ROWS))))
    held = dict(one_pass.map(Task(_held, feed.pieces, head, extent=0) for head in heads))
    pieces = [piece for head in heads for piece in held[head]]
    sample = np.concatenate([_sample_of(piece, len(heads), len(pieces)) for piece in pieces])

    def pieces_of(rows: range) -> list[Piece]:
        if not (head := next((head for head in held if head.start == rows.start), None)):
            return feed.pieces(rows)
        return held.pop(head) + feed.pieces(range(head.stop, rows.stop))

    return _looks_safe(sample, fit), pieces_of


def _held(pieces: list[Piece]) -> list[Piece]:
    """The same pieces in memory, so that no chunk is read twice."""
    held = []
    for piece in pieces:
        for rows in piece.stored(len(piece.rows)):
            start = piece.rows.start + rows.first - piece.first
            matrix = HeldMatrix.of(rows.lasting(len(piece.rows)).values, start)
            own = range(start, start + len(rows))
            held.append(replace(piece, matrix=matrix, rows=own, first=rows.first))
    return held


def _sample_of(piece: Piece, heads: int, pieces: int) -> Array:
    values = next(piece.prepared(-(-costs.LOOK_ROWS * heads // pieces))).values
    return values.toarray() if is_sparse(values) else values


@np.errstate(invalid="ignore", over="ignore")
def _looks_safe(sample: Array, fit: PlannedFit) -> bool:
    recipe, rows = fit.recipe, fit.feed.source.shape[0]
    sample = sample.astype(np.float64)
    sample -= sample.mean(0)
    squares = np.einsum("ij,ij->j", sample, sample)
    if not (seen := np.isfinite(squares)).all():
        sample, squares = sample.compress(seen, 1), squares[seen]
    factors = column_factors(recipe, squares, recipe.columns(seen), len(sample))
    wanted = Wanted(recipe.settings.n_components, squares @ factors**2, len(sample), len(squares))
    if not wanted.total > 0 or (wanted.fixed or 1) > min(len(sample) // 4, len(squares)):
        return False
    values, vectors = _leading(sample, factors, squares, wanted)
    depth = depth_for(len(squares), fit.plan.method.compiled)
    variance = variance_of_runs(depth, np.square(costs.UNEVEN_RUNS * squares) * depth / rows)
    errors = column_errors(variance, costs.USUAL_BIAS * squares)
    found = rounding_error(values, vectors, errors, squares, factors, recipe.settings.scale)
    return bool((found <= tolerance(values, recipe.settings.whiten)).all())


def _leading(sample: Array, factors: Array, squares: Array, wanted: Wanted) -> tuple[Array, Array]:
    """Rough eigenpairs of the sample's scatter. If more are wanted, the last stands for them."""
    rows, size = sample.shape
    width = min(size, (wanted.fixed or costs.LOOK_COUNT) + costs.LOOK_SPARE)
    basis = np.random.default_rng(0).standard_normal((rows, width))
    for _ in range(costs.LOOK_STEPS):
        basis = np.linalg.qr(sample @ (sample.T @ basis * factors[:, np.newaxis] ** 2)).Q
    _, roots, vectors = np.linalg.svd(basis.T @ sample * factors, full_matrices=False)
    values = np.square(roots)
    rest = (squares * factors**2 - values @ np.square(vectors)).clip(0)
    # Few rows make noise look like components. Take off what the noise alone would show.
    noise = rest.sum() / max(1, size - width)
    if count := wanted.count(values):
        excess = noise * ((1 + np.sqrt(size / rows)) ** 2 - 1)
        return np.maximum(values - excess, np.minimum(values, noise))[:count], vectors[:count]
    typical = rest @ rest / rest.sum()
    return np.append(values, typical), np.vstack([vectors, np.sqrt(rest / rest.sum())])
