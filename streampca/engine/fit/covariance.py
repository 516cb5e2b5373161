"""The covariance solver: one pass for the n × n sums, which are then decomposed in memory."""

import logging
from collections.abc import Callable

import numpy as np

from streampca.engine.execute.feed import Piece
from streampca.engine.execute.passes import Pass
from streampca.engine.execute.run import Run
from streampca.engine.fit.look import look
from streampca.engine.fit.planned import PlannedFit
from streampca.engine.fit.summing import Summed, sum_rows
from streampca.errors import PrecisionError
from streampca.model.model import Model
from streampca.model.sums import Sums, solve
from streampca.moments.moments import Moments

log = logging.getLogger("streampca")


def solve_by_covariance(run: Run, fit: PlannedFit) -> tuple[Sums, Model]:
    while True:
        summed = accumulate(run, fit.in_float64() if run.checkpoint.get("repeated") else fit)
        sums = fit.sums_of(summed.moments, summed.segments)
        try:
            return sums, solve(sums, run.resources)
        except PrecisionError:
            log.info("Float32 products proved too coarse here: repeating the pass in float64")
        del sums, summed
        run.checkpoint.put({"repeated": True}, replacing=("sums",))


def accumulate(run: Run, fit: PlannedFit, start: Moments | None = None) -> Summed:
    """Sum the feed's rows onto `start`, which a plan in place writes over."""
    feed, plan = fit.feed, fit.plan
    total = Summed(start) if start else None
    if not feed.source.shape[0]:
        return total or Summed(Moments.empty(np.zeros(feed.width, bool), plan.method.diagonal))
    with Pass.over(run, "Summing", feed, plan.slots, plan.cuts.reads) as one_pass:
        pieces: Callable[[range], list[Piece]] = feed.pieces
        if plan.method.rounded and not run.checkpoint.get("sums"):
            is_safe, pieces = look(one_pass, fit)
            run.checkpoint.put({"float64": not is_safe})
        chosen = fit.in_float64() if run.checkpoint.get("float64") else fit
        return sum_rows(one_pass, chosen, pieces, total)
