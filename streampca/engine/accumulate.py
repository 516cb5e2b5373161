"""The pass that sums the rows: all of the covariance solver's reading, and the ledger's hashing."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import islice
from math import sqrt

import numpy as np

from streampca.arrays import MIB
from streampca.engine.feed import Feed
from streampca.engine.plan import Plan
from streampca.engine.run import Run
from streampca.engine.runner import Job, Runner, running
from streampca.engine.summing import Part, Summing
from streampca.model import column_factors
from streampca.moments.float32 import group_count, rounding_error
from streampca.moments.summary import Moments
from streampca.recipe import Recipe
from streampca.solvers.eigen import REPEATABLE_SIZE, iterate
from streampca.solvers.rank import Wanted, tolerance

# Each of the two tasks of the early look takes about this many rows, in float64.
_LOOK_ROWS = 512


def accumulate(
    run: Run, feed: Feed, recipe: Recipe, plan: Plan, start: Moments | None = None
) -> Part:
    """Sum the feed's rows onto `start`, which a serial plan writes over."""
    hashed = feed.source.first.origin is not None
    weighted = recipe.weight_key is not None
    summing = Summing(feed.width, plan.method, plan.block_rows, hashed, weighted, plan.shares)
    total = Part(start) if start else None
    if not feed.source.shape[0]:
        return total or Part(Moments.empty(np.zeros(feed.width, bool), plan.method.diagonal))
    threads = run.resources.threads if feed.width > REPEATABLE_SIZE else 1
    with (
        feed.explaining(),
        run.one_pass("Summing", feed.source, plan.cuts.rereads),
        running(run.resources, feed.source, plan.slots, threads if plan.serial else None) as runner,
    ):
        sum_up = partial(_sum_in_place if plan.serial else _sum_in_waves, run, runner, feed)
        first_row = 0
        if plan.method.rounded:
            middle = plan.cuts.end(0, _LOOK_ROWS)
            more = middle < feed.source.shape[0]
            first_row = plan.cuts.end(middle, _LOOK_ROWS) if more else middle
            looks = [range(middle), range(middle, first_row)]
            summing = _look(run, sum_up, summing, recipe, plan, looks)
        size = 1 if plan.serial else plan.cuts.wave
        return sum_up("sums", summing, plan.cuts.waves(first_row, size), total, size)


def _look(
    run: Run,
    sum_up: Callable[..., Part],
    summing: Summing,
    recipe: Recipe,
    plan: Plan,
    tasks: list[range],
) -> Summing:
    """Sum the first rows in float64, and judge from them whether the rest may use float32."""
    # In float64, only a shorter block stays in cache.
    rows = max(summing.block_rows // 2, min(summing.block_rows, 2048))
    careful = replace(summing, method=replace(summing.method, rounded=False), block_rows=rows)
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
    return bool((errors <= tolerance(values, recipe.settings.whiten)).all())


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
    task_of = partial(summing.job, runner, feed)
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
    assert total is not None
    return total
