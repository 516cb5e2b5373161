"""Sample weights: a per-row array of the inputs, or values that the caller holds."""

from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from streampca.arrays import Array, as_slice
from streampca.errors import SettingsError
from streampca.settings import plain_labelled
from streampca.sources.alignment import Sides, spread_over
from streampca.sources.input import Input
from streampca.sources.labels import Coordinate, Features, Label
from streampca.sources.objects import is_instance
from streampca.sources.row_labels import stacked_label
from streampca.sources.source import Source
from streampca.sources.tables.partitions import may_vary

#: For each input: reads the weights of some of its rows.
Weights: TypeAlias = Mapping[Input, Callable[[range], Array]]


@dataclass(frozen=True, eq=False)
class HeldWeights:
    values: Array
    first_row: int

    def __call__(self, rows: range) -> Array:
        return self.values[as_slice(rows, self.first_row)]


def weights_of(source: Source, given: Any) -> Weights | None:
    """Sample weights, from the key of a per-row array or from values for the source's rows."""
    if given is None:
        return None
    if isinstance(given, str):
        return {one: one.per_row(given).read for one in source.inputs}
    rows = source.shape[0]
    values = np.asarray(_in_row_order(given, source), np.float64)
    values = np.broadcast_to(values, rows) if values.ndim == 0 else values
    if values.shape != (rows,):
        raise SettingsError(
            f"sample_weight has the shape {values.shape}, and there are {rows:,} rows. "
            "Give one weight for each row."
        )
    starts = zip(source.spans, source.starts, strict=False)
    return {span.input: HeldWeights(values, span.rows.start - start) for span, start in starts}


def _in_row_order(given: Any, source: Source) -> Any:
    if is_instance(given, "dask.dataframe", "Series") and may_vary(given, trust_functions=True):
        raise SettingsError(
            "sample_weight is a Dask series whose rows may come in another order each time that "
            "it is computed. Keep it as a column of X, and give that column's name."
        )
    if hasattr(given, "iloc") and given.ndim == 1:
        return _series_in_row_order(given, source)
    if getattr(given, "dims", None) and source.first.sample_dims:
        return _spread(given, source)
    return given


def _per_row(one: Input) -> Mapping[str, Label]:
    return ChainMap(one.labels, one.discrete)  # type: ignore[arg-type]


def _series_in_row_order(series: Any, source: Source) -> Any:
    labels = _per_row(source.first)
    names = (series.index.name, "index", "obs_names") if series.index.nlevels == 1 else ()
    name = next((name for name in names if name in labels), None)
    is_numbered = series.index.sort_values().tolist() == list(range(source.shape[0]))
    only_counts = is_numbered and series.index.is_monotonic_increasing
    if name and (name in (series.index.name, "index") or not only_counts):
        return _spread(series.rename_axis(name), source)
    # A frame's default index is not kept as a label, but it numbers the rows all the same.
    return series.sort_index() if is_numbered and source.features.names is not None else series


def _spread(given: Any, source: Source) -> Array:
    labelled, rows = plain_labelled(given, by_name=False), range(source.shape[0])
    shape, dims = source.layout.split(source.layout.shape)[0], source.first.sample_dims
    if not dims or len(dims) != len(shape):
        shape, dims = (len(rows),), tuple(labelled["dims"][:1])
    coords = {}
    for name in labelled["coords"]:
        if all(name in _per_row(one) for one in source.inputs):
            label = stacked_label(source, {one: _per_row(one)[name] for one in source.inputs})
            coords[name] = Coordinate(dims, label.read(rows).reshape(shape), label.attrs)
    sides = Sides("sample_weight", source.name)
    return spread_over(labelled, Features(shape, None, dims, coords), sides)
