"""The pass that sums the rows: all of the covariance solver's reading, and the ledger's hashing."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from math import sqrt

import numpy as np

from streampca.arrays import MIB
from streampca.containers.base import Tally
from streampca.engine.feed import Feed, Piece
from streampca.engine.journal import storable
from streampca.engine.plan import Plan
from streampca.engine.run import Run
from streampca.engine.runner import Job, Runner, running
from streampca.ledger import Digest
from streampca.model import column_factors
from streampca.moments.float32 import group_count, rounding_error
from streampca.moments.summariser import Method, Summariser
from streampca.moments.summary import Gaps, Moments, merge
from streampca.recipe import Recipe
from streampca.solvers.eigen import REPEATABLE_SIZE, iterate
from streampca.solvers.rank import Wanted, tolerance
from streampca.sources.matrix import row_slice

# Each of the two tasks of the early look takes about this many rows, in float64.
_LOOK_ROWS = 512


@dataclass(frozen=True, eq=False)
class Part:
    """What a pass has found in some rows."""

    moments: Moments
    #: For each piece: its first row in the source, its length, and its two hashes.
    hashes: tuple[tuple[int, int, str, str], ...] = ()
    absent_chunks: int = 0


storable(Part, Moments, Gaps)


@dataclass(frozen=True)
class Summing:
    """How a task sums its pieces."""

    width: int
    method: Method
    block_rows: int
    hashed: bool
    #: Weights that lie in the file are a part of its content.
    weights_hashed: bool

    def summarise(self, pieces: list[Piece], start: Moments | None = None) -> Part:
        summariser = Summariser(self.width, self.method, self.block_rows, pieces[0].first, start)
        tally, hashes = Tally(), []
        for piece in pieces:
            if not self.hashed:
                for rows in piece.prepared(self.block_rows, tally):
                    summariser.add(rows)
                continue
            whole, head = Digest(), Digest()
            for rows in piece.stored(self.block_rows, tally):
                if rows.first == piece.first:
                    head.add(row_slice(rows.values, slice(0, 1)))
                whole.add(rows.values, rows.weights if self.weights_hashed else None)
                summariser.add(piece.prepare(rows))
            hashes.append((piece.first, len(piece.rows), whole.text(), head.text()))
        return Part(summariser.result(), tuple(hashes), tally.absent_chunks)

    def merge(self, first: Part, second: Part, consume: bool) -> Part:
        moments = merge(first.moments, second.moments, self.method.missing, consume=consume)
        return Part(
            moments, first.hashes + second.hashes, first.absent_chunks + second.absent_chunks
        )


def accumulate(
    run: Run, feed: Feed, recipe: Recipe, plan: Plan, start: Moments | None = None
) -> Part:
    """Sum the feed's rows onto `start`, which a serial plan writes over."""
    hashed = feed.source.first.origin is not None
    summing = Summing(
        feed.width, plan.method, plan.block_rows, hashed, recipe.weight_key is not None
    )
    total = Part(start) if start else None
    if not feed.source.shape[0]:
        return total or Part(Moments.empty(np.zeros(feed.width, bool), plan.method.diagonal))
    threads = (
        (run.resources.threads if feed.width > REPEATABLE_SIZE else 1) if plan.serial else None
    )
    with (
        feed.explaining(),
        run.one_pass("Summing", feed.source, plan.cuts.rereads),
        running(run.resources, plan.slots, threads) as runner,
    ):
        sum_up = partial(_sum_in_place if plan.serial else _sum_in_waves, run, runner, feed)
        first_row = 0
        if plan.method.rounded:
            middle = plan.cuts.end(0, _LOOK_ROWS)
            first_row = (
                plan.cuts.end(middle, _LOOK_ROWS) if middle < feed.source.shape[0] else middle
            )
            summing = _look(
                run, sum_up, summing, recipe, plan, [range(middle), range(middle, first_row)]
            )
        size = 1 if plan.serial else plan.cuts.wave
        total = sum_up("sums", summing, plan.cuts.waves(first_row, size), total, size)
    run.absent_chunks = total.absent_chunks
    return total


