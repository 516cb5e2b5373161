"""Choosing the solver: the one that was asked for, or the best that fits the memory budget."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from streampca.engine.execute.run import Run
from streampca.engine.fit import costs
from streampca.engine.fit.covariance import solve_by_covariance
from streampca.engine.fit.covariance_plan import plan_covariance
from streampca.engine.fit.gram import solve_by_gram
from streampca.engine.fit.gram_plan import plan_gram
from streampca.engine.fit.iterative import plan_iterative, solve_iteratively
from streampca.engine.fit.plan import Demand, Plan
from streampca.engine.fit.planned import PlannedFit
from streampca.errors import BudgetError, size_text
from streampca.model.model import Model
from streampca.model.sums import Sums
from streampca.settings import with_margin


class Solver(NamedTuple):
    plan: Callable[[Demand], Plan]
    solve: Callable[[Run, PlannedFit], tuple[Sums, Model]]


SOLVERS = {
    "covariance": Solver(plan_covariance, solve_by_covariance),
    "gram": Solver(plan_gram, solve_by_gram),
    "iterative": Solver(plan_iterative, solve_iteratively),
}


def plan_fit(demand: Demand) -> Plan:
    asked = "covariance" if demand.extensible else demand.settings.solver
    if asked != "auto":
        reason = "the sums must be extensible" if demand.extensible else "it was asked for"
        return _checked(replace(_planned(asked, demand), reason=reason), demand)
    width = demand.feed.width
    reason = f"the {width:,} × {width:,} sums fit the memory budget"
    covariance = replace(_planned("covariance", demand), reason=reason)
    if covariance.fits and width <= costs.ALWAYS_COVARIANCE:
        return covariance
    others = [_planned("gram", demand), _planned("iterative", demand)]
    best = min((plan for plan in others if plan.fits), key=lambda plan: plan.seconds, default=None)
    if best is None:
        return _checked(min([covariance, *others], key=lambda plan: plan.memory), demand)
    if not covariance.fits:
        cost = f"need {size_text(covariance.memory)}, over the budget of {size_text(best.budget)}"
    elif (
        covariance.seconds > costs.COVARIANCE_FACTOR * best.seconds + costs.COVARIANCE_GRACE_SECONDS
    ):
        cost = f"take about {covariance.seconds / best.seconds:,.0f} times as long"
    else:
        return covariance
    return replace(best, reason=f"the covariance solver would {cost}")


def _planned(solver: str, demand: Demand) -> Plan:
    plan = SOLVERS[solver].plan(demand)
    return replace(plan, memory=with_margin(plan.memory), budget=demand.resources.budget)


def _checked(plan: Plan, demand: Demand) -> Plan:
    if plan.fits:
        return plan
    ways = ["raise memory (--memory)", "select fewer columns"]
    if demand.extensible:
        ways.append("use a plain fit, which has solvers for wide data")
    elif demand.settings.solver != "auto":
        ways.append("use solver='auto'")
    if demand.source.reading_bytes(1, 1) > plan.budget / 4:
        ways.append("store the data in smaller chunks")
    raise BudgetError(
        f"{demand.source.name}: {demand.feed.width:,} columns with the {plan.solver} solver need "
        f"{size_text(plan.memory)}, and the memory budget is {size_text(plan.budget)}. "
        f"To make it fit, {', or '.join(ways)}."
    )
