"""Where the points come from: stored scores, or data and a model."""

from dataclasses import replace
from typing import Any

import numpy as np

from streampca.arrays import Array
from streampca.engine.apply import export
from streampca.engine.apply.projection import Projection
from streampca.errors import InputError, ModelError
from streampca.model.model import Model
from streampca.model.operations import Copy
from streampca.plot.basics import check_numbers
from streampca.sources.batches import is_batches
from streampca.sources.input import Reading
from streampca.sources.opening import as_source
from streampca.sources.source import Source


def opened(data: Any, model: Model | None) -> Source:
    if is_batches(data):
        raise InputError(
            "A plot cannot be drawn from batches, which can be read only once. Give the scores "
            "that transform or transform_to makes of them."
        )
    return as_source(data, model.recipe.reading() if model else Reading(habit=export.SCORES))


def holds_scores(source: Source, model: Model) -> bool:
    """Whether what came with a model is its scores, and not data to project."""
    if "model_id" in export.provenance(source.first.attrs, source.first.name):
        return True
    names, own = source.features.names, model.recipe.features
    by_name = names is not None and own.names is not None and np.isin(names, own.names).any()
    return not by_name and own.count != source.shape[1] == model.count


def check_scores(source: Source, model: Model | None) -> None:
    is_vouched = True
    for one in source.inputs:
        made_by = export.provenance(one.attrs, one.name).get("model_id")
        is_vouched &= bool(made_by)
        if model and made_by and made_by != model.id:
            raise ModelError(
                f"{one.name}: these scores are another model's (id {made_by}, not {model.id}). "
                "Use the model that made them, or transform again."
            )
    too_wide = model and not is_vouched and export.scores_feed(source).width > model.count
    if too_wide or source.is_sparse or _is_other_output(source):
        raise InputError(
            f"{source.name}: its {source.shape[1]:,} columns are not scores"
            f"{f' of {model.count:,} components' if model else ''}. Give what transform wrote."
        )


def _is_other_output(source: Source) -> bool:
    """Outlier scores carry the model's id as well."""
    first, names = source.first, source.features.names
    if not export.provenance(first.attrs, first.name):
        return False
    key = first.origin.key if first.origin else ""
    return key.endswith("outliers") if key else names is not None and "PC1" not in names


def stored(source: Source, numbers: list[int]) -> Projection:
    """Some columns of scores, counted from 1."""
    feed = export.scores_feed(source)
    check_numbers(numbers, feed.width)
    picked = np.array(numbers) - 1
    columns = picked if feed.columns is None else feed.columns[picked]
    return Projection.of(replace(feed, columns=columns), Copy(len(numbers)), np.float64)


def projected(source: Source, model: Model, numbers: list[int]) -> Projection:
    """The scores of data, along only the components that are drawn."""
    check_numbers(numbers, model.count)
    picked = np.array(numbers) - 1
    # PC1 sets the scale of the numerical rank, below which whitened scores are 0.
    resolved = model.is_resolved[picked] | (not model.recipe.settings.whiten)
    part = replace(
        model,
        components=model.components[picked] * resolved[:, np.newaxis],
        spectrum=model.spectrum[picked],
    )
    return export.projection_of("scores", source, part, np.float64)


def deviations(model: Model | None, numbers: list[int]) -> Array | None:
    """How the training scores spread."""
    if model is None or max(numbers) > len(model.spectrum):
        return None
    whiten = model.recipe.settings.whiten
    return np.ones(len(numbers)) if whiten else np.sqrt(model.spectrum[np.array(numbers) - 1])
