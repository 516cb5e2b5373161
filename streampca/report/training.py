"""Finding the training rows behind some scores, for the labels that the scores did not keep."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from streampca.engine.execute.run import Run
from streampca.errors import StreamPCAError
from streampca.model.ledger import Entry, Ledger
from streampca.model.model import Model
from streampca.plot import origins
from streampca.settings import Resources
from streampca.sources.files import open_file
from streampca.sources.gaps import with_gaps_marked
from streampca.sources.input import Input, Reading
from streampca.sources.source import Source, Span
from streampca.storage.locations import Location

_PLACES, _ROWS_EACH = 5, 16
# Wide enough for scores in float16.
_TOLERANCE = 2e-3


def training_source(
    resources: Resources, model: Model, ledger: Ledger, scores: Source
) -> Source | None:
    """The training files, whole or as far as they were fitted, if these are their scores."""
    entries = [entry for entry in ledger.entries if entry.counted]
    # A model may come from anyone, and must not make this process call a host that it names.
    if not entries or any(Location.of(entry.name).is_remote for entry in entries):
        return None
    try:
        inputs = [_opened(model, entry) for entry in entries]
        whole = Source.of(inputs, model.recipe.habit)
        candidates = whole, replace(whole, spans=_fitted_spans(inputs, entries) or whole.spans)
        return next((one for one in candidates if _gives(resources, model, one, scores)), None)
    except StreamPCAError:
        return None


def _opened(model: Model, entry: Entry) -> Input:
    reading = Reading(None if entry.default_key else entry.key or None)
    reading = model.recipe.reading(reading)
    return with_gaps_marked(open_file(Location.of(entry.name), reading), reading)


def _fitted_spans(inputs: Sequence[Input], entries: Sequence[Entry]) -> tuple[Span, ...]:
    return tuple(
        Span(one, range(one.matrix.shape[0])[segment.start : segment.stop])
        for one, entry in zip(inputs, entries, strict=True)
        for segment in sorted(entry.segments)
    )


def _gives(resources: Resources, model: Model, data: Source, scores: Source) -> bool:
    """A test set may have as many rows, so some are projected again and compared."""
    if (count := data.shape[0]) != scores.shape[0]:
        return False
    numbers = [number for number in origins.components_in(scores)[:3] if number <= model.count]
    if not numbers:
        return False
    run = Run(replace(resources, scheduler="threads", progress=False))
    spread = origins.deviations(model, numbers)
    assert spread is not None
    for start in np.unique(np.linspace(0, max(0, count - _ROWS_EACH), _PLACES, dtype=int)).tolist():
        rows = range(start, min(count, start + _ROWS_EACH))
        again = origins.projected(data.part(rows), model, numbers).collect(run)[0]
        stored = origins.stored(scores.part(rows), numbers).collect(run)[0]
        if not np.allclose(again, stored, _TOLERANCE, _TOLERANCE * spread[0], equal_nan=True):
            return False
    return True
