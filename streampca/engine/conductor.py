"""Fitting, extending and merging, from first to last. Both ways in call these."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streampca.engine.execute.feed import Feed
from streampca.engine.execute.run import Run
from streampca.engine.extend.batches import Pending
from streampca.engine.extend.update import Extension, changed_files
from streampca.engine.extend.verify import check_one_version
from streampca.engine.fit.choose import SOLVERS, plan_fit
from streampca.engine.fit.covariance import accumulate
from streampca.engine.fit.plan import Demand
from streampca.engine.fit.planned import PlannedFit, hashed
from streampca.engine.fitted import Fitted
from streampca.errors import SettingsError
from streampca.model.learning import filled_blanks, informed, widened
from streampca.model.ledger import Ledger, Shard
from streampca.model.model import check_enough_rows, check_rank
from streampca.model.recipe import Recipe, disagreement
from streampca.model.sums import Sums, merge_sums
from streampca.moments.moments import Moments
from streampca.settings import Rank, Resources, Settings
from streampca.sources.input import Reading
from streampca.sources.opening import open_files
from streampca.sources.source import Source
from streampca.sources.weights import Weights, weights_of
from streampca.storage.locations import Location

_NOTHING_ADDED = {"rows_added": 0, "rows_verified": 0, "inputs_added": [], "inputs_skipped": []}
# A column may be missing by chance in this many first rows, which "drop" then leaves out.
_FEW_ROWS = 32


def plan(
    source: Source,
    settings: Settings,
    resources: Resources,
    sample_weight: Any = None,
    as_part: bool = False,
    shard: tuple[int, int] | None = None,
) -> PlannedFit:
    """Plan a first fit. A part, as each shard is, has sums that are not solved."""
    recipe = Recipe.for_source(source, settings, sample_weight)
    feed = Feed.for_fit(source, recipe, weights_of(source, sample_weight), source.first.name)
    if as_part:
        _check_extensible(settings)
    elif feed.weights is None:
        rows = source.shape[0]
        check_enough_rows(rows, rows)
        check_rank(settings.n_components, min(rows, feed.width), rows, feed.width)
    feed = replace(feed, source=source.shard(*shard)) if shard else feed
    planned = plan_fit(Demand(feed, settings, resources, extensible=as_part))
    return PlannedFit(recipe, feed, planned, Shard(_job_name(source), *shard) if shard else None)


def fit(run: Run, planned: PlannedFit, as_part: bool = False) -> Fitted:
    planned.begin(run)
    inputs = planned.feed.source.locations
    if as_part:
        summed = accumulate(run, planned)
        return Fitted.of(planned.sums_of(summed.moments, summed.segments), inputs=inputs)
    return Fitted.of(*SOLVERS[planned.plan.solver].solve(run, planned), inputs=inputs)


def is_result_of(fitted: Fitted, planned: PlannedFit) -> bool:
    """Whether a model is what this fit would make, by its settings and its inputs' stamps."""

    def inputs_of(entries: Iterable[Any]) -> list[tuple[Any, ...]]:
        return sorted((one.name, one.key, one.stamp, one.rows, one.counted) for one in entries)

    own, wanted = (
        hashed([recipe.settings.as_dict(), vars(recipe.habit), recipe.weight_key])
        for recipe in (fitted.recipe, planned.recipe)
    )
    entries = planned.entries((), {})
    is_whole = all(entry.rows == entry.counted for entry in entries)
    same_inputs = inputs_of(fitted.ledger().entries) == inputs_of(entries)
    return fitted.model is not None and own == wanted and is_whole and same_inputs


def empty(source: Source, settings: Settings, sample_weight: Any) -> Fitted:
    """With no rows yet, for rows like those of a source."""
    _check_extensible(settings)
    recipe = Recipe.for_source(source, settings, sample_weight)
    return Fitted.of(Sums(recipe, Ledger(), Moments.empty(np.zeros(recipe.width, bool), False)))


def unseen(run: Run, fitted: Fitted, files: Sequence[Location], given: Reading) -> Source | None:
    """The files that a model may not hold in full. No other is opened."""
    reading = fitted.recipe.reading(given)
    run.notes |= _NOTHING_ADDED
    if reading.rows is None:  # A slice counts the rows of all the files.
        changed = changed_files(fitted.ledger(), files, reading)
        run.notes["inputs_unchanged"], files = len(files) - len(changed), changed
    return open_files(files, reading) if files else None


def settled(fitted: Fitted) -> Fitted:
    """Before a call that adds rows: those that it holds may not be dropped for what it adds."""
    pending = fitted.loaded()
    if pending.sums.moments.is_settled or not (fitted.model or pending.rows > _FEW_ROWS):
        return fitted
    sums = replace(pending.sums, moments=replace(pending.sums.moments, is_settled=True))
    return replace(fitted, pending=replace(pending, sums=sums))


