"""NetCDF and xarray's Zarr: packing, masks, times and grids."""

import pickle
import tempfile

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from format_kit import assert_fits, assert_reads, counts, field, labels, read
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.version import Version
from support import assert_exact, make_data

from streampca import StreamingPCA, open_source
from streampca.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore")
X = make_data(30, 12)
PACKING = st.fixed_dictionaries(
    {},
    optional={
        "scale_factor": st.sampled_from([np.float32(0.5), -0.01, np.float32(1)]),
        "add_offset": st.sampled_from([np.float32(3), 273.15]),
        "_FillValue": st.sampled_from([-1, 3]),
        "missing_value": st.sampled_from([5, [-2, 6]]),
        "valid_min": st.just(1),
        "valid_max": st.just(50),
        "valid_range": st.just([2, 40]),
        "_Unsigned": st.just("true"),
    },
)

# Earlier, the library masked the default fill of bytes, and missed that of unsigned variables.
MENDED = Version("1.7.6")


@settings(max_examples=120)
@given(
    st.sampled_from(["NETCDF4", "NETCDF3_CLASSIC"]),
    st.sampled_from(["i1", "i2", "i4", "f4", "f8"]),
    PACKING,
)
def test_packing_and_masks_follow_netcdf4(form, dtype, attrs):
    path = tempfile.mkdtemp(dir=".") + "/x.nc"
    with netCDF4.Dataset(path, "w", format=form) as file:
        file.createDimension("time", 9)
        file.createDimension("x", 10)
        variable = file.createVariable(
            "v", dtype, ("time", "x"), fill_value=attrs.get("_FillValue")
        )
        variable[:8] = np.arange(-10, 70).reshape(8, 10)  # The last row keeps the fill value.
        if (dtype == "i1" or "_Unsigned" in attrs) and Version(netCDF4.__version__) < MENDED:
            variable[8] = 0
        for name in attrs.keys() - {"_FillValue"}:
            is_stored = name.startswith(("valid", "missing"))
            variable.setncattr(name, np.array(attrs[name], dtype) if is_stored else attrs[name])
    with netCDF4.Dataset(path) as file:
        try:
            expected = file["v"][...].astype(float).filled(np.nan)
        except TypeError:  # It fails to give some unsigned arrays a signed fill value.
            return
    np.testing.assert_allclose(read(path), expected, 1e-6)


@pytest.mark.parametrize("form", ["NETCDF4", "NETCDF3_64BIT", 2, 3])
@pytest.mark.parametrize(
    "encoding", [{"_FillValue": -999.0}, {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -1}]
)
def test_what_xarray_writes_with_a_land_mask(form, encoding):
    data = field(X).where(lambda one: (one.lat < 10) | (one.lon > 0)).to_dataset()
    data["time_bnds"] = ("time", "ends"), np.zeros((30, 2))
    if isinstance(form, int):
        data.to_zarr(path := "x.zarr", zarr_format=form, encoding={"sst": encoding})
    else:
        data.to_netcdf(path := "x.nc", format=form, encoding={"sst": encoding})
    assert_fits(path, xr.load_dataset(path).sst.values)


def test_each_file_has_its_own_packing_and_time_units():
    units = ["days since 2000-01-01", "hours since 1900-01-01", "minutes since 2000-01-21 12:00"]
    for number, part in enumerate(np.split(np.arange(30), 3)):
        packing = {"dtype": "i2", "scale_factor": 0.01 * (number + 1), "add_offset": number}
        encoding = {"sst": packing, "time": {"units": units[number]}}
        field(X)[part].to_netcdf(f"{number}.nc", encoding=encoding)
    whole = xr.concat([xr.load_dataarray(f"{number}.nc") for number in range(3)], "time")
    assert_fits("?.nc", whole.values).transform_to("?.nc", "pcs.nc")
    np.testing.assert_array_equal(xr.load_dataset("pcs.nc").time, whole.time)


def test_files_with_a_scalar_time_are_one_row_each():
    for day in range(6):
        field(X)[day].to_netcdf(f"{day}.nc")
    pca = assert_fits("?.nc", X[:6])
    np.testing.assert_allclose(pca.transform("3.nc"), pca.transform(X[3:4]))
    pca.transform_to("?.nc", "pcs.zarr")
    np.testing.assert_array_equal(xr.open_zarr("pcs.zarr").time, field(X).time[:6])


def test_one_map_is_one_row_but_an_ensemble_has_its_members():
    field(X)[0].to_netcdf("x.nc")
    assert_reads("x.nc", X[:1])
    assert_reads(field(X)[0], X[:1])
    assert_reads(field(X).rename(time="member").drop_vars("member").assign_coords(time=0), X)


