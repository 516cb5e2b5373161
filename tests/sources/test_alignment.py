"""Labelled inputs, masks and weights are matched by meaning, or refused."""

import anndata
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from support import assert_exact, make_data

from streampca import InputError, SettingsError, StreamingPCA, load, open_source

X = make_data(40, 24, decay=0.8)
LATITUDES, LONGITUDES = np.array([-45.5, -10.25, 20.0, 61.0]), np.arange(6) * 60 + 15.0


def ocean(name="sst", **attrs):
    coords = {"time": pd.date_range("2000-01-01", periods=40), "latitude": LATITUDES}
    coords["longitude"] = LONGITUDES
    return xr.DataArray(X.reshape(40, 4, 6), coords, name=name, attrs={"units": "K"} | attrs)


@st.composite
def disguises(draw):
    """A function that changes all that a grid's labels allow, and no value's place on Earth."""
    orders = {
        "latitude": draw(st.permutations(range(4))),
        "longitude": draw(st.permutations(range(6))),
    }
    axes = draw(st.permutations(["time", "latitude", "longitude"]))
    seam, nudge = draw(st.booleans()), draw(st.sampled_from([0, 1e-5, -3e-3]))
    names = draw(st.sampled_from([("latitude", "longitude"), ("lat", "lon"), ("Y", "X")]))
    kind, spelling = draw(st.sampled_from(["f4", "f8"])), draw(st.sampled_from(["K", "kelvin"]))

    def disguise(field):
        field = field.isel(orders).transpose(*axes).assign_attrs(units=spelling)
        east = (field.longitude.values + 180 * seam) % 360 - 180 * seam
        field = field.assign_coords(
            latitude=("latitude", (field.latitude.values + nudge).astype(kind)),
            longitude=("longitude", (east + nudge).astype(kind)),
        )
        if names[0] == "Y":
            field.latitude.attrs["units"], field.longitude.attrs["units"] = "degreeN", "degrees_E"
        return field.rename(dict(zip(("latitude", "longitude"), names, strict=True)))

    return disguise


@given(disguise=disguises(), form=st.sampled_from(["nc", "zarr"]), cut=st.integers(8, 32))
def test_a_disguised_grid_gives_the_same_model(tmp_path_factory, disguise, form, cut):
    folder, field = tmp_path_factory.mktemp("grid"), ocean()
    first, second = folder / "a.nc", folder / f"b.{form}"
    field[:cut].to_netcdf(first)
    later = disguise(field[cut:])
    later.to_netcdf(second) if form == "nc" else later.to_zarr(second, zarr_format=2)
    weights = np.sqrt(np.cos(np.deg2rad(LATITUDES))).repeat(6)

    def fitted(data):
        return StreamingPCA(3, feature_weight="coslat").fit(data)

    for pca in fitted([first, second]), fitted(first).update(second):
        assert_exact(pca, X, feature_weight=weights)
    assert_exact(fitted(first).merge(fitted(second)), X, feature_weight=weights)
    np.testing.assert_allclose(pca.transform(later), pca.transform(X[cut:]), atol=1e-9)


@given(disguise=disguises())
def test_masks_and_weights_go_by_their_labels(disguise):
    field = ocean()
    region = (field.longitude > 180) & (field.latitude > 0)
    factors = field.latitude**2 + field.longitude
    both = (disguise(one.expand_dims(time=[0])).isel(time=0) for one in (region, factors))
    pca = StreamingPCA(2, columns=next(both), feature_weight=next(both)).fit(field)
    kept = region.transpose("latitude", ...).values.ravel()
    assert_exact(pca, X * kept, feature_weight=factors.values.ravel())
    pca.set_params(columns=region).partial_fit(field)


def test_a_mask_of_one_axis_is_spread_and_saved():
    pca = StreamingPCA(2, columns=ocean().latitude[::-1] > 0).fit(ocean()[:20])
    pca.save("m.h5")
    assert_exact(load("m.h5").update(ocean()[20:]), X * (LATITUDES > 0).repeat(6))


