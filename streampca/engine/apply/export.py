"""Streaming a projection to a file, with the labels and the shape that belong to it."""

import json
import logging
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from streampca.arrays import Array, is_real, split_range
from streampca.engine.apply.projection import Projection, data_feed, score_dtype
from streampca.engine.apply.spool import spooled
from streampca.engine.execute.feed import Feed
from streampca.engine.execute.run import Run
from streampca.errors import InputError, ModelError, SettingsError
from streampca.model.model import Model
from streampca.model.operations import (
    Buffers,
    Copy,
    LogLikelihood,
    Outliers,
    Reconstruction,
    Scores,
)
from streampca.moments.missing import BadValue
from streampca.moments.rows import column_sums
from streampca.sources.input import Habit, Reading
from streampca.sources.layout import Layout
from streampca.sources.row_labels import stacked_labels
from streampca.sources.source import Source
from streampca.storage.locations import read_errors
from streampca.storage.publish import Target, publishing, write_errors
from streampca.writers import Output, writer_for

log = logging.getLogger("streampca")
_LABEL_ROWS, _FEW_ROWS = 2**17, 32
_FACTS = ("model_id", "sample_shape", "sample_axes", "sample_dims", "label_axes")
#: How to find the scores in any file that streampca wrote.
SCORES = Habit(key="scores")
# Setting one up costs more than projecting a few rows.
_SCORES_OF: WeakKeyDictionary[Model, Scores] = WeakKeyDictionary()


def reading_for(name: str, model: Model, given: Reading = Reading()) -> Reading:
    """How to read the input of "scores", "data", "outliers" or "likelihood"."""
    return replace(given, habit=SCORES) if name == "data" else model.recipe.reading(given)


def projection_of(name: str, source: Source, model: Model, dtype: Any = None) -> Projection:
    if name == "data":
        return _reconstruction_of(source, model, dtype)
    if name == "scores":
        dtype = _float_type(dtype, score_dtype(source))
        return Projection.of(data_feed(source, model), _scores_of(model), dtype)
    operation = Outliers(model) if name == "outliers" else LogLikelihood(model)
    return Projection.of(data_feed(source, model), operation, _float_type(dtype, np.float64))


def _scores_of(model: Model) -> Scores:
    return _SCORES_OF.get(model) or _SCORES_OF.setdefault(model, Scores(model))


def scores_at_once(model: Model, rows: Any) -> Array | None:
    """The scores of a few plain rows, in less time than a source takes to describe.

    None for anything else, and for whatever needs an error that names its place.
    """
    recipe, scores = model.recipe, _scores_of(model)
    if type(rows) is not np.ndarray or rows.dtype not in (np.float32, np.float64):
        return None
    whole = rows.shape[1:] == scores.factors.shape == model.mean.shape
    as_stored = recipe.habit.sample_axes is None and not recipe.settings.preprocess
    if not (whole and as_stored and 0 < len(rows) <= _FEW_ROWS):
        return None
    out = np.empty((len(rows), model.count), rows.dtype)
    with suppress(BadValue), np.errstate(over="ignore"):
        scores(rows, 0, out, Buffers())
        return None if np.isinf(out).any() else out
    return None


def _reconstruction_of(source: Source, model: Model, dtype: Any = None) -> Projection:
    """Scores of fewer components than the model has stand for its first ones."""
    for one in source.inputs:
        if (made_by := provenance(one.attrs, one.name).get("model_id", model.id)) != model.id:
            raise ModelError(
                f"{one.name}: these scores are another model's (id {made_by}, not {model.id}). "
                "Use the model that made them, or transform again."
            )
    feed = scores_feed(source)
    if feed.width > model.count:
        raise InputError(
            f"{source.name} has {feed.width:,} columns of scores, and the model has "
            f"{model.count:,} components. Give the scores that it made."
        )
    operation = Reconstruction(replace(model, components=model.components[: feed.width]))
    return Projection.of(feed, operation, _float_type(dtype, score_dtype(source)))


def scores_feed(source: Source) -> Feed:
    """A table of scores may have numeric labels beside them."""
    feed = Feed(source, source.features, orders=source.aligned(source.features, source.first.name))
    names = source.features.names
    if names is None or "PC1" not in names:
        return feed
    positions = {name: at for at, name in enumerate(names)}
    columns: list[int] = []
    while (name := f"PC{len(columns) + 1}") in positions:
        columns.append(positions[name])
    return replace(feed, columns=np.array(columns))


def provenance(attrs: Any, place: str = "The scores") -> dict[str, Any]:
    """What streampca wrote about some scores; nothing if another program made them."""
    with read_errors(place, "its attribute 'streampca' cannot be read"):
        facts = json.loads(attrs.get("streampca", "{}"))
        return {name: facts[name] for name in _FACTS} if facts else {}


def _float_type(given: Any, default: Any) -> np.dtype:
    try:
        dtype = np.dtype(default if given is None else given)
    except TypeError:
        dtype = np.dtype(object)
    if not (is_real(dtype) and dtype.kind == "f" and dtype.itemsize <= 8):
        raise SettingsError(f"dtype is {given!r}. Use float16, float32 or float64.")
    return dtype.newbyteorder("=")


