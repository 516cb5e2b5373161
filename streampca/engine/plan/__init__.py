"""Choosing the solver, and shaping its passes to the memory budget."""

from dataclasses import replace

from streampca.engine import tasks
from streampca.engine.plan.covariance import plan_covariance
from streampca.engine.plan.demand import Demand, Plan, resident_bytes
from streampca.engine.plan.gram import plan_gram
from streampca.engine.plan.iterative import plan_iterative
from streampca.errors import BudgetError, size_text
from streampca.settings import with_margin

__all__ = ["Demand", "Plan", "plan_fit", "resident_bytes"]

# Up to this width the sums cost little, and they make a model that can be updated.
_ALWAYS_COVARIANCE = 2048
_PLANNERS = {"covariance": plan_covariance, "gram": plan_gram, "iterative": plan_iterative}


def plan_fit(demand: Demand) -> Plan:
    """The plan of the solver that was asked for, or of the best that fits."""
    asked = "covariance" if demand.extensible else demand.settings.solver
    if asked != "auto":
        reason = "the sums must be extensible" if demand.extensible else "it was asked for"
        return _checked(replace(_planned(asked, demand), reason=reason), demand)
    covariance, width = _planned("covariance", demand), demand.feed.width
    reason = f"the {width:,} × {width:,} sums fit the memory budget"
    if covariance.fits and width <= _ALWAYS_COVARIANCE:
        return replace(covariance, reason=reason)
    others = [_planned("gram", demand), _planned("iterative", demand)]
    best = min((plan for plan in others if plan.fits), key=lambda plan: plan.seconds, default=None)
    if covariance.fits and (best is None or covariance.seconds <= 2 * best.seconds + 0.5):
        return replace(covariance, reason=reason)
    if best is None:
        return _checked(min([covariance, *others], key=lambda plan: plan.memory), demand)
    if covariance.fits:
        cost = f"take about {covariance.seconds / best.seconds:,.0f} times as long"
    else:
        cost = f"need {size_text(covariance.memory)}, over the budget of {size_text(best.budget)}"
    return replace(best, reason=f"the covariance solver would {cost}")


def _planned(solver: str, demand: Demand) -> Plan:
    plan = _PLANNERS[solver](demand)
    return replace(plan, memory=with_margin(plan.memory), budget=demand.resources.budget)


def _checked(plan: Plan, demand: Demand) -> Plan:
    if plan.fits:
        return plan
    ways = ["raise memory (--memory)", "select fewer columns"]
    if demand.extensible:
        ways.append("use a plain fit, which has solvers for wide data")
    elif demand.settings.solver != "auto":
        ways.append("use solver='auto'")
    if tasks.reading_bytes(demand.source, 1, 1) > plan.budget / 4:
        ways.append("store the data in smaller chunks")
    raise BudgetError(
        f"{demand.source.name}: {demand.feed.width:,} columns with the {plan.solver} solver need "
        f"{size_text(plan.memory)}, and the memory budget is {size_text(plan.budget)}. "
        f"To make it fit, {', or '.join(ways)}."
    )
