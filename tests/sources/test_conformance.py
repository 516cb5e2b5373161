"""What every kind of input must do."""

import pickle
import shutil

import anndata
import dask.array as da
import dask.dataframe as dd
import fsspec
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sparse as pydata
import xarray as xr
import zarr
from format_kit import (
    assert_fits,
    assert_reads,
    cells,
    counts,
    field,
    read,
    save_cells,
    table,
    write_10x,
    write_loom,
    write_matlab,
    write_zarr,
)
from scipy import sparse
from support import read_h5, write_h5

from streampca import StreamingPCA, open_source


def saved(path, write, *arguments, **options):
    write(path, *arguments, **options)
    return path


def zipped(X):
    return shutil.make_archive("x.zarr", "zip", ".", write_zarr("x.zarr", X, chunks=(9, 5)))


def in_files(X):
    for number, part in enumerate(np.split(X, [11, 11])):
        write_h5(f"part{number}.h5", part)
    return "part*.h5"


def in_core(X):
    file = h5py.File(f"core{id(X)}", "w", driver="core", backing_store=False)
    return file.create_dataset("X", data=X)


def vectors(X):
    lists = pa.FixedSizeListArray.from_arrays(pa.array(X.ravel()), X.shape[1])
    pq.write_table(pa.table({"v": lists}), "x.parquet", row_group_size=9)
    return "x.parquet"


def polars_frame(X):
    return pytest.importorskip("polars").from_numpy(X)


FILES = {
    "hdf5": lambda X: write_h5("x.h5", X),
    "hdf5 gzip": lambda X: write_h5("x.h5", X, chunks=(9, 5), maxshape=(None, 12), compression=1),
    "hdf5 lzf": lambda X: write_h5("x.h5", X, chunks=(9, 5), maxshape=(99, 12), compression="lzf"),
    "hdf5 files": in_files,
    "npy": lambda X: saved("x.npy", np.save, X),
    "npy fortran": lambda X: saved("x.npy", np.save, np.asfortranarray(X.astype(">f8"))),
    "zarr 2": lambda X: write_zarr("x.zarr", X, chunks=(9, 5), zarr_format=2),
    "zarr shards": lambda X: write_zarr("x.zarr", X, chunks=(4, 3), shards=(8, 6)),
    "zarr zip": zipped,
    "h5ad": lambda X: save_cells(cells(X), "x.h5ad"),
    "h5ad csr": lambda X: save_cells(cells(sparse.csr_matrix(X)), "x.h5ad"),
    "anndata zarr csc": lambda X: save_cells(cells(sparse.csc_matrix(X)), "x.zarr"),
    "10x": lambda X: write_10x("x.h5", sparse.csr_array(X)),
    "loom": lambda X: write_loom("x.loom", X),
    "netcdf 4": lambda X: saved("x.nc", field(X).to_netcdf),
    "netcdf 3": lambda X: saved("x.nc", field(X).to_netcdf, format="NETCDF3_64BIT"),
    "xarray zarr": lambda X: saved("x.zarr", field(X).to_zarr),
    "matlab": lambda X: write_matlab("x.mat", X=X),
    "matlab sparse": lambda X: write_matlab("x.mat", X=sparse.csc_array(X)),
    "pandas fixed": lambda X: saved("x.h5", table(X).to_hdf, key="frame"),
    "parquet": lambda X: saved("x.parquet", table(X).to_parquet, row_group_size=9),
    "parquet lists": vectors,
}
OBJECTS = {
    "numpy": lambda X: X,
    "numpy 3-D": lambda X: np.asfortranarray(X.reshape(len(X), 3, 4)),
    "numpy masked": np.ma.masked_invalid,
    "zarr in memory": lambda X: zarr.open(write_zarr(zarr.storage.MemoryStore(), X, chunks=(9, 5))),
    "zarr open": lambda X: zarr.open(write_zarr("x.zarr", X)),
    "h5py open": lambda X: h5py.File(write_h5("x.h5", X))["X"],
    "h5py in core": in_core,
    **{
        f"scipy {form}": lambda X, form=form: sparse.coo_array(X).asformat(form)
        for form in ("csr", "csc", "coo", "lil", "dok", "bsr", "dia")
    },
    "scipy matrix": sparse.csr_matrix,
    "pydata sparse": lambda X: pydata.COO.from_numpy(X.reshape(len(X), 3, 4)),
    "pandas": table,
    "pandas nullable": lambda X: table(X).astype("Int32"),
    "pandas arrow": lambda X: table(X).astype("float32[pyarrow]"),
    "pandas sparse": lambda X: table(X).astype(pd.SparseDtype("f4", 0)),
    "polars": polars_frame,
    "arrow": lambda X: pa.Table.from_pandas(table(X)),
    "dask": lambda X: da.from_array(X.reshape(len(X), 3, 4), (9, 2, 3)),
    "dask sparse": lambda X: da.from_array(X, (9, 5)).map_blocks(sparse.csr_matrix),
    "dask frame": lambda X: dd.from_pandas(table(X.astype(int)), npartitions=3),
    "xarray": lambda X: field(X).transpose("lat", "time", "lon"),
    "xarray dask": lambda X: field(X).chunk(time=9, lat=2).transpose("lat", "time", "lon"),
    "xarray opened": lambda X: xr.open_dataset(FILES["netcdf 4"](X)),
    "anndata": lambda X: cells(sparse.csr_matrix(X)),
    "anndata backed": lambda X: anndata.read_h5ad(FILES["h5ad csr"](X), backed="r"),
}
KINDS = FILES | OBJECTS
#: Their own libraries do not pickle these.
HANDLES = ("h5py in core", "h5py open", "anndata backed")

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


def test_it_reads_fits_and_transforms(kind):
    X = counts()
    data = KINDS[kind](X)
    source = open_source(data)
    assert source.shape == X.shape
    for rows, columns in [(range(40), range(12)), (range(8, 29), range(4, 11))]:
        np.testing.assert_array_equal(read(source, rows, columns), X[np.ix_(rows, columns)])
    assert_reads(open_source(data, rows=slice(39, None)), X[39:])
    if kind not in HANDLES:
        assert_reads(pickle.loads(pickle.dumps(source)), X)
    pca = assert_fits(data, X)
    np.testing.assert_allclose(pca.transform(data), pca.transform(X), atol=1e-4)


def test_no_rows_give_no_scores(kind):
    X = counts()
    StreamingPCA(2).fit(X).transform_to(KINDS[kind](X[:0]), "scores.h5")
    assert read_h5("scores.h5", "scores").shape == (0, 2)


@pytest.mark.parametrize("name", [one for one in FILES if one not in ("zarr zip", "netcdf 3")])
def test_it_reads_from_a_url(name, tmp_path):
    X = counts()
    path = FILES[name](X)
    fsspec.filesystem("memory").put(str(tmp_path), f"/{tmp_path.name}", recursive=True)
    assert_fits(f"memory://{tmp_path.name}/{path}", X)
