"""The page's words and tables. None of them grows with the inputs or the columns."""

import reprlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from streampca.arrays import Array
from streampca.errors import redact
from streampca.model.ledger import Ledger
from streampca.model.model import Model
from streampca.plot import spectrum
from streampca.plot.basics import counted, percent
from streampca.plot.geometry import feature_name, geographic
from streampca.plot.loadings import largest
from streampca.plot.text import shortened

_MOST_INPUTS, _MOST_NAMES, _MOST_COMPONENTS = 40, 10, 12
_PRECISIONS = {
    "float64": "float64 throughout",
    "float32": "float32 products summed in float64, checked to keep the promised accuracy",
}

Rows = list[tuple[str, str]]


def headline(model: Model) -> Rows:
    at = model.count - 1
    return [
        (f"{model.facts.rows:,}", "rows"),
        (f"{model.recipe.features.count:,}", "columns"),
        (f"{model.count:,}", "component" if model.count == 1 else "components"),
        (percent(spectrum.retained(model)[at]), "of the variance retained"),
        (spectrum.times_text(spectrum.compression_ratios(model)[at]), "compression"),
    ]


def remarks(model: Model) -> Iterator[str]:
    """What a reader should know before trusting the pictures."""
    spread = model.var / np.square(model.scale) / model.facts.total_variance
    if spread.max() > 0.5 and model.used.sum() > 1 and not model.recipe.settings.scale:
        yield (
            f"One column ({_name(model, int(spread.argmax()))}) holds {percent(spread.max())} of "
            "the variance. If the columns have different units, fit with --scale."
        )
    if unresolved := int((~model.is_resolved).sum()):
        yield (
            f"The last {counted(unresolved, 'component')} cannot be told from rounding error: "
            f"the data has rank {model.count - unresolved:,}."
        )


def choices(model: Model) -> list[dict[str, Any]]:
    """The chosen k, among those that other shares need."""
    goals = [(f"{share:.0%}", spectrum.count_for(model, share)) for share in spectrum.MILESTONES]
    goals = sorted([("This model", model.count), *goals], key=lambda goal: goal[1] or np.inf)
    return [
        {"goal": goal, "is_chosen": goal == "This model", "cells": _choice(model, count)}
        for goal, count in goals
    ]


def _choice(model: Model, count: int | None) -> list[str]:
    if count is None:
        return [f"more than {len(model.spectrum):,}", "–", "–", "–"]
    return [
        f"{count:,}",
        percent(spectrum.retained(model)[count - 1]),
        percent(spectrum.relative_errors(model)[count - 1]),
        spectrum.times_text(spectrum.compression_ratios(model)[count - 1]),
    ]


def caveats(model: Model) -> Iterator[str]:
    known = len(model.spectrum)
    if known < model.limit:
        yield (
            f"The model holds the first {known:,} of {model.limit:,} variances, which retain "
            f"{percent(spectrum.retained(model)[-1])}. The curves end there; "
            "a model with a larger k has more."
        )
    if model.facts.precision == "float32" and known > model.count:
        yield "The variances past the chosen k are estimates, from float32 products."


def component_rows(model: Model) -> list[dict[str, Any]]:
    kept, shares = spectrum.retained(model), model.shares
    # On a map, the next largest are only the neighbours of the largest.
    listed = 1 if geographic(model.recipe.features) else 4
    return [
        {
            "name": f"PC{at + 1}",
            "cells": [f"{model.variances[at]:.5g}", percent(shares[at]), percent(kept[at])],
            "loadings": [
                (_name(model, column), f"{model.components[at, column]:+#.2g}".replace("-", "−"))
                for column in largest(model, at + 1, listed)
            ],
        }
        for at in range(min(model.count, _MOST_COMPONENTS))
    ]


