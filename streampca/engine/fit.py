"""A fit from first to last: the plan, the passes, the solve, and the entries for the ledger."""

import json
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash

from streampca.engine.accumulate import accumulate
from streampca.engine.feed import Feed
from streampca.engine.plan import Demand, Plan, plan_fit
from streampca.engine.run import Run, check_unchanged
from streampca.engine.summing import Part
from streampca.errors import PrecisionError, SettingsError
from streampca.ledger import Entry, Ledger, Segment, Shard, disjoint
from streampca.model import Model, assemble, check_enough_rows, check_rank
from streampca.recipe import Recipe
from streampca.settings import Resources, Settings
from streampca.sources.alignment import meaning_of
from streampca.sources.input import Input
from streampca.sources.source import Source
from streampca.sources.weights import weights_of
from streampca.state import State, solve
from streampca.version import __version__

log = logging.getLogger("streampca")


@dataclass(frozen=True, eq=False)
class Fit:
    """A fit that is planned, and has read no rows."""

    recipe: Recipe
    feed: Feed
    plan: Plan
    shard: Shard | None = None

    @classmethod
    def of(
        cls,
        source: Source,
        settings: Settings,
        resources: Resources,
        sample_weight: Any = None,
        partial: bool = False,
        shard: tuple[int, int] | None = None,
    ) -> "Fit":
        recipe, weights = (
            recipe_for(source, settings, sample_weight),
            weights_of(source, sample_weight),
        )
        feed = Feed.for_fit(source, recipe, weights, source.first.name)
        if partial or shard:
            check_extensible(settings)
        elif weights is None:
            rows = source.shape[0]
            check_enough_rows(rows, rows)
            check_rank(settings.n_components, min(rows, feed.width), rows, feed.width)
        part = None
        if shard:
            feed, part = (
                replace(feed, source=source.shard(*shard)),
                Shard(_job_name(source), *shard),
            )
        return cls(
            recipe, feed, plan_fit(Demand(feed, settings, resources, partial or bool(shard))), part
        )

    def summary(self) -> dict[str, Any]:
        return self.feed.source.summary() | self.plan.summary()

    def sums(self, run: Run) -> State:
        """Read the rows, and do not solve."""
        begin(run, self.feed, self.recipe, self.plan)
        return self._state(accumulate(run, self.feed, self.recipe, self.plan))

    def solved(self, run: Run) -> tuple[State, Model]:
        begin(run, self.feed, self.recipe, self.plan)
        if self.plan.solver == "covariance":
            return self._by_covariance(run)
        if self.plan.solver == "gram":
            from streampca.engine.gram import solve_by_gram as solver
        else:
            from streampca.engine.iterative import solve_iteratively as solver
        part, eigen = solver(run, self.feed, self.recipe, self.plan)
        state = self._state(part)
        return state, assemble(self.recipe, part.moments, eigen, self.plan.solver)

    def _by_covariance(self, run: Run) -> tuple[State, Model]:
        plan = self.plan
        while True:
            if run.journal.get("float64"):
                plan = replace(plan, method=replace(plan.method, rounded=False))
            state = self._state(accumulate(run, self.feed, self.recipe, plan))
            try:
                return state, solve(state, run.resources)
            except PrecisionError:
                log.info("Float32 products proved too coarse here: repeating the pass in float64")
            del state
            run.journal.put({"float64": True}, replacing=("sums", "rounded"))

    def _state(self, part: Part) -> State:
        source = self.feed.source
        check_unchanged(source)
        ledger = Ledger(shard=self.shard).recording(entries_of(source, part, {}))
        return State(self.recipe, ledger, replace(part.moments, first_row=-1))


def recipe_for(source: Source, settings: Settings, sample_weight: Any) -> Recipe:
    key = sample_weight if isinstance(sample_weight, str) else None
    attrs = meaning_of(source.first)
    return Recipe.of(settings, source.features, source.habit, weight_key=key, attrs=attrs)


def check_extensible(settings: Settings) -> None:
    if settings.solver not in ("auto", "covariance"):
        raise SettingsError(
            f"The {settings.solver} solver reads its input several times and keeps no sums, so it "
            "cannot take batches, parts or updates. Use solver='covariance', or one plain fit."
        )


def begin(run: Run, feed: Feed, recipe: Recipe, plan: Plan, earlier: str = "") -> None:
    """Say what will be done, and pick up the checkpoint of just this job if there is one."""
    log.info("Reading %s", feed.source.describe())
    if plan.solver != "covariance":
        log.info("Using the %s solver: %s", plan.solver, plan.reason)
    if plan.cuts.rereads > 1:
        log.info(
            "Reading each chunk %d times: the rows stored together pass the budget",
            plan.cuts.rereads,
        )
    source = feed.source
    run.notes |= {
        "reason": plan.reason,
        "columns_set_aside": source.set_aside,
        "bytes_read": int(sum(len(s.rows) * s.input.matrix.row_bytes for s in source.spans)),
    }
    if run.journal.location is not None:
        spans = [
            (
                one.origin.location.identity,
                one.origin.key,
                one.origin.stamp,
                str(span.rows),
                one.layout.sample_axes,
            )
            for span in source.spans
            if (one := span.input).origin
        ]
        shape = (
            plan.solver,
            str(plan.method),
            plan.cuts.count,
            plan.cuts.longest,
            plan.block_rows,
            plan.serial,
            plan.shares,
        )
        sizes = plan.staged_columns, plan.most_vectors
        job = (
            __version__,
            np.__version__,
            spans,
            recipe.settings.as_dict(),
            vars(recipe.habit),
            recipe.weight_key,
        )
        run.journal.begin(_hashed([job, shape, sizes, earlier]))
    else:
        run.journal.begin("")


def _job_name(source: Source) -> str:
    """The same for each shard of one job, even where each has its own copy of the files."""
    files = [
        one.origin.location.path.rpartition("/")[2] if one.origin else "" for one in source.inputs
    ]
    keys = [one.origin and one.origin.key for one in source.inputs]
    return _hashed([files, keys, [str(span.rows) for span in source.spans]])


def _hashed(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value).encode())


def entries_of(source: Source, part: Part, held: Mapping[Input, Sequence[Segment]]) -> list[Entry]:
    """An entry for each file that was read, with the segments that the model held already."""
    segments: dict[Input, list[Segment]] = defaultdict(list)
    for first, length, digest, head in part.hashes:
        span, start = source.locate(first)
        segments[span.input].append(Segment(start, start + length, digest, head))
    counted: dict[Input, int] = defaultdict(int)
    for span in source.spans:
        counted[span.input] += len(span.rows)
    return [
        entry_for(one, disjoint([*held.get(one, ()), *segments[one]]), counted[one])
        for one in source.inputs
        if one.origin
    ]


def entry_for(one: Input, segments: Sequence[Segment], counted: int) -> Entry:
    assert one.origin
    origin = one.origin
    name, rows = origin.location.identity, one.matrix.shape[0]
    return Entry(
        name,
        origin.key,
        origin.default_key,
        origin.stamp,
        origin.companions,
        rows,
        segments,
        counted,
    )
