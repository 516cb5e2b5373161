"""What each kind of result is in a file: its name, its shape, its labels and its coordinates."""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from streampca.arrays import Array
from streampca.engine.apply.application import Application
from streampca.engine.apply.stored_scores import provenance
from streampca.model.model import Model
from streampca.sources.labels import Coordinate
from streampca.sources.layout import Layout
from streampca.sources.row_labels import stacked_labels
from streampca.writers import Output


def of_scores(application: Application, model: Model) -> Output:
    numbers, params = np.arange(1, model.count + 1), {"zero_center": True, "model_id": model.id}
    pca = {"variance": model.variances, "variance_ratio": model.shares, "params": params}
    return replace(
        _table("scores", application, model, "component", numbers),
        column_names=[f"PC{number}" for number in numbers],
        anndata_key="obsm/X_pca",
        anndata_elements={"varm": {"PCs": model.components.T}, "uns": {"pca": pca}},
    )


def of_outliers(application: Application, model: Model) -> Output:
    return _table("outliers", application, model, "statistic", np.array(["T2", "Q"], object))


def of_likelihood(application: Application, model: Model) -> Output:
    return _table("likelihood", application, model, "statistic", np.array(["log_p"], object))


def _table(name: str, application: Application, model: Model, axis: str, columns: Array) -> Output:
    """Rows by columns. It records the samples' shape, for a reconstruction to restore."""
    source = application.feed.source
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
    return Output(
        name=name,
        layout=Layout(application.shape),
        dtype=application.dtype,
        model=model,
        source=source,
        # The rows are flat here, so each label has a value for each.
        labels={key: replace(label, axis=None) for key, label in labels.items()},
        dims=(dims[0] if dims and len(dims) == 1 else "sample", axis),
        coords={axis: Coordinate((axis,), columns)},
        column_names=columns,
        attrs={"streampca": json.dumps(facts), "model_id": model.id},
        anndata_key=f"obsm/{name}",
    )


def of_reconstruction(application: Application, model: Model) -> Output:
    """It has the shape of the input whose scores these are."""
    features, table = model.recipe.features, _table("data", application, model, "", np.empty(0))
    facts = provenance(table.source.first) or json.loads(table.attrs["streampca"])
    shape, axes, dims, label_axes = _samples(facts, application.shape[0])
    if max(axes) >= len(shape) + len(features.shape):
        axes = tuple(range(len(shape)))
    frame = Layout((0,) * (len(shape) + len(features.shape)), axes)
    feature_dims, coords = (
        features.dims or _numbered("feature", len(features.shape)),
        features.coords,
    )
    if features.names is not None and not coords:
        coords = {feature_dims[0]: Coordinate(feature_dims, features.names.astype(object))}
    meaning = {} if model.recipe.settings.preprocess else model.recipe.attrs or {}
    units: dict[str, str] = {
        name: meaning[name] for name in ("units", "long_name") if name in meaning
    }
    return replace(
        table,
        layout=Layout(frame.join(shape, features.shape), axes),
        labels={key: replace(one, axis=label_axes.get(key)) for key, one in table.labels.items()},
        dims=frame.join(dims or _numbered("sample", len(shape)), feature_dims),
        coords=coords,
        column_names=features.names,
        attrs={"model_id": model.id, **units},
        anndata_key="X",
    )


def _samples(facts: dict[str, Any], rows: int) -> tuple[Any, tuple[int, ...], Any, dict[str, int]]:
    """The sample axes' sizes, places and names, and the axis that each label runs along."""
    shape, axes, dims = facts["sample_shape"], tuple(facts["sample_axes"]), facts["sample_dims"]
    if np.prod(shape) == rows:
        return shape, axes, dims, facts["label_axes"]
    # These are some of the scores, or those of several files.
    return ([rows], axes, dims, {}) if len(shape) == 1 else ([rows], (0,), None, {})


def _numbered(stem: str, count: int) -> tuple[str, ...]:
    return (stem,) if count == 1 else tuple(f"{stem}_{axis}" for axis in range(count))