def making(model: Model, name: str) -> Rows:
    facts = model.facts
    return [
        ("Model", shortened(redact(name), 300)),
        ("Model id", model.id),
        ("Solver", facts.solver),
        ("Precision", _PRECISIONS.get(facts.precision, facts.precision)),
        *_rows(model),
        *_columns(model),
        ("Total variance", f"{facts.total_variance:.6g}"),
        *_drift(model),
    ]


def _rows(model: Model) -> Iterator[tuple[str, str]]:
    facts = model.facts
    weighed = f", with weights that sum to {facts.weight:,.6g}" * (facts.weight != facts.rows)
    yield "Rows used", f"{facts.rows:,}{weighed}"
    causes = {"wholly missing": facts.empty_rows, "with some values missing": facts.incomplete_rows}
    left_out = [f"{count:,} {cause}" for cause, count in causes.items() if count]
    yield "Rows left out", "; ".join(left_out) or "none"


def _columns(model: Model) -> Iterator[tuple[str, str]]:
    recipe, features = model.recipe, model.recipe.features
    sizes = " × ".join(f"{size:,}" for size in features.shape)
    dims = f" ({shortened(', '.join(features.dims), 120)})" if features.dims else ""
    shape = f", shaped {sizes}{dims}" if len(features.shape) > 1 else ""
    yield "Columns used", f"{int(model.used.sum()):,} of {features.count:,}{shape}"
    selected, left_out = recipe.columns(), []
    if unselected := features.count - len(selected):
        left_out.append(f"{unselected:,} not selected")
    if len(empty := selected[~model.used[selected]]):
        left_out.append(f"{len(empty):,} wholly missing{_examples(model, empty)}")
    yield "Columns left out", "; ".join(left_out) or "none"
    if len(constant := np.flatnonzero(model.used & (model.var == 0))):
        yield "Constant columns", f"{len(constant):,}, adding nothing{_examples(model, constant)}"


def _examples(model: Model, columns: Array) -> str:
    """A grid's cells are seen better on its maps than in a list."""
    features = model.recipe.features
    if features.names is None and len(features.shape) > 1:
        return ""
    rest = f" and {len(columns) - _MOST_NAMES:,} more" if len(columns) > _MOST_NAMES else ""
    return f" ({', '.join(_name(model, column) for column in columns[:_MOST_NAMES])}{rest})"


def _drift(model: Model) -> Iterator[tuple[str, str]]:
    if drift := model.drift:
        lowest = int(np.argmin(drift.cosines))
        yield (
            "Drift in the last update",
            f"{drift.largest_angle_degrees:.3g}° at most; PC{lowest + 1} moved most, "
            f"with a cosine of {drift.cosines[lowest]:.4f}",
        )


def settings(model: Model) -> Rows:
    recipe, habit = model.recipe, model.recipe.habit
    reading = {
        "sample_weight": recipe.weight_key,
        "key": habit.key,
        "sample_axes": habit.sample_axes,
        "id_columns": habit.id_columns,
    }
    given = recipe.settings.as_dict() | {name: value for name, value in reading.items() if value}
    brief = reprlib.Repr()
    brief.maxstring, brief.maxlevel = 60, 2
    return [(name, brief.repr(value)) for name, value in given.items()]


def inputs(ledger: Ledger) -> dict[str, Any]:
    """The first inputs and the latest, with a count of those between."""
    entries, half = list(ledger.entries), _MOST_INPUTS // 2
    between = entries[half:-half]
    rows = [
        (shortened(redact(str(entry)), 300), f"{entry.counted:,}", f"{entry.rows:,}")
        for entry in (entries[:half] + entries[-half:] if between else entries)
    ]
    if between:
        used, held = sum(one.counted for one in between), sum(one.rows for one in between)
        rows.insert(half, (f"… {len(between):,} more …", f"{used:,}", f"{held:,}"))
    return {"count": len(entries), "rows": rows}


def _name(model: Model, column: int) -> str:
    return shortened(feature_name(model.recipe.features, column), 60)
