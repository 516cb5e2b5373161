"""AnnData and MuData objects: in memory, backed, lazy or views."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streampca.errors import InputError, listing
from streampca.sources.conventions.anndata import meaning
from streampca.sources.conventions.flags import MOST_CATEGORIES, flags_among
from streampca.sources.input import Input, Reading
from streampca.sources.labels import Features, Label, plain_values
from streampca.sources.objects.arrays import NAME
from streampca.sources.tables.pandas_values import label_of


def open_anndata(
    data: Any, reading: Reading, open_values: Callable[[Any, Reading], Input]
) -> Input:
    key = _key(data, reading)
    array = _array(data, key)
    axes = reading.layout(array.shape, NAME).sample_axes
    own = Reading(
        sample_axes=None if axes == (0,) else axes,
        missing_value=reading.missing_value,
        unwritten=reading.unwritten,
    )
    values = open_values(_in_memory(array), own)
    values = replace(values, name=NAME, attrs=meaning(key, "log1p" in data.uns))
    if axes != (0,):
        return values
    var = _in_memory(data.raw.var if key == "raw/X" else data.var)
    features = values.features
    if not key.startswith("obsm/"):
        features = Features(features.shape, plain_values(var.index), flags=_flags(var))
    return replace(
        values,
        features=features,
        labels={"obs_names": Label.held(data.obs_names)},
        lookup=partial(_obs_column, data.obs),
        frames=partial(_frames, data.obs, var),
    )


def raw_as_anndata(raw: Any) -> Any:
    """Its own `to_adata` would copy the matrix, and the `uns` that describes another one."""
    import anndata

    return anndata.AnnData(raw.X, obs=raw.obs_names.to_frame()[[]], var=raw.var)


def modality(data: Any, reading: Reading) -> tuple[Any, Reading]:
    """The AnnData that a key names in a MuData object, and a reading with the rest of the key."""
    key = reading.key or reading.habit.key or ""
    name, _, rest = key.removeprefix("mod/").partition("/")
    if name in data.mod:
        habit = replace(reading.habit, key=rest or None)
        return data.mod[name], replace(reading, key=rest or None, habit=habit)
    if len(data.mod) == 1 and not reading.required_key:
        return next(iter(data.mod.values())), reading
    raise InputError(f"{NAME}: choose one of its modalities with key=: {listing(data.mod, 20)}.")


def _in_memory(frame: Any) -> Any:
    """`read_lazy` gives frames of its own kind, which load as pandas frames."""
    return frame.to_memory() if hasattr(frame, "to_memory") and hasattr(frame, "columns") else frame


def _flags(var: Any) -> dict[str, Any]:
    columns = {}
    for name, column in var.items():
        if column.dtype.kind in "biuf":
            columns[name] = column.to_numpy(float, na_value=np.nan)
        elif column.nunique() <= MOST_CATEGORIES:
            columns[name] = plain_values(column.to_numpy())
    return flags_among(columns)


def _obs_column(obs: Any, key: str) -> Label | None:
    name = key.removeprefix("obs/")
    return label_of(_in_memory(obs[[name]])[name]) if name in obs.columns else None


def _frames(obs: Any, var: Any) -> tuple[Any, Any]:
    return _in_memory(obs), var


def _key(data: Any, reading: Reading) -> str:
    keys = ["X"] if data.isbacked or data.X is not None else []
    keys += [f"layers/{name}" for name in data.layers if name is not None]
    keys += ["raw/X"] * (data.raw is not None) + [f"obsm/{name}" for name in data.obsm]
    wanted = (reading.key or reading.habit.key or "X").replace("raw.X", "raw/X")
    if not reading.key and wanted.startswith("mod/"):  # The model read a MuData file's modality.
        wanted = "/".join(wanted.split("/")[2:])
    fallback = [] if reading.required_key else ["X", *(keys if len(keys) == 1 else ())]
    if key := next((key for key in (wanted, f"layers/{wanted}", *fallback) if key in keys), None):
        return key
    raise InputError(f"{NAME}: it has no '{wanted}'. Choose with key= from: {listing(keys, 20)}.")


def _array(data: Any, key: str) -> Any:
    holder, _, name = key.partition("/")
    if holder in ("layers", "obsm"):
        return getattr(data, holder)[name]
    return data.raw.X if holder == "raw" else data.X
