"""Summing a model's rows again in float64, for components that float32 sums cannot vouch for."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from streampca.engine.execute.feed import Feed
from streampca.engine.execute.run import Run
from streampca.engine.extend.verify import holdings
from streampca.engine.fit.choose import plan_fit
from streampca.engine.fit.covariance import accumulate
from streampca.engine.fit.plan import Demand
from streampca.engine.fit.planned import PlannedFit
from streampca.errors import InputError, listing
from streampca.model.ledger import Entry, Ledger, Segment
from streampca.model.sums import Sums
from streampca.moments.moments import Moments
from streampca.moments.rounding import column_errors
from streampca.sources.input import Input, Reading
from streampca.sources.opening import open_files
from streampca.sources.source import Source, Span
from streampca.sources.weights import weights_of
from streampca.storage.locations import Location

log = logging.getLogger("streampca")

#: Gives the rows in memory that a model was fitted on; None once they are gone.
Reopen = Callable[[], Source | None]
# Rows in memory have no hash. They are the same ones if their mean has moved by no more than this
# share of their deviation, and their squares by no more than rounding has.
_SAME_MEAN = 1e-7


def reread(run: Run, sums: Sums, in_memory: Reopen | None) -> Sums:
    """Raises an InputError if some of the rows are gone or have changed."""
    recipe, earlier = sums.recipe, sums.moments
    held = in_memory() if in_memory else None
    spans = (*(held.spans if held else ()), *_spans_in_files(run, sums))
    gone = InputError(
        "some of its rows were given in memory, and are gone or have changed (a saved model does "
        "not keep them)"
    )
    if not spans:
        raise gone
    log.info("Float32 sums cannot vouch for these components: reading the rows again in float64")
    source = Source(spans, recipe.habit)
    feed = Feed.for_fit(source, recipe, weights_of(source, recipe.weight_key), "the model")
    kept = earlier.scatter.nbytes
    demand = Demand(feed, recipe.settings, run.resources, extensible=True, held=kept)
    moments = accumulate(run, PlannedFit(recipe, feed, plan_fit(demand))).moments
    if moments.rows != earlier.rows or (held and not _are_of_same_rows(moments, earlier)):
        raise gone
    return replace(sums, moments=replace(moments, first_row=None))


def _spans_in_files(run: Run, sums: Sums) -> Iterator[Span]:
    """Each counted range of rows, from any file that still has it."""
    entries, holders = sums.ledger.entries, dict[Segment, Input]()
    for entry in entries:
        if not holders.keys() >= set(entry.segments):
            with suppress(InputError):
                holders = dict.fromkeys(entry.segments, _unchanged(run, sums, entry)) | holders
    counted = list(_counted_segments(sums.ledger))
    if lost := dict.fromkeys(str(entry) for entry, one in counted if one not in holders):
        raise InputError(
            f"these inputs are gone or have changed: {listing(lost)}. If they have only moved, "
            "run update with their new paths"
        )
    return (Span(holders[one], range(one.start, one.stop)) for _, one in counted)


def _counted_segments(ledger: Ledger) -> Iterator[tuple[Entry, Segment]]:
    """A copy, or a file that has moved, repeats the segments that came in under another name."""
    seen: set[Segment] = set()
    for entry in sorted(ledger.entries, key=lambda entry: entry.counted < entry.held):
        is_original = entry.counted == entry.held
        yield from ((entry, one) for one in entry.segments if is_original or one not in seen)
        seen.update(entry.segments)


def _unchanged(run: Run, sums: Sums, entry: Entry) -> Input:
    source = open_files([Location.of(entry.name)], sums.recipe.reading(Reading(entry.key or None)))
    holdings(run, source, Ledger([entry]), weights_of(source, sums.recipe.weight_key), False)
    return source.first


def _are_of_same_rows(exact: Moments, rounded: Moments) -> bool:
    if not np.array_equal(exact.seen, rounded.seen):
        return False
    moved = (exact.origin - rounded.origin) + (exact.offset - rounded.offset)
    is_in_place = np.abs(moved) <= _SAME_MEAN * np.sqrt(exact.squares / exact.weight)
    errors = column_errors(rounded.rounding, rounded.bias) + _SAME_MEAN * exact.squares
    return bool((is_in_place & (np.abs(exact.squares - rounded.squares) <= errors)).all())