def plan_extension(run: Run, fitted: Fitted, source: Source, sample_weight: Any) -> PlannedFit:
    """The plan for adding a source, if all its rows prove new."""
    feed = _feed_for(fitted.recipe, source, sample_weight)
    demand = Demand(feed, fitted.recipe.settings, run.resources, extensible=True)
    return PlannedFit(fitted.recipe, feed, plan_fit(demand))


def extend(
    run: Run,
    fitted: Fitted,
    source: Source,
    sample_weight: Any,
    trust_appends: bool = False,
    owned: bool = False,
) -> Fitted:
    """With the rows of a source that it does not hold. A refusal leaves `fitted` as it was.

    With `owned`, its sums may be written over instead, which halves the memory.
    """
    earlier = fitted.loaded()
    earlier.sums.check_extensible()
    if filled := filled_blanks(fitted.recipe, source):
        earlier = Pending(widened(earlier.summed(), filled, source.name))
        fitted = replace(fitted, recipe=earlier.sums.recipe, model=None, is_stale=True)
    feed = _feed_for(fitted.recipe, source, sample_weight)
    if not run.checkpoint.location and (pending := earlier.plus(feed)):
        run.passes, run.rows_read = 1, source.shape[0]
        notes = {"rows_added": run.rows_read, "inputs_added": [source.name]}
        notes |= {"bytes_read": source.stored_bytes, "columns_set_aside": source.set_aside}
    else:
        extension = Extension(run, earlier.summed(), trust_appends, owned)
        extension.add(feed)
        pending, notes = Pending(extension.sums), extension.notes()
    run.notes = _NOTHING_ADDED | run.notes | notes
    if notes["rows_added"]:
        fitted = replace(fitted, is_stale=True)
        if (recipe := informed(fitted.recipe, source)) is not fitted.recipe:
            fitted = replace(fitted, recipe=recipe)
            pending = replace(pending, sums=replace(pending.sums, recipe=recipe))
    # Many batches may be slices of one file.
    inputs = {one.identity: one for one in fitted.inputs + source.locations}
    return replace(fitted, pending=pending, is_changed=True, inputs=tuple(inputs.values()))


def solve_as_update(run: Run, fitted: Fitted, rank: Rank, keep_count: bool) -> Fitted:
    """Solve so that scores keep their meaning: signs, and k if asked, follow the last model."""
    earlier = fitted.model
    if not (earlier or fitted.has_rows_for(rank)):
        return fitted
    wanted = earlier.count if earlier and keep_count else rank
    fitted = replace(fitted, notes={})
    model = fitted.solving(None if fitted.is_stale else earlier, wanted, run.resources)
    run.passes += fitted.notes.pop("passes", 0)
    run.notes |= fitted.notes
    if earlier and fitted.is_stale:
        model = model.following(earlier)
    is_changed = fitted.is_changed or not earlier or model.count != earlier.count
    model = replace(model, recipe=model.recipe.asking(rank))
    return replace(fitted, model=model, is_stale=False, is_changed=is_changed)


def merge(run: Run, parts: Iterable[Fitted], names: Sequence[str]) -> Fitted:
    """Not yet solved. The sums of a part that is on disk do not stay in memory."""
    inputs: list[Location] = []
    stamps: dict[str, str] = {}
    in_shards: set[str] = set()

    def sums_of(part: Fitted) -> Sums:
        sums = part.loaded(keep=False).summed()
        inputs.extend(part.inputs)
        stamps.update(part.stamps)
        in_shards.update(entry.name for entry in sums.ledger.entries if sums.ledger.shard)
        return sums

    sums = merge_sums(map(sums_of, parts), names)
    for entry in sums.ledger.entries:
        if not entry.stamp and entry.name in in_shards:
            check_one_version(run, sums, entry)
    return Fitted.of(sums, inputs=tuple(inputs), stamps=stamps)


def _feed_for(recipe: Recipe, source: Source, sample_weight: Any) -> Feed:
    other = "the model" if source.origins else "StreamingPCA"
    return Feed.for_fit(source, recipe, _later_weights(recipe, source, sample_weight), other)


def _later_weights(recipe: Recipe, source: Source, given: Any) -> Weights | None:
    """Later inputs are weighted by the model's own key, unless they are bare arrays."""
    first = source.first
    if given is None and (first.origin or first.labels or first.features.names is not None):
        return weights_of(source, recipe.weight_key)
    if first.origin and (given if isinstance(given, str) else None) != recipe.weight_key:
        raise disagreement("sample_weight", recipe.weight_key, given, "this run")
    return weights_of(source, given)


def _check_extensible(settings: Settings) -> None:
    if settings.solver not in ("auto", "covariance"):
        raise SettingsError(
            f"The {settings.solver} solver reads its input several times and keeps no sums, so it "
            "cannot take batches, parts or updates. Use solver='covariance', or one plain fit."
        )


def _job_name(source: Source) -> str:
    """The same for each shard of one job, even where each has its own copy of the files."""
    files = [origin.location.path.rpartition("/")[2] for origin in source.origins]
    keys = [origin.key for origin in source.origins]
    return hashed([files, keys, [str(span.rows) for span in source.spans]])
