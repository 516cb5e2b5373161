"""What a model can be used for. The estimator and the command line both start from this table."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from streampca.arrays import Array, is_real
from streampca.engine.apply import outputs, stored_scores
from streampca.engine.apply.application import TINY_BYTES, Application
from streampca.engine.execute.feed import Feed
from streampca.errors import InputError, SettingsError
from streampca.model import operations
from streampca.model.model import Model
from streampca.moments.missing import BadValue
from streampca.moments.preprocess import sees_whole_rows
from streampca.sources.input import Reading
from streampca.sources.source import Source
from streampca.writers import Output

# Setting up the operation costs more than applying it to a few rows.
_SCORES_OF: WeakKeyDictionary[Model, operations.Scores] = WeakKeyDictionary()


@dataclass(frozen=True)
class Use:
    """Unless it says otherwise, its input is data like that which the model was fitted on."""

    #: Takes the source, the model, and the type of the results if one was asked for.
    application: Callable[[Source, Model, Any], Application]
    output: Callable[[Application, Model], Output]
    reading: Callable[[Model, Reading], Reading] = lambda model, given: model.recipe.reading(given)
    input_width: Callable[[Model], int] = lambda model: len(model.mean)
    components_needed: Callable[[Source, Model], int] = lambda source, model: model.count
    #: What the user should know about the results, if anything.
    caveat: Callable[[Model], str | None] = lambda model: None


def data_feed(source: Source, model: Model) -> Feed:
    """The used columns of a source's preprocessed rows, found by name where there are names."""
    recipe, steps = model.recipe, model.recipe.settings.preprocess
    recipe.check_meaning(source, "the model", joining=False)
    columns = None if model.used.all() else np.flatnonzero(model.used)
    # A row's total is another one if any column is absent or extra.
    needed = None if sees_whole_rows(steps) else model.used
    orders = source.aligned(recipe.features, "StreamingPCA", needed)
    return Feed(source, recipe.features, steps, columns, orders)


def _scoring(source: Source, model: Model, dtype: Any) -> Application:
    dtype = _float_type(dtype, _type_that_holds(source))
    return Application(data_feed(source, model), _scores_of(model), dtype)


def _scores_of(model: Model) -> operations.Scores:
    return _SCORES_OF.get(model) or _SCORES_OF.setdefault(model, operations.Scores(model))


def _measuring(
    operation: Callable[[Model], operations.Operation], source: Source, model: Model, dtype: Any
) -> Application:
    return Application(data_feed(source, model), operation(model), _float_type(dtype, np.float64))


def _reconstructing(source: Source, model: Model, dtype: Any) -> Application:
    stored_scores.check_made_by(source, model)
    columns = stored_scores.components(source)
    if max(columns) > model.count:
        raise InputError(
            f"{source.name} has {len(columns):,} columns of scores, up to PC{max(columns)}, and "
            f"the model has {model.count:,} components. Give the scores that it made."
        )
    return Application(
        stored_scores.feed(source, list(columns.values())),
        operations.Reconstruction(model, np.array(list(columns)) - 1),
        _float_type(dtype, _type_that_holds(source)),
    )


def _components_scored(source: Source, model: Model) -> int:
    """`transform -k` may have asked for more than the model's file holds."""
    is_own = stored_scores.provenance(source.first).get("model_id") == model.id
    return max(stored_scores.components(source)) if is_own else model.count


SCORES = Use(_scoring, outputs.of_scores)
OUTLIERS = Use(partial(_measuring, operations.Outliers), outputs.of_outliers)
LIKELIHOOD = Use(partial(_measuring, operations.LogLikelihood), outputs.of_likelihood)
RECONSTRUCTION = Use(
    _reconstructing,
    outputs.of_reconstruction,
    reading=lambda model, given: stored_scores.reading(given),
    input_width=lambda model: model.count,
    components_needed=_components_scored,
    caveat=operations.lasting_steps,
)


def scores_of_few_rows(model: Model, rows: Any) -> Array | None:
    """A short cut for serving: the operation of `SCORES`, called with no source and no pass.

    None for all but a few plain rows, and for whatever needs an error that names its place.
    """
    if type(rows) is not np.ndarray or rows.dtype not in (np.float32, np.float64):
        return None
    recipe, scores = model.recipe, _scores_of(model)
    whole = rows.shape[1:] == scores.factors.shape == model.mean.shape
    as_stored = recipe.habit.sample_axes is None and not recipe.settings.preprocess
    if not (whole and as_stored and 0 < rows.nbytes <= TINY_BYTES):
        return None
    out = np.empty((len(rows), model.count), rows.dtype)
    with suppress(BadValue), np.errstate(over="ignore"):
        scores(rows, 0, out, operations.Buffers())
        return None if np.isinf(out).any() else out
    return None


def _type_that_holds(source: Source) -> type:
    stored = (one.stored_dtype for one in source.inputs)
    return np.float32 if all(np.can_cast(dtype, np.float32) for dtype in stored) else np.float64


def _float_type(given: Any, default: Any) -> np.dtype:
    try:
        dtype = np.dtype(default if given is None else given)
    except TypeError:
        dtype = np.dtype(object)
    if not (is_real(dtype) and dtype.kind == "f" and dtype.itemsize <= 8):
        raise SettingsError(f"dtype is {given!r}. Use float16, float32 or float64.")
    return dtype.newbyteorder("=")
