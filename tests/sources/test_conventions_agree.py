"""Drawn files, by their paths and as open objects, against what their own libraries read back."""

import io
from pathlib import Path

import anndata
import fsspec
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import xarray as xr
import zarr
from format_kit import cells, counts, labels, read, save_cells, write_10x
from scipy import sparse

from streampca import open_source
from streampca.sources import times

pytestmark = pytest.mark.filterwarnings("ignore")


def pick(random, *options):
    return options[random.integers(len(options))]


def over_a_file_object(path):
    return h5py.File(io.BytesIO(Path(path).read_bytes()))


def copied_to_memory(path):
    folder = f"memory://{Path(path).resolve()}"
    fsspec.filesystem("memory").put(path, folder, recursive=True)
    return zarr.open_group(folder, mode="r")


@pytest.mark.parametrize("seed", range(12))
def test_cf_variables(seed):
    random = np.random.default_rng(seed)
    calendar = pick(random, "standard", "noleap", "360_day")
    coords = {
        "t": xr.date_range("2001-02-27", periods=6, calendar=calendar, use_cftime=True),
        "site": ["a", "bb", "ccc"],
        "level": ("level", [850.0, 500.0], {"units": "hPa", "axis": "Z"}),
    }
    values = random.normal(280, 5, (6, 3, 2))
    values[random.random(values.shape) < 0.1] = np.nan
    array = xr.DataArray(values, coords, tuple(coords), "air", {"units": "K"})
    data = array.transpose(*random.permutation(list(coords)).tolist()).to_dataset()
    data["latitude"] = ("site", "level"), random.random((3, 2)), {"units": "degrees_north"}
    data["days"] = "t", np.arange(6.0)
    packed = {"dtype": "i2", "scale_factor": pick(random, 0.01, -0.5), "add_offset": 280.0}
    encoding = {"air": pick(random, {}, packed) | {"_FillValue": -999}}
    if (form := ("NETCDF4", "NETCDF3_64BIT", 2, 3)[seed % 4]) in (2, 3):
        data.to_zarr(path := "x.zarr", zarr_format=form, encoding=encoding)
        opened = [zarr.open(path)["air"], copied_to_memory(path)["air"]]
    else:
        data.to_netcdf(path := "x.nc", format=form, encoding=encoding)
        dataset = netCDF4.Dataset("in memory", memory=Path(path).read_bytes())
        opened = [dataset, dataset["air"]]
        opened += [over_a_file_object(path)["air"]] if form == "NETCDF4" else []
    theirs = xr.load_dataset(path)
    expected = theirs.air.transpose("t", ...)
    for given in (path, theirs, xr.load_dataset(path, mask_and_scale=False), *opened):
        source = open_source(given)
        np.testing.assert_allclose(read(source), expected.values.reshape(6, 6), 1e-6)
        assert source.first.attrs == {"units": "K", "variable": "air"}
        assert source.features.dims == expected.dims[1:]
        for name in ("site", "level", "latitude"):
            np.testing.assert_array_equal(source.features.coords[name].values, theirs[name])
            assert source.features.coords[name].attrs == theirs[name].attrs
        assert source.first.per_row("days").read(range(6)).tolist() == list(range(6))
        label = source.first.labels["t"]
        dates = label.read(range(6))
        dates = dates if dates.dtype.kind == "M" else times.decode(dates, label.attrs)
        assert [str(date)[:10] for date in dates] == [str(date)[:10] for date in theirs.t.values]


@pytest.mark.parametrize("seed", range(8))
def test_anndata(seed):
    random = np.random.default_rng(seed)
    stored_as = (np.asarray, sparse.csr_matrix, sparse.csc_matrix)
    X, layer = (stored_as[(seed + at) % 3](counts(seed=seed + at)) for at in range(2))
    data = cells(X, layers={"counts": layer}, uns=pick(random, {}, {"log1p": {"base": 2}}))
    chosen = random.random(12) < 0.5
    spellings = (
        chosen,
        chosen.astype("i4"),
        chosen.astype(float),
        pd.Categorical(chosen.astype(str)),
    )
    data.var["chosen"], data.var["count"] = spellings[seed % 4], np.arange(12)
    data.obs["batch"] = pd.Categorical(random.choice(["a", "b"], 40))
    path = save_cells(data, "x.zarr" if seed % 4 == 3 else "x.h5ad")
    if path == "x.zarr":
        theirs, opened = anndata.read_zarr(path), [copied_to_memory(path)]
    else:
        theirs = anndata.read_h5ad(path)
        opened = [over_a_file_object(path), anndata.read_h5ad(path, backed="r")]
    key = pick(random, None, "counts")
    expected = theirs.to_df(key)
    for given in (path, theirs, anndata.experimental.read_lazy(path), *opened):
        source = open_source(given, key=key)
        np.testing.assert_array_equal(read(source, step=40), expected)
        assert source.features.names.tolist() == expected.columns.tolist()
        assert labels(source) == {"obs_names": expected.index.tolist()}
        assert {name: flag.tolist() for name, flag in source.features.flags.items()} == {
            "chosen": chosen.tolist()
        }
        assert source.first.per_row("batch").read(range(40)).tolist() == theirs.obs.batch.tolist()
        assert ("logged" in source.first.attrs) == (key is None and "log1p" in theirs.uns)
        turned = open_source(given, key=key, sample_axes=1)
        np.testing.assert_array_equal(read(turned, step=40), expected.T)
    if path == "x.h5ad":
        np.testing.assert_array_equal(read(opened[1].X), theirs.to_df())


@pytest.mark.parametrize("seed", range(6))
def test_10x(seed):
    random = np.random.default_rng(seed)
    kinds = ["Gene Expression", *random.choice(["Gene Expression", "Antibody Capture"], 11)]
    matrix = sparse.csr_array(counts(seed=seed).astype(pick(random, "i4", "f4")))
    path = write_10x("x.h5", matrix, kinds, genome=pick(random, None, None, "mm10"))
    expected = sc.read_10x_h5(path).to_df()
    for given in (path, over_a_file_object(path)):
        source = open_source(given)
        np.testing.assert_array_equal(read(source), expected)
        assert source.features.names.tolist() == expected.columns.tolist()
        assert labels(source) == {"obs_names": expected.index.tolist()}