@pytest.mark.parametrize("scale", [0.01, -0.01])
def test_a_valid_range_of_floats_is_in_unpacked_units(scale):
    values = np.array([[149.99, 150, 151], [349.99, 350, 350.01]])
    array = xr.DataArray(values, dims=("time", "x"), attrs={"valid_range": np.float32([150, 350])})
    packing = {"dtype": "i2", "scale_factor": np.float32(scale), "add_offset": np.float32(477.65)}
    array.rename("air").to_netcdf("x.nc", encoding={"air": packing})
    np.testing.assert_allclose(read("x.nc"), [[np.nan, 150, 151], [349.99, 350, np.nan]], 1e-6)


def test_zarr_factors_may_be_lists_of_one():
    attrs = {"scale_factor": [0.5], "add_offset": [3]}
    array = zarr.create_array("x.zarr", data=counts().astype("i2"), attributes=attrs)
    assert_reads("x.zarr", counts() / 2 + 3)
    array.attrs["scale_factor"] = [0.5, 2]
    with pytest.raises(InputError, match="scale_factor is not one number"):
        open_source("x.zarr")


def test_an_open_variable_keeps_its_mask_and_its_settings():
    masked = field(X).where(lambda one: one.lat < 10)
    masked.to_netcdf("x.nc", encoding={"sst": {"_FillValue": -999.0}})
    with netCDF4.Dataset("x.nc") as file:
        assert_fits(file["sst"], masked.values)
        assert file["sst"][:].mask.any()
        sent = pickle.loads(pickle.dumps(open_source(file["sst"]).first.matrix))
        np.testing.assert_array_equal(sent.array.values[0, 2], [-999] * 4)


def test_weights_along_another_axis_of_that_length_are_refused():
    data = xr.Dataset({"v": (("time", "x"), X[:12]), "w": ("x", np.arange(12.0))})
    data.to_netcdf("x.nc")
    for form in (data, "x.nc"):
        with pytest.raises(InputError, match="'w'"):
            StreamingPCA(3).fit(form, sample_weight="w")


def test_axes_by_name_and_weights_by_key():
    data = field(X).transpose("lon", "lat", "time").to_dataset()
    data.assign(days=("time", np.arange(30) % 4)).to_netcdf("x.nc")
    flipped = data.sst.transpose("time", ...).values
    pca = StreamingPCA(3).fit("x.nc", sample_weight="days")
    assert_exact(pca, flipped, sample_weight=np.arange(30) % 4)
    assert_reads(open_source("x.nc", sample_axes=["lat", "lon"]), X.T)


def test_names_and_flags_along_the_columns():
    coords = {"site": list("abcdefghijkl"), "good": ("site", np.arange(12) > 5)}
    xr.DataArray(X, coords, ("sample", "site"), "v").to_netcdf("x.nc")
    pca = StreamingPCA(3, columns="good").fit("x.nc")
    assert_exact(pca, X * (np.arange(12) > 5))
    assert pca.feature_names_in_.tolist() == coords["site"]


def test_a_long_time_axis_is_read_in_parts():
    times = np.arange(70_000) + 2**60
    xr.DataArray(counts(70_000, 2), {"time": times}, ("time", "x"), "v").to_netcdf("x.nc")
    assert labels("x.nc") == {"time": times.tolist()}


def test_another_grid_is_refused():
    field(X).to_netcdf("a.nc")
    field(X).assign_coords(lat=[-50.0, 0.0, 30.0]).to_netcdf("b.nc")
    with pytest.raises(InputError, match=r"b\.nc.*'lat'"):
        open_source("?.nc")


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_the_climate_recipe(calendar):
    times = xr.date_range("2000-01-01", periods=30, freq="MS", calendar=calendar)
    field(X).assign_coords(time=times).to_netcdf("x.nc")
    with xr.open_dataarray("x.nc", chunks={"time": 12}) as sst:
        anomalies = sst.groupby("time.month") - sst.groupby("time.month").mean()
        pca = StreamingPCA(3, feature_weight="coslat").fit(anomalies)
        weights = np.sqrt(np.cos(np.deg2rad(sst.lat.values))).repeat(4)
        assert_exact(pca, anomalies.values, feature_weight=weights)
        pca.transform_to(anomalies, "pcs.nc")
        pca.transform_to(anomalies, "pcs.parquet")
        np.testing.assert_array_equal(xr.load_dataset("pcs.nc").time, sst.time)
    assert str(pd.read_parquet("pcs.parquet")["time"][1]).startswith("2000-02-01")
