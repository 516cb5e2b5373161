"""Adding files to sums, so that each row counts once however often it is offered."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from streampca.engine.execute.feed import Feed
from streampca.engine.execute.run import Run
from streampca.engine.extend.shift import ColumnSums, largest_shifts
from streampca.engine.extend.verify import Holding, holdings
from streampca.engine.fit.choose import plan_fit
from streampca.engine.fit.covariance import accumulate
from streampca.engine.fit.plan import Demand
from streampca.engine.fit.planned import PlannedFit, entry_for
from streampca.model.ledger import Entry, Ledger, Segment
from streampca.model.model import check_overflow
from streampca.model.sums import Sums
from streampca.sources.input import Input, Reading, stamp_of
from streampca.sources.source import Span
from streampca.sources.tables.lakes import Lakes
from streampca.storage.locations import Location, retrying


def changed_files(ledger: Ledger, files: Sequence[Location], reading: Reading) -> list[Location]:
    """The files that have to be opened: those that are new, touched or only partly held."""
    key = (reading.key or reading.habit.key or "").strip("/")
    known = {
        entry.name: entry
        for entry in ledger.entries
        if entry.is_whole and (entry.key == key or (entry.default_key and reading.key is None))
    }

    def is_unchanged(file: Location) -> bool:
        entry = known.get(file.identity)
        return bool(
            entry and entry.stamp == retrying(file, lambda: stamp_of(file, entry.companions))
        )

    changed = [file for file in files if not is_unchanged(file)]
    if not changed:  # Otherwise it is checked as they are added.
        _check_not_replaced(ledger, files)
    return changed


def _check_not_replaced(ledger: Ledger, files: Sequence[Location]) -> None:
    if held := [entry.name for entry in ledger.entries if entry.segments]:
        Lakes().check_held(held, files)


@dataclass
class Extension:
    """Adds the rows of a source that some sums do not hold."""

    run: Run
    sums: Sums
    trust_appends: bool = False
    #: Whether the sums may be written over, which halves the memory.
    owned: bool = False
    rows_added: int = 0
    added: list[str] = field(default_factory=list)
    skipped: list[dict[str, str]] = field(default_factory=list)
    shift: list[dict[str, Any]] = field(default_factory=list)

    def add(self, feed: Feed) -> None:
        before = ColumnSums.of(self.sums)
        _check_not_replaced(self.sums.ledger, [one.location for one in feed.source.origins])
        spans = list(self._distinct(feed.source.spans))
        while spans:
            spans = self._add_round(replace(feed, source=replace(feed.source, spans=tuple(spans))))
        self.shift = largest_shifts(before, ColumnSums.of(self.sums), self.sums.recipe)

    def notes(self) -> dict[str, Any]:
        return {
            "rows_added": self.rows_added,
            "inputs_added": self.added,
            "inputs_skipped": self.skipped,
            "shift": self.shift,
        }

    def _distinct(self, spans: Sequence[Span]) -> Iterator[Span]:
        seen: dict[Any, Input] = {}
        for span in spans:
            origin = span.input.origin
            first = seen.setdefault(
                origin and (origin.location.identity, origin.key, span.rows), span.input
            )
            if origin and first is not span.input:
                self._skip(span.input, f"it is {first.name}, given again")
            else:
                yield span

    def _skip(self, one: Input, reason: str) -> None:
        self.skipped.append({"input": one.name, "reason": reason})

    def _add_round(self, feed: Feed) -> list[Span]:
        """Add what can be added now. Returns what must be checked again after that."""
        sums, source = self.sums, feed.source
        stored_weights = feed.weights if sums.recipe.weight_key else None
        held = holdings(self.run, source, sums.ledger, stored_weights, self.trust_appends)
        fresh, later, settled = [], [], []
        growing: set[Segment] = set()
        for span in source.spans:
            holding = held.get(span.input, Holding())
            missing = [Span(span.input, rows) for rows in _outside(span.rows, holding.segments)]
            if missing and holding.segments and holding.segments[0] in growing:
                later.append(span)  # A copy of a file that has grown may have grown alike.
            elif missing:
                fresh += missing
                growing.update(holding.segments[:1])
            elif span.input.origin:
                copied = f"it has the same rows as {holding.original}"
                self._skip(span.input, copied if holding.original else "its rows are held already")
                settled.append(entry_for(span.input, holding.segments, 0))
        if fresh:
            settled += self._sum(replace(feed, source=replace(source, spans=tuple(fresh))), held)
        self.sums = replace(
            self.sums, ledger=sums.ledger.recording(_with_counts(settled, sums.ledger))
        )
        return later

    def _sum(self, feed: Feed, held: dict[Input, Holding]) -> list[Entry]:
        recipe, start = self.sums.recipe, replace(self.sums.moments, first_row=None)
        kept = 0 if self.owned else start.scatter.nbytes
        demand = Demand(feed, recipe.settings, self.run.resources, extensible=True, held=kept)
        fit = PlannedFit(recipe, feed, plan_fit(demand))
        fit.begin(self.run, start)
        if fit.plan.in_place and not self.owned:
            start = replace(start, scatter=start.scatter.copy())
        summed = accumulate(self.run, fit, start)
        check_overflow(recipe, summed.moments)
        self.sums = replace(self.sums, moments=replace(summed.moments, first_row=None))
        self.rows_added += feed.source.shape[0]
        self.added += [one.name for one in feed.source.inputs]
        return fit.entries(summed.segments, {one: found.segments for one, found in held.items()})


def _outside(rows: range, segments: Sequence[Segment]) -> Iterator[range]:
    start = rows.start
    for segment in segments:
        if gap := range(start, min(segment.start, rows.stop)):
            yield gap
        start = max(start, segment.stop)
    if start < rows.stop:
        yield range(start, rows.stop)


def _with_counts(entries: list[Entry], ledger: Ledger) -> list[Entry]:
    """The entries, with the rows that came in under the same names before."""
    before = {
        (entry.name, entry.key, entry.segments[0]): entry.counted
        for entry in ledger.entries
        if entry.segments
    }
    return [
        replace(
            entry,
            counted=entry.counted
            + sum(before.get((entry.name, entry.key, one), 0) for one in entry.segments),
        )
        for entry in entries
    ]