def test_a_series_goes_by_its_index():
    frame = pd.DataFrame(X[:, :4], columns=list("abcd"))
    mask = pd.Series([True, False, True, True], list("dcba"))
    assert_exact(StreamingPCA(2, columns=mask).fit(frame), X[:, :4] * [1, 1, 0, 1])
    counts = np.arange(40) % 4
    for index in frame.index, pd.Index(np.arange(40) * 7), pd.date_range("2001", periods=40):
        shuffled = pd.Series(counts, index).sample(frac=1, random_state=0)
        pca = StreamingPCA(2).fit(frame.set_axis(index), sample_weight=shuffled)
        assert_exact(pca, X[:, :4], sample_weight=counts)


def test_sample_weights_follow_the_time_axis():
    field, counts = ocean(), np.arange(40) % 4
    field.to_netcdf("x.nc")
    backwards = xr.DataArray(counts, {"time": field.time})[::-1]
    for data in field, "x.nc":
        assert_exact(StreamingPCA(2).fit(data, sample_weight=backwards), X, sample_weight=counts)


def test_a_curvilinear_grid_and_stations():
    north, east = np.random.default_rng(0).uniform(-80, 80, (2, 4, 6))
    coords = {"lat": (("y", "x"), north), "lon": (("y", "x"), east)}
    field = xr.DataArray(X.reshape(40, 4, 6), coords, ("time", "y", "x"))
    pca = StreamingPCA(3).fit(field)
    flipped = field[:, ::-1].transpose("time", "x", "y").rename(x="i", y="j")
    flipped["lon"] = (flipped.lon % 360).astype("f4")
    stations = field.stack(station=("x", "y"), create_index=False)
    for other in flipped, stations:
        np.testing.assert_allclose(pca.transform(other), pca.transform(X), atol=1e-9)


def test_levels_in_other_units():
    def column(levels, unit):
        coords = {"level": ("level", levels, {"units": unit})}
        return xr.DataArray(X[:, :3], coords, ("time", "level"))

    pca = StreamingPCA(2).fit(column([850, 500, 200], "hPa"))
    scores = pca.transform(column([85e3, 50e3, 20e3], "Pa")[:, ::-1])
    np.testing.assert_allclose(scores, pca.transform(X[:, :3]))
    with pytest.raises(InputError, match=r"850, 500, 200 m\).*hPa"):
        pca.transform(column([850, 500, 200], "m"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda one: one.assign_coords(longitude=one.longitude + 5), "longitude.*not the same"),
        (lambda one: one.isel(latitude=[0, 1, 2]), "3 values of 'latitude'.*4 values"),
        (lambda one: one.assign_attrs(units="degC"), "'degC'.*'K'"),
        (lambda one: one.rename("precip"), "'precip'.*'sst'"),
        (lambda one: one.rename(latitude="band").assign_coords(band=range(4)), "band: 4"),
    ],
)
def test_what_disagrees_is_refused_everywhere(change, message):
    ocean().to_netcdf("a.nc")
    change(ocean() + 1).assign_attrs(change(ocean()).attrs).to_netcdf("b.nc")
    pca = StreamingPCA(2).fit("a.nc")
    for action in pca.transform, pca.update, lambda path: open_source(["a.nc", path]):
        with pytest.raises(InputError, match=rf"b\.nc.*{message}"):
            action("b.nc")
    with pytest.raises(InputError, match=message):
        pca.merge(StreamingPCA(2).fit("b.nc"))


def test_another_name_is_accepted_where_it_is_vouched_for(cli):
    ocean().to_netcdf("a.nc")
    ocean("tos").to_netcdf("b.nc")
    cli.json("fit", "a.nc", "-o", "m.h5")
    assert "--key tos" in cli.error("transform", "m.h5", "b.nc", "-o", "z.npy", "--dry-run")
    cli.json("transform", "m.h5", "b.nc", "-o", "z.npy", "--key", "tos")
    named = {"standard_name": "sea_surface_temperature"}
    assert StreamingPCA(2).fit(ocean(**named)).transform(ocean("tos", **named)).shape == (40, 2)


def test_a_source_takes_the_key_of_the_model():
    anndata.AnnData(X, layers={"counts": 2 * X}).write_h5ad("a.h5ad")
    anndata.AnnData(X).write_h5ad("b.h5ad")
    pca = StreamingPCA(2).fit(open_source("a.h5ad", key="layers/counts"))
    scores = pca.transform(open_source("a.h5ad", rows=slice(5)))
    np.testing.assert_allclose(scores, pca.transform(2 * X[:5]))
    with pytest.raises(InputError, match="layers/counts"):
        pca.transform("b.h5ad")


