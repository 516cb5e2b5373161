"""The covariance solver: one pass for the n × n sums, which are then decomposed in memory."""

import logging
from dataclasses import replace
from math import sqrt

import numpy as np

from streampca.engine.execute.passes import Pass
from streampca.engine.execute.run import Run
from streampca.engine.fit import costs
from streampca.engine.fit.planned import PlannedFit
from streampca.engine.fit.summing import Summed, sum_rows
from streampca.errors import PrecisionError
from streampca.model.model import Model, column_factors
from streampca.model.sums import Sums, solve
from streampca.moments.float32 import group_count, rounding_error
from streampca.moments.moments import Moments
from streampca.solvers.eigen import REPEATABLE_SIZE, iterate
from streampca.solvers.rank import Wanted, tolerance

log = logging.getLogger("streampca")


def solve_by_covariance(run: Run, fit: PlannedFit) -> tuple[Sums, Model]:
    while True:
        summed = accumulate(run, fit.in_float64() if run.checkpoint.get("float64") else fit)
        sums = fit.sums_of(summed.moments, summed.segments)
        try:
            return sums, solve(sums, run.resources)
        except PrecisionError:
            log.info("Float32 products proved too coarse here: repeating the pass in float64")
        del sums, summed
        run.checkpoint.put({"float64": True}, replacing=("sums", "rounded"))


def accumulate(run: Run, fit: PlannedFit, start: Moments | None = None) -> Summed:
    """Sum the feed's rows onto `start`, which a plan in place writes over."""
    feed, plan = fit.feed, fit.plan
    total = Summed(start) if start else None
    if not feed.source.shape[0]:
        return total or Summed(Moments.empty(np.zeros(feed.width, bool), plan.method.diagonal))
    blas = run.resources.threads if plan.in_place and feed.width > REPEATABLE_SIZE else 1
    with Pass.over(run, "Summing", feed, plan.slots, plan.cuts.reads, blas) as one_pass:
        first_row = 0
        if plan.method.rounded:
            fit, first_row = _after_a_look(one_pass, fit)
        return sum_rows(one_pass, "sums", fit, plan.cuts.waves(first_row), total)


def _after_a_look(one_pass: Pass, fit: PlannedFit) -> tuple[PlannedFit, int]:
    """Sum the first rows in float64, and judge from them whether the rest may use float32."""
    cuts, checkpoint, block_rows = fit.plan.cuts, one_pass.run.checkpoint, fit.plan.block_rows
    middle = cuts.end(0, costs.LOOK_ROWS)
    end = cuts.end(middle, costs.LOOK_ROWS) if middle < cuts.source.shape[0] else middle
    # In float64, only a shorter block stays in cache.
    shorter = max(block_rows // 2, min(block_rows, costs.TALL_BLOCK_ROWS))
    careful = replace(fit, plan=replace(fit.plan, block_rows=shorter)).in_float64()
    if checkpoint.get("rounded") is None:
        looks = [rows for rows in (range(middle), range(middle, end)) if rows]
        first = sum_rows(one_pass, "look", careful, [looks], None)
        verdict = _float32_looks_safe(first.moments, fit)
        checkpoint.put({"rounded": verdict, "sums": (0, first)}, replacing=("look",))
    else:
        one_pass.run.progress.skip(end)
    return fit if checkpoint.get("rounded") else careful, end


def _float32_looks_safe(moments: Moments, fit: PlannedFit) -> bool:
    """Whether the check at the solve is likely to pass. If it then fails, the pass is repeated."""
    recipe, plan = fit.recipe, fit.plan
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
