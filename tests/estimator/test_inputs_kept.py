"""No output replaces a file that an object or an option reads from."""

from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import h5py
import netCDF4
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.dataset as ds
import pytest
import xarray as xr
import zarr

from streampca import StreamingPCA
from streampca.cli import run
from streampca.errors import OutputError

X = np.random.default_rng(0).normal(size=(24, 4))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    zarr.save("z.zarr", X)
    np.save("m.npy", X)
    array = xr.DataArray(X, dims=["time", "x"], name="v")
    array.to_netcdf("v.nc")
    array.to_zarr("v.zarr", zarr_format=2)
    with h5py.File("e.h5", "w") as file:
        file["X"] = X
    Path("tab").mkdir()
    pd.DataFrame(X, columns=list("abcd")).to_parquet("tab/f.parquet")


def anomalies(array):
    return array - array.mean("time")


LAZY = [
    ("z.zarr", lambda: da.from_zarr("z.zarr") + 1),
    ("v.nc", lambda: xr.open_dataarray("v.nc")),
    ("v.nc", lambda: anomalies(xr.open_dataarray("v.nc", chunks={}))),
    ("v.zarr", lambda: anomalies(xr.open_zarr("v.zarr"))),
    ("v.nc", lambda: netCDF4.Dataset("v.nc")["v"]),
    ("e.h5", lambda: da.from_array(h5py.File("e.h5")["X"])),
    ("m.npy", lambda: np.asarray(np.load("m.npy", mmap_mode="r"))[2:]),
    ("m.npy", lambda: iter([np.load("m.npy", mmap_mode="r")])),
    ("m.npy", lambda: da.from_delayed(dask.delayed(np.load)("m.npy"), X.shape, X.dtype)),
    ("tab/f.parquet", lambda: dd.read_parquet("tab/f.parquet")),
    ("tab/f.parquet", lambda: dd.read_parquet("tab/*.parquet")),
    ("tab/f.parquet", lambda: dd.read_parquet("tab").to_dask_array(lengths=True)),
    ("tab/scores.parquet", lambda: dd.read_parquet("tab")),
    ("tab/f.parquet", lambda: pl.scan_parquet("tab/f.parquet").head(9)),
    ("tab/f.parquet", lambda: ds.dataset("tab")),
    ("tab/f.parquet", lambda: ds.dataset("tab").filter(ds.field("a") > 0)),
    ("tab/f.parquet", lambda: ds.dataset("tab").scanner()),
]


@pytest.mark.parametrize(("path", "opened"), LAZY)
def test_a_file_behind_an_object_is_not_replaced(path, opened):
    pca = StreamingPCA(2).fit(X)
    with pytest.raises(OutputError, match="which this job reads"):
        pca.transform_to(opened(), path, overwrite=True)
    assert pca.transform_to(opened(), "scores.npy")["shape"][1] == 2


@pytest.mark.parametrize(
    "command",
    [
        "fit m.npy --feature-weight @w.npy -o r.h5 --scores w.npy --overwrite",
        "fit m.npy --columns @list.h5 -o list.h5 --overwrite",
        "transform model.h5 m.npy --missing-value @list.h5 -o list.h5 --overwrite",
    ],
)
def test_a_file_that_an_option_names_is_not_replaced(command, capsys):
    np.save("w.npy", np.arange(1.0, 5))
    Path("list.h5").write_text("0\n2\n3\n")
    StreamingPCA(2).fit(X).save("model.h5")
    assert run(command.split()) == 2
    assert "which this job reads" in capsys.readouterr().err
    assert np.load("w.npy").shape == (4,)
    assert Path("list.h5").read_text() == "0\n2\n3\n"