def _look(
    run: Run,
    sum_up: Callable[..., Part],
    summing: Summing,
    recipe: Recipe,
    plan: Plan,
    tasks: list[range],
) -> Summing:
    """Sum the first rows in float64, and judge from them whether the rest may use float32."""
    careful = replace(summing, method=replace(summing.method, rounded=False))
    if (verdict := run.journal.get("rounded")) is not None:
        run.progress.skip(tasks[-1].stop)
        return summing if verdict else careful
    tasks = [task for task in tasks if task]
    waves = [[range(tasks[-1].stop)]] if plan.serial else [tasks]
    first = sum_up("look", careful, waves, None, 2)
    verdict = _float32_looks_safe(first.moments, recipe, plan)
    run.journal.put({"rounded": verdict, "sums": (0, first)}, replacing=("look",))
    return summing if verdict else careful


def _float32_looks_safe(moments: Moments, recipe: Recipe, plan: Plan) -> bool:
    """Whether the check at the solve is likely to pass. If it then fails, the pass is repeated."""
    squares, rank = moments.squares.clip(0), recipe.settings.n_components
    variances = squares[squares > 0] / max(1, moments.weight)
    if moments.gaps or not len(variances) or not 1e-22 < variances.min() <= variances.max() < 1e28:
        return False
    factors = column_factors(recipe, squares, recipe.columns(moments.seen), moments.weight)
    wanted = Wanted(rank, float(squares @ factors**2), moments.weight, len(squares))
    if not wanted.total or (wanted.fixed or 1) > min(moments.rows // 4, len(squares)):
        return False
    search = iterate(
        moments.scatter, factors, wanted, most=128, steps=3 if wanted.fixed else 9, goal=1e3
    )
    if search is None or (count := wanted.count(search.trusted)) is None:
        return False
    values, size = search.values[:count], len(squares)
    # Few rows make noise look like components. Take off what the noise alone would show.
    noise = max(0, wanted.total - values.sum()) / max(1, size - count)
    values = np.maximum(
        values - noise * ((1 + sqrt(size / moments.rows)) ** 2 - 1), np.minimum(values, noise)
    )
    groups = max(1, plan.cuts.source.shape[0] / plan.block_rows) * group_count(plan.block_rows)
    rounding = np.square(1.25 * squares) / groups
    errors = rounding_error(
        values, search.vectors(count), rounding, squares, factors, recipe.settings.scale
    )
    return bool((errors <= tolerance(values)).all())


def _sum_in_waves(
    run: Run,
    runner: Runner,
    feed: Feed,
    stage: str,
    summing: Summing,
    waves: Iterable[list[range]],
    total: Part | None,
    size: int,
) -> Part:
    task_of = partial(feed.job, runner, summing.summarise)
    small = summing.method.diagonal or 8 * summing.width**2 <= 8 * MIB
    return run.fold(stage, runner, waves, task_of, summing.merge, total, size=size, ahead=small)


def _sum_in_place(
    run: Run,
    runner: Runner,
    feed: Feed,
    stage: str,
    summing: Summing,
    waves: Iterable[list[range]],
    total: Part | None,
    size: int,
) -> Part:
    done, total = run.journal.get(stage, (0, total))
    waves_left = iter(waves)
    run.progress.skip(sum(len(rows) for (rows,) in islice(waves_left, done)))

    def job_of(wave: list[range]) -> Job:
        run.journal.torn = True
        return feed.job(
            runner, partial(summing.summarise, start=total.moments if total else None), wave[0]
        )

    for _, part in run.each(runner, waves_left, job_of, ahead=False):
        earlier = total or Part(part.moments)
        total = Part(
            part.moments, earlier.hashes + part.hashes, earlier.absent_chunks + part.absent_chunks
        )
        done += 1
        run.journal.put({stage: (done, total)})
        run.journal.torn = False
    assert total is not None
    return total
