"""Where the points come from: stored scores, or data and a model."""

from typing import Any

import numpy as np

from streampca.arrays import Array
from streampca.engine.apply import stored_scores, uses
from streampca.engine.apply.application import Application
from streampca.errors import InputError, SettingsError, listing
from streampca.model.model import Model
from streampca.model.operations import Copy, Scores
from streampca.plot.basics import check_numbers
from streampca.sources.batches import is_batches
from streampca.sources.opening import as_source
from streampca.sources.source import Source


def opened(data: Any, model: Model | None) -> Source:
    if is_batches(data):
        raise InputError(
            "A plot cannot be drawn from batches, which can be read only once. Give the scores "
            "that transform or transform_to makes of them."
        )
    return as_source(data, model.recipe.reading() if model else stored_scores.reading())


def holds_scores(source: Source, model: Model) -> bool:
    """Whether what came with a model is its scores, and not data to project."""
    if "model_id" in stored_scores.provenance(source.first):
        return True
    names, own = source.features.names, model.recipe.features
    by_name = names is not None and own.names is not None and np.isin(names, own.names).any()
    return not by_name and own.count != source.shape[1] == model.count


def check_scores(source: Source, model: Model | None) -> None:
    if model:
        stored_scores.check_made_by(source, model)
    is_vouched = all(map(stored_scores.provenance, source.inputs))
    too_wide = model and not is_vouched and max(components_in(source)) > model.count
    if too_wide or source.is_sparse or _is_other_output(source):
        raise InputError(
            f"{source.name}: its {source.shape[1]:,} columns are not scores"
            f"{f' of {model.count:,} components' if model else ''}. Give what transform wrote."
        )


def _is_other_output(source: Source) -> bool:
    """Outlier scores carry the model's id as well."""
    first, names = source.first, source.features.names
    if not stored_scores.provenance(first):
        return False
    key = first.origin.key if first.origin else ""
    return key.endswith("outliers") if key else names is not None and "T2" in names


def components_in(source: Source) -> list[int]:
    """Those that some scores belong to, counted from 1."""
    return list(stored_scores.components(source))


def stored(source: Source, numbers: list[int]) -> Application:
    """The scores of some components."""
    columns = stored_scores.components(source)
    check_numbers(numbers, max(columns))
    if absent := [f"PC{number}" for number in numbers if number not in columns]:
        raise SettingsError(f"{source.name} has no scores of {listing(absent)}. Choose others.")
    feed = stored_scores.feed(source, [columns[number] for number in numbers])
    return Application(feed, Copy(len(numbers)), np.dtype(float))


def projected(source: Source, model: Model, numbers: list[int]) -> Application:
    """The scores of data, along only the components that are drawn."""
    check_numbers(numbers, model.count)
    scores = Scores(model, np.array(numbers) - 1)
    return Application(uses.data_feed(source, model), scores, np.dtype(float))


def deviations(model: Model | None, numbers: list[int]) -> Array | None:
    """How the training scores spread."""
    if model is None or max(numbers) > len(model.spectrum):
        return None
    whiten = model.recipe.settings.whiten
    return np.ones(len(numbers)) if whiten else np.sqrt(model.spectrum[np.array(numbers) - 1])
