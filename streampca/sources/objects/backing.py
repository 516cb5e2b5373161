"""The files that a Python object reads from, as far as its public attributes show them."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from streampca.sources.objects.arrays import is_instance

# The attributes that lead towards a file, by the library that an object's class is from.
_LINKS = {
    "builtins": ("__self__",),
    "functools": ("func", "args", "keywords"),
    "dask": ("args", "kwargs", "value", "func"),
    "xarray": ("array", "datastore", "ds"),
    "zarr": ("store",),
}
# The attributes that name a file or a folder.
_NAMES = {
    "anndata": ("filename",),
    "fsspec": ("full_name",),
    "h5netcdf": ("filename",),
    "pyarrow": ("files", "path"),
    "scipy": ("filename",),
}


def files_behind(data: Any) -> tuple[str, ...]:
    """Paths and URLs, which no output may replace."""
    found: dict[str, None] = {}
    seen, waiting = {}, [data]
    while waiting:
        if isinstance(item := waiting.pop(), int | float | slice | None) or id(item) in seen:
            continue
        seen[id(item)] = item  # Held, so that no other object takes its id.
        with suppress(OSError, ValueError, RuntimeError):  # A closed handle names no file.
            waiting += _inside(item)
            paths = (
                os.fspath(one) for one in _named_by(item) if isinstance(one, str | os.PathLike)
            )
            found |= dict.fromkeys(path for path in paths if "://" in path or os.path.exists(path))
    return tuple(path if "://" in path else os.path.abspath(path) for path in found)


def _inside(item: Any) -> Iterable[Any]:
    if isinstance(item, np.ndarray):
        return [] if item.base is None else [item.base]
    if isinstance(item, list | tuple):
        return item
    if isinstance(item, dict):
        return item.values()
    if is_instance(item, "xarray", "Dataset"):
        return item.variables.values()
    if is_instance(item, "xarray", "DataArray"):
        return [item.variable, *item.coords.variables.values()]
    if is_instance(item, "xarray", "Variable"):
        return [item.data] if item.chunks else []
    if is_instance(item, "polars", "LazyFrame"):  # Its plan shows the first file of each scan.
        scans = re.findall(
            r"SCAN \[(.*?)\](?: \[id|$)", item.explain(optimized=False), re.MULTILINE
        )
        return [scan.split(", ") for scan in scans]
    if is_instance(item, "netCDF4", "Variable"):
        return [item.group()]
    if is_instance(item, "dask.dataframe", "DataFrame"):
        return [step.operands for step in item.expr.walk()]
    if is_instance(item, "dask.array", "Array") or is_instance(item, "dask.delayed", "Delayed"):
        return dict(item.__dask_graph__()).values()
    if _library(item) == "xarray" and hasattr(item, "get_array"):
        return [item.get_array(), *_attributes(item, _LINKS)]
    return _attributes(item, _LINKS)


def _named_by(item: Any) -> Iterator[Any]:
    if isinstance(item, str | os.PathLike):
        # An argument in a graph. A folder may share its name with a column by chance.
        if os.path.isfile(item) or (os.path.isdir(item) and os.fspath(item).endswith(".zarr")):
            yield item
    elif isinstance(item, np.ndarray):
        yield getattr(item, "filename", None)
    elif is_instance(item, "xarray", "Variable") or is_instance(item, "xarray", "Dataset"):
        yield item.encoding.get("source")
    elif is_instance(item, "h5py", "HLObject"):
        yield item.file.filename
    elif is_instance(item, "netCDF4", "Dataset"):
        yield item.filepath()
    elif is_instance(item, "dask.dataframe", "DataFrame"):
        yield from (step.path for step in item.expr.walk() if "ReadParquet" in type(step).__name__)
    elif is_instance(item, "zarr.storage", "LocalStore"):
        yield item.root
    elif is_instance(item, "zarr.storage", "ZipStore"):
        yield item.path
    elif is_instance(item, "zarr.storage", "FsspecStore"):
        yield item.fs.unstrip_protocol(item.path)
    else:
        for names in _attributes(item, _NAMES):
            yield from names if isinstance(names, list) else [names]


def _attributes(item: Any, table: Mapping[str, tuple[str, ...]]) -> list[Any]:
    return [getattr(item, name, None) for name in table.get(_library(item), ())]


def _library(item: Any) -> str:
    return type(item).__module__.partition(".")[0]
