"""Files made with each format's own library, and the checks that all formats share."""

import warnings

import anndata
import h5py
import numpy as np
import pandas as pd
import xarray as xr
import zarr
from support import assert_exact

from streampca import StreamingPCA, open_source
from streampca.sources import Source
from streampca.sources.row_labels import stacked_labels


def counts(rows=40, columns=12, seed=0):
    """Small whole numbers, half of them zero, which every format holds exactly."""
    random = np.random.default_rng(seed)
    values = random.poisson(1 + np.arange(columns), (rows, columns))
    return (values * (random.random((rows, columns)) < 0.5)).astype(np.float32)


def read(source, rows=None, columns=None, step=7):
    """Some of a source's values, through the blocks that the engine takes."""
    source = source if isinstance(source, Source) else open_source(source)
    rows = range(source.shape[0]) if rows is None else rows
    columns = range(source.shape[1]) if columns is None else columns
    found = [np.empty((0, len(columns)))]
    for span in source.cover(rows):
        matrix = span.input.matrix.narrowed(span.rows)
        for block in matrix.blocks(span.rows, columns, step):
            assert block.shape[0] <= step
            found.append(np.array(block.toarray() if hasattr(block, "nnz") else block, float))
    return np.concatenate(found)


def labels(source):
    source = source if isinstance(source, Source) else open_source(source)
    rows = range(source.shape[0])
    return {name: label.read(rows).tolist() for name, label in stacked_labels(source).items()}


def assert_reads(source, expected):
    expected = np.asarray(expected, float)
    np.testing.assert_array_equal(read(source), expected.reshape(len(expected), -1))


def assert_fits(source, expected, **settings):
    pca = StreamingPCA(3, **settings).fit(source)
    assert_exact(pca, expected)
    return pca


def write_zarr(path, values, **options):
    with warnings.catch_warnings(action="ignore"):  # Of codecs that version 3 does not define.
        array = zarr.create_array(path, shape=values.shape, dtype=values.dtype, **options)
        array[...] = values
    return path


def table(values):
    return pd.DataFrame(values, columns=[f"c{at}" for at in range(values.shape[1])])


def cells(X, **parts):
    rows, columns = X.shape
    obs = pd.DataFrame(index=pd.Index([f"cell{at}" for at in range(rows)], object))
    var = pd.DataFrame(index=pd.Index([f"gene{at}" for at in range(columns)], object))
    return anndata.AnnData(X, obs=obs, var=var, **parts)


def save_cells(data, path):
    with anndata.settings.override(allow_write_nullable_strings=True):
        (data.write_zarr if path.endswith(".zarr") else data.write_h5ad)(path)
    return path


def field(values, start="2000-01-01"):
    """Twelve columns as a grid of daily values."""
    coords = {
        "time": pd.date_range(start, periods=len(values)),
        "lat": ("lat", [-60.0, 0.0, 30.0], {"units": "degrees_north"}),
        "lon": [0.0, 90.0, 180.0, 270.0],
    }
    grid = values.reshape(len(values), 3, 4)
    return xr.DataArray(grid, coords, ("time", "lat", "lon"), "sst", {"units": "K"})


def write_matlab(path, **variables):
    """As MATLAB's `save -v7.3`, which no Python dependency writes."""
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            if hasattr(value, "nnz"):
                node, value = file.create_group(name), value.tocsc()
                node["data"] = value.data
                node["ir"], node["jc"] = value.indices.astype("u8"), value.indptr.astype("u8")
                node.attrs["MATLAB_sparse"] = np.uint64(value.shape[0])
            else:
                node = file.create_dataset(name, data=value.T)
            node.attrs["MATLAB_class"] = np.bytes_("char" if value.dtype == "u2" else "double")
    with open(path, "r+b") as raw:
        raw.write(b"MATLAB 7.3 MAT-file")
    return path


def write_10x(path, matrix, kinds=None, genome=None):
    """As Cell Ranger 3 writes it; with a genome, as Cell Ranger 2 does."""
    rows, columns = matrix.shape
    names = np.array([f"gene{at}" for at in range(columns)], "S")
    with h5py.File(path, "a") as file:
        group = file.create_group(genome or "matrix")
        for name in ("data", "indices", "indptr"):
            group[name] = getattr(matrix, name)
        group["shape"] = [columns, rows]
        group["barcodes"] = np.array([f"cell{at}" for at in range(rows)], "S")
        if genome:
            group["genes"] = group["gene_names"] = names
        else:
            group["features/id"] = group["features/name"] = names
            group["features/genome"] = np.array(["GRCh38"] * columns, "S")
            group["features/feature_type"] = np.array(kinds or ["Gene Expression"] * columns, "S")
    return path


def write_loom(path, values):
    with h5py.File(path, "w") as file:
        file["matrix"], file["layers/spliced"] = values.T, 2 * values.T
        file["row_attrs/Gene"] = [f"gene{at}" for at in range(values.shape[1])]
        file["row_attrs/Selected"] = np.arange(values.shape[1]) % 2
        file["col_attrs/CellID"] = [f"cell{at}" for at in range(len(values))]
        file["col_attrs/weight"] = np.arange(len(values)) % 3
    return path
