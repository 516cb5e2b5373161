"""The scores, as the page shows them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.engine.execute.run import Run
from streampca.errors import redact
from streampca.model.ledger import Ledger
from streampca.model.model import Model
from streampca.plot import labels, origins, points
from streampca.plot.basics import BLUE, component_name, counted
from streampca.plot.colouring import Colouring
from streampca.plot.survey import Survey, survey
from streampca.plot.text import shortened
from streampca.report.training import training_source
from streampca.sources.labels import Label
from streampca.sources.source import Source

# The 3-D view's coordinates are whole numbers within this, which is finer than its pixels.
_REACH = 2000


@dataclass(frozen=True, eq=False)
class Cloud:
    name: str
    #: The components that it has, up to three, and what their axes are called.
    numbers: list[int]
    axes: list[str]
    survey: Survey
    colouring: Colouring | None

    @property
    def caption(self) -> str:
        rows = counted(len(self.survey.points), "row")
        shown = f"All {rows}" if self.survey.is_whole else f"A random sample of {rows}"
        by = f", coloured by {shortened(self.colouring.title, 80)}" if self.colouring else ""
        return f"{shown}{by}."

    def for_script(self) -> dict[str, Any]:
        """Each axis fills the box, and the order is shuffled so that no class hides another."""
        found, colouring = self.survey, self.colouring
        order = np.random.default_rng(0).permutation(len(found.points))
        low, high = found.frame.T
        inside = (found.points[order].clip(low, high) - low) / (high - low) * 2 - 1
        return {
            "reach": _REACH,
            "axes": self.axes,
            "points": np.rint(inside * _REACH).astype(int).ravel().tolist(),
            "palette": colouring.palette if colouring else [BLUE],
            "codes": colouring.codes[order].tolist() if colouring else [0] * len(order),
        }

    def summary(self) -> dict[str, Any]:
        found = self.survey
        return {
            "rows_drawn": found.scored,
            "rows_sampled": len(found.points),
            "rows_dropped": found.rows - found.scored,
            "rows_beyond_frame": found.density.beyond,
        }


def cloud_of(run: Run, model: Model, ledger: Ledger, source: Source, color: str | None) -> Cloud:
    origins.check_scores(source, model)
    numbers = origins.components_in(source)[:3]
    # Looked for first, so that a slip in the key does not cost a pass.
    label = _label(run, model, ledger, source, color) if color else None
    found = survey(run, origins.stored(source, numbers), origins.deviations(model, numbers))
    colouring = points.coloured(color, label, found) if color and label else None
    axes = [component_name(model, number) for number in numbers]
    return Cloud(redact(source.name), numbers, axes, found, colouring)


def _label(run: Run, model: Model, ledger: Ledger, source: Source, key: str) -> Label:
    if label := labels.find_label(source, key):
        return label
    if (training := training_source(run.resources, model, ledger, source)) is None:
        advice = " The training files cannot stand in: they are not here, or hold other rows."
        raise labels.no_such_label(source, key, advice)
    if label := labels.find_label(training, key):
        return label
    theirs = labels.listed(labels.label_names(training))
    raise labels.no_such_label(source, key, f" Those of {training.name} are: {theirs}.")
