"""AnnData output, laid out as scanpy's own PCA leaves it, with no `X` beside the scores."""

import re
from functools import cached_property
from typing import Any

import numpy as np

from streampca.arrays import Array, as_slice
from streampca.errors import require
from streampca.sources import times
from streampca.sources.input import Input
from streampca.sources.labels import Label, plain_values
from streampca.sources.layout import Layout
from streampca.storage.containers.hdf5 import create_file
from streampca.writers.base import Writer, unused
from streampca.writers.hdf5 import direct_write
from streampca.writers.text import is_repetitive

anndata = require("anndata", "Writing .h5ad")
pd = require("pandas", "Writing .h5ad")


class H5adWriter(Writer):
    def begin(self) -> None:
        output = self.output
        file = self.handles.enter_context(create_file(self.location.path))
        file.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
        elements = {"obs": self._obs(), "var": self._var(), "obsm": {}, "varm": {}, "uns": {}}
        with anndata.settings.override(allow_write_nullable_strings=True):
            for name, element in {**elements, **output.anndata_elements}.items():
                anndata.io.write_elem(file, name, element)
        layout = Layout(output.layout.matrix_shape)
        array = file.create_dataset(output.anndata_key, layout.shape, output.dtype)
        array.attrs.update({"encoding-type": "array", "encoding-version": "0.2.0", **output.attrs})
        self.write = direct_write(self.location, array, layout)

    @cached_property
    def _frames(self) -> dict[Input, tuple[Any, Any]]:
        """Each input's `obs` and `var`, if all have them."""
        inputs = self.output.source.inputs
        loaders = {one: one.frames for one in inputs if one.frames}
        return {one: load() for one, load in loaders.items() if len(loaders) == len(inputs)}

    def _obs(self) -> Any:
        if not self._frames:
            return self._obs_from_labels()
        spans = self.output.source.spans
        tables = [self._frames[span.input][0].iloc[as_slice(span.rows)] for span in spans]
        if len(tables) == 1:
            return tables[0]
        return anndata.concat([anndata.AnnData(obs=obs) for obs in tables], join="outer").obs

    def _var(self) -> Any:
        """The input's own, in the model's order, if it describes the model's columns."""
        features = self.output.model.recipe.features
        if features.names is None:
            names = pd.Index(np.arange(features.count).astype(str), object)
        else:
            names = pd.Index(features.names, object)
        if self._frames:
            own = self._frames[self.output.source.first][1]
            if len(own) == len(names) and features.names is None:
                return own
            if own.index.tolist() == names.tolist():
                return own
            if features.names is not None and own.index.is_unique and names.isin(own.index).all():
                return own.loc[names]
        return pd.DataFrame(index=names)

    def _obs_from_labels(self) -> Any:
        rows, taken = range(self.output.layout.matrix_shape[0]), {"_index", "", "."}
        columns = {
            unused(re.sub("[/\0]", "_", name), taken): _values(label, rows)
            for name, label in self.output.labels.items()
        }
        index = columns.pop("obs_names" if "obs_names" in columns else "index", None)
        series = {name: _series(values) for name, values in columns.items()}
        names = list(map(str, rows)) if index is None else plain_values(index.astype(object))
        return pd.DataFrame(series, rows).set_axis(pd.Index(names, object))


def _series(values: Array) -> Any:
    if not is_repetitive(values):
        return pd.Series(values, dtype=values.dtype)
    codes, texts = pd.factorize(values, sort=True)
    return pd.Series(pd.Categorical.from_codes(codes, pd.Index(texts, object)))


def _values(label: Label, rows: range) -> Array:
    """AnnData has no dates, so they go in as text."""
    values = label.read(rows)
    values = times.decode(values, label.attrs) if times.is_cf_time(label.attrs) else values
    return plain_values(values.astype(str)) if values.dtype.kind in "mM" else values