def test_values_are_not_logged_twice():
    counts = np.random.default_rng(0).poisson(3, (30, 8)).astype("f4")
    pca = StreamingPCA(2, preprocess="total=1e4,log1p").fit(anndata.AnnData(counts))
    query = anndata.AnnData(np.log1p(counts), uns={"log1p": {}}, layers={"counts": counts})
    with pytest.raises(InputError, match="log1p again"):
        pca.transform(query)
    scores = pca.transform(open_source(query, key="layers/counts"))
    np.testing.assert_allclose(scores, pca.transform(counts))


def timed(path, values, name="time", **attrs):
    xr.DataArray(X[:3, :4], {name: (name, values, attrs)}, (name, "x"), "v").to_netcdf(path)


def test_times_are_joined_or_refused(cli):
    timed("a.nc", [0, 1, 2], units="months since 2000-01-01")
    timed("b.nc", [0, 1, 2], "valid_time", units="months since 2000-04-01")
    StreamingPCA(2).fit("?.nc").transform_to("?.nc", "scores.nc")
    assert xr.load_dataset("scores.nc", decode_times=False).time.values.tolist() == [*range(6)]
    timed("a.nc", [0, 1, 2], units="days since 2000-01-01", calendar="noleap")
    timed("b.nc", [3, 4, 5], units="days since 2000-01-01", calendar="360_day")
    assert "'360_day', and a.nc:v has the calendar 'noleap'" in cli.error("info", "?.nc")
    assert StreamingPCA(2).fit("a.nc").transform("b.nc").shape == (3, 2)


def test_latitude_is_found_as_cf_finds_it():
    north = np.linspace(-70, 80, 24).reshape(4, 6)
    coords = {"lat": range(4), "latitude": (("lat", "x"), north, {"units": "degrees_north"})}
    field = xr.DataArray(X.reshape(40, 4, 6), coords, ("time", "lat", "x"))
    pca = StreamingPCA(2, feature_weight="coslat")
    assert_exact(pca.fit(field), X, feature_weight=np.sqrt(np.cos(np.deg2rad(north))).ravel())
    with pytest.raises(SettingsError, match="latitude"):
        pca.fit(field.drop_vars("latitude").assign_coords(lat=[0, 100, 200, 300]))


def test_new_land_is_a_gap(cli):
    ocean().to_netcdf("a.nc")
    ocean().where(ocean().latitude + ocean().longitude > -30).to_netcdf("b.nc")
    cli.json("fit", "a.nc", "-o", "m.h5", "-k", 2)
    assert "--missing" in cli.error("transform", "m.h5", "b.nc", "-o", "z.npy")
    cli.json("transform", "m.h5", "b.nc", "-o", "z.npy", "--missing", "mean")
    pca, filled = load("m.h5"), np.column_stack([np.full(40, X[:, 0].mean()), X[:, 1:]])
    np.testing.assert_allclose(np.load("z.npy"), pca.transform(filled), atol=1e-9)
    np.testing.assert_allclose(pca.set_params(missing="mean").transform("b.nc"), np.load("z.npy"))


@pytest.mark.parametrize("solver", ["auto", "gram", "iterative"])
@pytest.mark.parametrize("shape", [(12, 180, 360), (30, 40, 300)])
def test_a_grid_whose_first_rows_are_all_land(solver, shape):
    values = np.random.default_rng(0).standard_normal(shape).astype("f4")
    values[:, : shape[1] // 2] = np.nan
    assert_exact(StreamingPCA(3, solver=solver).fit(values), values.reshape(len(values), -1))


def test_shares_are_not_frequencies():
    with pytest.raises(InputError, match="multiply them by the number of rows"):
        StreamingPCA(2).fit(make_data(5000), sample_weight=np.full(5000, 1 / 5000))


def test_rows_with_no_labels_carry_their_file():
    for number in range(12):
        np.save(f"emb_{number}.npy", X[3 * number : 3 * number + 3])
    pca = StreamingPCA(2).fit("emb_*.npy")
    pca.transform_to("emb_*.npy", "scores.parquet")
    scores = pd.read_parquet("scores.parquet").set_index("file")
    np.testing.assert_allclose(scores.loc["emb_10.npy"], pca.transform(X[30:33]))
