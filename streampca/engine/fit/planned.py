"""A fit that is planned, and has read no rows."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash

from streampca.engine.execute.feed import Feed
from streampca.engine.execute.run import Run
from streampca.engine.fit.plan import Plan
from streampca.errors import SettingsError
from streampca.model.ledger import Entry, Ledger, Segment, Shard, disjoint
from streampca.model.recipe import Recipe
from streampca.model.sums import Sums
from streampca.moments.moments import Moments
from streampca.sources.input import Input
from streampca.sources.weights import HeldWeights
from streampca.version import __version__

log = logging.getLogger("streampca")


@dataclass(frozen=True, eq=False)
class PlannedFit:
    recipe: Recipe
    feed: Feed
    plan: Plan
    shard: Shard | None = None

    def summary(self) -> dict[str, Any]:
        return self.feed.source.summary() | self.plan.summary()

    def begin(self, run: Run, start: Moments | None = None) -> None:
        """Say what will be done, and pick up the checkpoint of just this job if there is one."""
        source, plan = self.feed.source, self.plan
        log.info("Reading %s", source.describe())
        if plan.solver != "covariance":
            log.info("Using the %s solver: %s", plan.solver, plan.reason)
        if plan.cuts.reads > 1:
            message = "Reading each chunk %d times: the rows stored together pass the budget"
            log.info(message, plan.cuts.reads)
        run.notes |= {"reason": plan.reason, "bytes_read": source.stored_bytes}
        run.notes["columns_set_aside"] = source.set_aside
        run.checkpoint.begin(self._name(start) if run.checkpoint.location else "")

    def _name(self, start: Moments | None) -> str:
        """A hash of all that the result depends on."""
        spans = []
        for span in self.feed.source.spans:
            if (origin := span.input.origin) is None:
                raise SettingsError(
                    "checkpoint needs inputs that are files: nothing would show that rows in "
                    "memory are the same ones when the job resumes. Give their path instead."
                )
            place = origin.location.identity, origin.key, span.input.layout.sample_axes
            spans.append((place, origin.stamp, str(span.rows)))
        recipe, weights = self.recipe, (self.feed.weights or {}).values()
        arrays = [one.values for one in weights if isinstance(one, HeldWeights)][:1]
        arrays += [start.offset, start.squares, np.array([start.weight])] if start else []
        held = [xxhash.xxh3_128_hexdigest(array.tobytes()) for array in arrays]
        how = recipe.settings.as_dict(), vars(recipe.habit), recipe.weight_key, self.plan.shape
        return hashed([__version__, np.__version__, spans, held, how])

    def sums_of(self, moments: Moments, segments: Iterable[Segment]) -> Sums:
        ledger = Ledger(shard=self.shard).recording(self.entries(segments, {}))
        return Sums(self.recipe, ledger, replace(moments, first_row=None))

    def entries(
        self, segments: Iterable[Segment], held: Mapping[Input, Sequence[Segment]]
    ) -> list[Entry]:
        """An entry for each file, from the segments of the source and those that were held."""
        source, found, counted = self.feed.source, defaultdict(list), defaultdict[Input, int](int)
        for segment in segments:
            span, start = source.locate(segment.start)
            stop = start + segment.stop - segment.start
            found[span.input].append(segment._replace(start=start, stop=stop))
        for span in source.spans:
            counted[span.input] += len(span.rows)
        return [
            entry_for(one, disjoint([*held.get(one, ()), *found[one]]), counted[one])
            for one in source.inputs
            if one.origin
        ]

    def in_float64(self) -> "PlannedFit":
        method = replace(self.plan.method, rounded=False)
        return replace(self, plan=replace(self.plan, method=method))


def entry_for(one: Input, segments: Sequence[Segment], counted: int) -> Entry:
    assert one.origin
    origin, rows = one.origin, one.matrix.shape[0]
    file = origin.location.identity, origin.key, origin.default_key, origin.stamp, origin.companions
    return Entry(*file, rows, segments, counted)


def hashed(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value).encode())
