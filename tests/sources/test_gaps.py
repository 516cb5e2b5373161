"""Chunks that were never written, and numbers that mean missing."""

import pickle

import dask.array as da
import h5py
import netCDF4
import numpy as np
import pytest
import zarr
from format_kit import assert_fits, assert_reads, cells, counts, save_cells, table
from scipy import sparse
from support import write_h5

from streampca import InputError, open_source

pytestmark = pytest.mark.filterwarnings("ignore")
X = counts() + 1


@pytest.fixture(params=["x.h5", "x.zarr"])
def partly_written(request):
    def write(box, fill, shape=X.shape, chunks=(10, 6)):
        path, values = request.param, X.reshape(shape)
        if path == "x.zarr":
            array = zarr.create_array(path, shape=shape, dtype="f4", chunks=chunks, fill_value=fill)
            array[box] = values[box]
        else:
            with h5py.File(path, "w") as file:
                array = file.create_dataset("X", shape, "f4", chunks=chunks, fillvalue=fill)
                array[box] = values[box]
        return path

    return write


def only(box, fill, shape=X.shape):
    values = np.full(shape, fill, float)
    values[box] = X.reshape(shape)[box]
    return values


@pytest.mark.parametrize("fill", [0, -9999])
def test_a_half_written_array_is_refused_until_told(partly_written, fill, cli):
    path = partly_written(np.s_[:20], fill)
    fit = ("fit", path, "-o", "model.h5", "-k", 2)
    for command in (fit, (*fit, "--dry-run")):
        message = cli.error(*command)
        assert all(part in message for part in ("20 to 39", "--unwritten fill", "--unwritten skip"))
    assert_reads(open_source(path, unwritten="fill"), only(np.s_[:20], fill))
    assert_reads(open_source(path, rows=slice(20)), X[:20])
    skipping = pickle.loads(pickle.dumps(open_source(path, unwritten="skip")))
    scores = assert_fits(skipping, X[:20]).transform(path)
    assert np.isnan(scores).all(axis=1).tolist() == [False] * 20 + [True] * 20


def test_a_fill_that_is_missing_needs_no_option(partly_written):
    assert_fits(partly_written(np.s_[:20], np.nan), X[:20])


def test_a_fill_that_missing_value_names(partly_written):
    assert_fits(open_source(partly_written(np.s_[:20], -9999), missing_value=-9999), X[:20])


def test_zeros_beside_other_chunks_are_zeros(partly_written):
    path = partly_written(np.s_[:, :6], 0)
    assert_reads(path, only(np.s_[:, :6], 0))
    assert_reads(open_source(path, unwritten="skip"), only(np.s_[:, :6], 0))
    assert open_source(path).first.absent_chunks == 4
    with pytest.raises(InputError, match="rows 6 to 11"):
        open_source(path, sample_axes=1)


def test_another_fill_beside_other_chunks_is_refused(partly_written):
    with pytest.raises(InputError, match=r"rows 0 to 39.*-9999"):
        open_source(partly_written(np.s_[:, :6], -9999))


def test_skipping_along_two_sample_axes(partly_written):
    shape, box = (5, 8, 12), np.s_[:4, :3]
    path = partly_written(box, 0, shape, (2, 3, 12))
    expected = only(box, np.nan, shape).swapaxes(0, 1).reshape(40, 12)
    assert_reads(open_source(path, sample_axes=(1, 0), unwritten="skip"), expected)


def test_sparse_members_may_lack_chunks_of_zeros_but_not_their_end():
    values = counts()
    values[:20] = 0
    root = zarr.open_group(
        save_cells(cells(sparse.csr_matrix(values)), "x.zarr"), use_consolidated=False
    )
    root.create_array("X/indptr", data=root["X/indptr"][...], chunks=(10,), overwrite=True)
    assert_reads("x.zarr", values)
    assert open_source("x.zarr").first.absent_chunks == 2
    root["X/indptr"][...] = 0
    with pytest.raises(InputError, match="half written"):
        open_source("x.zarr")


def as_parquet(values):
    table(values).astype({"c11": float}).to_parquet("x.parquet")
    return "x.parquet"


HOLDERS = {
    "numpy": lambda values: values,
    "numpy 3-D": lambda values: np.asfortranarray(values.reshape(40, 3, 4)),
    "hdf5": lambda values: write_h5("x.h5", values.astype(values.dtype.newbyteorder(">"))),
    "sparse": sparse.csr_array,
    "sparse file": lambda values: save_cells(cells(sparse.csc_matrix(values)), "x.h5ad"),
    "dask": lambda values: da.from_array(values, (9, 5)),
    "dask sparse": lambda values: da.from_array(values, (9, 12)).map_blocks(sparse.csr_array),
    "pandas": table,
    "parquet": as_parquet,
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize(("dtype", "marker"), [("i2", -9999), ("f4", -999.9)])
def test_missing_value(holder, dtype, marker):
    stored, expected = X.astype(dtype), X.astype(float)
    stored[3, 4], stored[7, 0] = marker, -1
    expected[3, 4] = expected[7, 0] = np.nan
    before = stored.copy()
    source = open_source(HOLDERS[holder](stored), missing_value=[marker, -1, 1e300, 0.5])
    assert_reads(source, expected)
    assert_fits(source, np.delete(X, [3, 7], axis=0), missing="drop")
    np.testing.assert_array_equal(stored, before)


def test_missing_value_is_a_stored_number():
    with netCDF4.Dataset("x.nc", "w") as file:
        file.createDimension("a", 2)
        variable = file.createVariable("X", "i2", ["a", "a"])
        variable[...] = [[-1, -2], [4, 6]]
        variable.scale_factor = 0.5
    assert_reads(open_source("x.nc", missing_value=-1), [[np.nan, -1], [2, 3]])


def test_zero_cannot_mean_missing_in_a_sparse_matrix():
    with pytest.raises(InputError, match="sparse"):
        open_source(sparse.csr_array(X), missing_value=0)
