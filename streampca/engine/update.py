"""Adding files to a state, so that each row counts once however often it is offered."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from streampca.engine.accumulate import accumulate
from streampca.engine.feed import Feed
from streampca.engine.fit import begin, entries_of, entry_for
from streampca.engine.plan import Demand, plan_fit
from streampca.engine.run import Run, check_unchanged
from streampca.engine.verify import Holding, holdings
from streampca.errors import ModelError
from streampca.ledger import Entry, Ledger, Segment
from streampca.locations import Location, retrying
from streampca.moments.summary import Moments
from streampca.recipe import Recipe, disagreement
from streampca.sources.input import Input, Reading, stamp_of
from streampca.sources.source import Source, Span
from streampca.sources.weights import Weights, weights_of
from streampca.state import State

log = logging.getLogger("streampca")


def empty_state(recipe: Recipe) -> State:
    return State(recipe, Ledger(), Moments.empty(np.zeros(recipe.width, bool), diagonal=False))


def check_updatable(state: State) -> None:
    state.check_has_sums("be updated")
    if shard := state.ledger.shard:
        raise ModelError(
            f"The model is shard {shard.number}/{shard.count} of a job. Merge all the shards, and "
            "update the result."
        )


def weight_argument(recipe: Recipe, given: Any, from_files: bool) -> Any:
    """Files are weighted as the model's own were."""
    if from_files and given is None:
        return recipe.weight_key
    key = given if isinstance(given, str) else None
    if from_files and key != recipe.weight_key:
        raise disagreement("sample_weight", recipe.weight_key, given, "this run")
    return given


def changed_files(
    run: Run, ledger: Ledger, files: Sequence[Location], reading: Reading
) -> list[Location]:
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
    run.notes["inputs_unchanged"] = len(files) - len(changed)
    return changed


@dataclass
class Extension:
    """Adds the rows of a source that a state does not hold."""

    run: Run
    state: State
    trust_appends: bool = False
    #: Whether the state's sums may be written over, which halves the memory.
    owned: bool = False
    rows_added: int = 0
    added: list[str] = field(default_factory=list)
    skipped: list[dict[str, str]] = field(default_factory=list)

    def add(self, source: Source, sample_weight: Any) -> None:
        recipe = self.state.recipe
        weights = weights_of(source, sample_weight)
        feed = Feed.for_fit(source, recipe, weights, "the model")
        spans = list(self._distinct(source.spans))
        while spans:
            spans = self._add_round(
                replace(feed, source=replace(source, spans=tuple(spans))), weights
            )

    def notes(self) -> dict[str, Any]:
        return {
            "rows_added": self.rows_added,
            "inputs_added": self.added,
            "inputs_skipped": self.skipped,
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

    def _add_round(self, feed: Feed, weights: Weights | None) -> list[Span]:
        """Add what can be added now. Returns what must be checked again after that."""
        state, source = self.state, feed.source
        stored_weights = weights if state.recipe.weight_key else None
        held = holdings(self.run, source, state.ledger, stored_weights, self.trust_appends)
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
        check_unchanged(source)
        self.state = replace(
            self.state, ledger=state.ledger.recording(_with_counts(settled, state.ledger))
        )
        return later

    def _sum(self, feed: Feed, held: dict[Input, Holding]) -> list[Entry]:
        recipe, start = self.state.recipe, self.state.moments
        demand = Demand(feed, recipe.settings, self.run.resources, extensible=True)
        plan = plan_fit(demand if self.owned else replace(demand, held=start.scatter.nbytes))
        begin(self.run, feed, recipe, plan, earlier=_fingerprint(self.state))
        if plan.serial and not self.owned:
            start = replace(start, scatter=start.scatter.copy())
        part = accumulate(self.run, feed, recipe, plan, replace(start, first_row=-1))
        self.state = replace(self.state, moments=replace(part.moments, first_row=-1))
        self.rows_added += feed.source.shape[0]
        self.added += [one.name for one in feed.source.inputs]
        return entries_of(
            feed.source, part, {one: holding.segments for one, holding in held.items()}
        )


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


def _fingerprint(state: State) -> str:
    moments = state.moments
    return repr(
        (
            moments.rows,
            moments.weight,
            moments.offset.tobytes().hex(),
            moments.squares.tobytes().hex(),
        )
    )