def describe_output(name: str, projection: Projection, model: Model) -> Output:
    source = projection.feed.source
    labels, layout = stacked_labels(source, model.recipe.selected_names), source.layout
    shape, dims = layout.split(layout.shape)[0], source.first.sample_dims
    if not source.first.layout.sample_axes and labels:
        dims = (next(iter(labels)),)  # Each file is one time step.
    facts = {
        "model_id": model.id,
        "sample_shape": shape,
        "sample_axes": layout.sample_axes,
        "sample_dims": dims if dims and len(dims) == len(shape) else None,
        "label_axes": {key: label.axis for key, label in labels.items() if len(shape) > 1},
    }
    output = Output(name, Layout(projection.shape), projection.mapping.dtype, model, labels, source)
    if name == "data":
        return _on_its_grid(output, provenance(source.first.attrs) or facts, model)
    row_dim = dims[0] if dims and len(dims) == 1 else "sample"
    return replace(
        output,
        dims=(row_dim, "component" if name == "scores" else "statistic"),
        # The rows are flat here, so each label has a value for each.
        labels={key: replace(label, axis=None) for key, label in labels.items()},
        attrs={"streampca": json.dumps(facts), "model_id": model.id},
    )


def _on_its_grid(output: Output, facts: dict[str, Any], model: Model) -> Output:
    """A reconstruction has the shape of the input whose scores these are."""
    features, rows = model.recipe.features, output.layout.shape[0]
    shape, axes, dims = facts["sample_shape"], tuple(facts["sample_axes"]), facts["sample_dims"]
    label_axes = facts["label_axes"]
    if np.prod(shape) != rows:  # Some of the scores, or those of several files.
        label_axes = {}
        shape, axes, dims = ([rows], axes, dims) if len(shape) == 1 else ([rows], (0,), None)
    if max(axes) >= len(shape) + len(features.shape):
        axes = tuple(range(len(shape)))
    frame = Layout((0,) * (len(shape) + len(features.shape)), axes)
    dims = dims or _numbered("sample", len(shape))
    meaning = {} if model.recipe.settings.preprocess else model.recipe.attrs or {}
    units: dict[str, str] = {
        name: meaning[name] for name in ("units", "long_name") if name in meaning
    }
    return replace(
        output,
        layout=Layout(frame.join(shape, features.shape), axes),
        dims=frame.join(dims, features.dims or _numbered("feature", len(features.shape))),
        labels={
            key: replace(label, axis=label_axes.get(key)) for key, label in output.labels.items()
        },
        attrs={"model_id": model.id, **units},
    )


def _numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_{axis}" for axis in range(count)]


def export(
    run: Run, name: str, projection: Projection, model: Model, target: Target
) -> dict[str, Any]:
    """Write a projection, and return the summary of the run."""
    output = describe_output(name, projection, model)
    if name == "outliers":
        return _write_outliers(run, projection, output, target)
    return _write(run, projection, output, target)


def _write(
    run: Run,
    projection: Projection,
    output: Output,
    target: Target,
    watch: Callable[[Array], Array] | None = None,
) -> dict[str, Any]:
    """`watch` sees each task's results, and gives what is to be written."""
    source = projection.feed.source
    target = replace(target, protected=[*target.protected, *source.locations])
    writer_type = writer_for(target.location)
    target.check()
    cuts = projection.plan(run.resources)[0]
    log.info("Reading %s", source.describe())
    output = replace(output, task_rows=cuts.end(0, cuts.task_rows) if cuts.count else 1)
    with publishing(target) as draft, writer_type(draft, output) as writer:
        shared = None if watch else writer.shared
        for rows, results in projection.stream(run, writer.ranges(), shared):
            if results is not None:
                writer.write(rows, watch(results) if watch else results)
        for rows in split_range(range(source.shape[0]), _LABEL_ROWS):
            writer.write_labels(rows)
    read = source.stored_bytes
    written = int(np.prod(output.layout.shape)) * output.dtype.itemsize
    return {
        "output": str(target.location),
        "shape": list(output.layout.shape),
        "dtype": output.dtype.name,
        "n_samples": source.shape[0],
        "model_id": output.model.id,
        "bytes_read": int(read),
        "bytes_written": written,
        "size_ratio": written / read if read else 0.0,
    } | run.summary()


def _write_outliers(
    run: Run, projection: Projection, output: Output, target: Target
) -> dict[str, Any]:
    """Also gives the share of these rows' variance, about the model's mean, that it retains."""
    model, totals = output.model, np.zeros(4)

    def watch(results: Array) -> Array:
        left_out = np.isnan(results[:, 0])
        counted = results[~left_out] if left_out.any() else results
        totals[:] += [*column_sums(counted)[0], len(counted)]
        return results[:, :2].astype(output.dtype)

    with_norms = Projection.of(projection.feed, Outliers(model, with_norms=True), np.float64)
    summary = _write(run, with_norms, output, target, watch)
    t2, q, norms, counted = totals.tolist()
    return summary | {
        "retained": 1 - q / norms if norms else None,
        "retained_in_training": min(1.0, float(model.shares.sum())),
        "mean_t2": t2 / counted if counted else None,
        "mean_q": q / counted if counted else None,
        "rows_dropped": projection.shape[0] - int(counted),
    }


def export_batches(
    run: Run, name: str, batches: Iterable[tuple[Source, Array]], model: Model, target: Target
) -> dict[str, Any]:
    """A stream's length is known only at its end, so its results wait in a temporary file."""
    writer_for(target.location)
    target.check()
    folder = None if target.location.is_remote else Path(target.location.path).parent
    with (
        write_errors(target.location),
        tempfile.TemporaryDirectory(prefix=".streampca-", dir=folder) as spool,
    ):
        source = spooled(batches, model.recipe.selected_names, Path(spool))
        width, dtype = source.shape[1], source.first.stored_dtype
        projection = Projection.of(Feed(source, source.features), Copy(width), dtype)
        local = Run(replace(run.resources, scheduler="threads"))
        return _write(local, projection, describe_output(name, projection, model), target)
