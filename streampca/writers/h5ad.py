"""AnnData output, laid out as scanpy's own PCA leaves it, with no `X` beside the scores."""

from typing import Any

import numpy as np

from streampca.arrays import Array, as_slice
from streampca.containers.hdf5 import create_file
from streampca.errors import require
from streampca.sources import times
from streampca.sources.labels import Label, plain_values
from streampca.writers.base import Writer

anndata = require("anndata", "Writing .h5ad")
pd = require("pandas", "Writing .h5ad")

_KEYS = {"scores": "obsm/X_pca", "outliers": "obsm/outliers", "data": "X"}


class H5adWriter(Writer):
    def begin(self) -> None:
        output, model = self.output, self.output.model
        file = self.handles.enter_context(create_file(self.location.path))
        file.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
        obs, var = self._frames()
        elements: dict[str, Any] = {"obs": obs, "var": var, "obsm": {}, "varm": {}, "uns": {}}
        if output.name == "scores":
            params = {"zero_center": True, "model_id": model.id}
            elements["varm"]["PCs"] = model.components.T
            elements["uns"]["pca"] = {
                "variance": model.variances,
                "variance_ratio": model.shares,
                "params": params,
            }
        with anndata.settings.override(allow_write_nullable_strings=True):
            for name, element in elements.items():
                anndata.io.write_elem(file, name, element)
        self.array = file.create_dataset(
            _KEYS[output.name], output.layout.matrix_shape, output.dtype
        )
        self.array.attrs.update(
            {"encoding-type": "array", "encoding-version": "0.2.0", **output.attrs}
        )

    def write(self, rows: range, block: Array) -> None:
        self.array[as_slice(rows)] = block

    def _frames(self) -> tuple[Any, Any]:
        source, features = self.output.source, self.output.model.recipe.features
        names = (
            plain_values(np.arange(features.count).astype(str))
            if features.names is None
            else features.names
        )
        var = pd.DataFrame(index=pd.Index(names, object))
        if not all(one.frames for one in source.inputs):
            return self._obs_from_labels(), var
        frames = {one: one.frames() for one in source.inputs if one.frames}
        parts = [frames[span.input][0].iloc[as_slice(span.rows)] for span in source.spans]
        obs = (
            parts[0]
            if len(parts) == 1
            else anndata.concat([anndata.AnnData(obs=part) for part in parts], join="outer").obs
        )
        own = frames[source.first][1]
        if len(own) == len(var) and (
            features.names is None or own.index.tolist() == names.tolist()
        ):
            return obs, own
        return obs, own.loc[names] if own.index.is_unique and pd.Index(names).isin(
            own.index
        ).all() else var

    def _obs_from_labels(self) -> Any:
        rows = range(self.output.layout.matrix_shape[0])
        columns = {
            name.replace("/", "_"): _values(label, rows)
            for name, label in self.output.labels.items()
        }
        index = columns.pop("obs_names", columns.pop("index", rows))
        frame = pd.DataFrame(
            {name: pd.Series(values, dtype=values.dtype) for name, values in columns.items()}, rows
        )
        return frame.set_axis(pd.Index(plain_values(np.asarray(index).astype(object)), object))


def _values(label: Label, rows: range) -> Array:
    """AnnData has no dates, so they go in as text."""
    values = label.read(rows)
    values = times.decode(values, label.attrs) if times.is_cf_time(label.attrs) else values
    return plain_values(values.astype(str)) if values.dtype.kind in "mM" else values
