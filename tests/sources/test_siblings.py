"""Inputs that look alike and are not, and inputs that look different and are alike."""

import functools
import http.server
import os
import threading

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import xarray as xr
from numpy.testing import assert_allclose

from streampca import StreamingPCA, load, open_source
from streampca.errors import InputError, SettingsError

X, Y = np.random.default_rng(0).normal(size=(2, 40, 3))
A, B = (pd.DataFrame(values, columns=list("abc")) for values in (X, Y))


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fit(data, sample_weight=None, **settings):
    return StreamingPCA(2, **settings).fit(data, sample_weight=sample_weight)


def assert_fits(pca, rows):
    values = np.linalg.svd(rows - rows.mean(0), compute_uv=False)[:2]
    assert_allclose(pca.explained_variance_, values**2 / (len(rows) - 1))


def grid(**attrs):
    coords = {"time": range(15), "lat": [-40.0, -10, 20, 50], "lon": [0.0, 90]}
    return xr.DataArray(X.reshape(15, 4, 2), coords, name="sst", attrs=attrs)


def test_the_first_input_with_labels_gives_them():
    np.save("x.npy", X)
    A.to_parquet("abc.parquet")
    B[["c", "b", "a"]].to_parquet("cba.parquet")
    paths = ["x.npy", "abc.parquet", "cba.parquet"]
    assert_fits(fit(paths), np.r_[X, X, Y])
    assert_fits(fit([X, A, B[["c", "b", "a"]]]), np.r_[X, X, Y])
    assert_fits(fit(X).update(paths[1:]), np.r_[X, X, Y])
    assert_allclose(fit(X).transform(paths)[80:], fit(X).transform(Y))


def test_the_first_input_with_units_gives_them():
    grids = {"0.nc": grid(), "K.nc": grid(units="K"), "C.nc": grid(units="degC")}
    for path, one in grids.items():
        one.to_netcdf(path)
    for data in (list(grids), list(grids.values())):
        with pytest.raises(InputError, match="degC"):
            fit(data)
    with pytest.raises(InputError, match=r"C\.nc.*K\.nc"):
        fit("0.nc").update(["K.nc", "C.nc"])


def test_an_open_dataset_is_read_though_its_path_leads_elsewhere():
    for path, values in (("h.h5", X), ("new.h5", Y)):
        with h5py.File(path, "w") as file:
            file["x"] = values
    with h5py.File("h.h5") as file:
        os.replace("new.h5", "h.h5")
        assert_fits(fit(file["x"]), X)


@pytest.mark.parametrize("stored", [np.asarray, scipy.sparse.csr_matrix])
def test_counts_and_logarithms_do_not_mix(stored):
    values = np.random.default_rng(0).poisson(3, (40, 5)).astype("f4")
    counts, lost = ad.AnnData(stored(values)), ad.AnnData(np.log1p(values))
    logged = ad.AnnData(np.log1p(values), uns={"log1p": {}})
    for first, second in ((counts, logged), (logged, counts)):
        pca = fit(first)
        for mix, given in ((pca.update, second), (pca.transform, second), (fit, [first, second])):
            with pytest.raises(InputError, match="log1p"):
                mix(given)
        with pytest.raises(InputError, match="log1p"):
            pca.merge(fit(second))
    assert fit(logged).update(lost).n_samples_seen_ == 80


@pytest.mark.parametrize(
    "mask", [[1, 0, 1], np.array([1.0, 0, 1]), pd.Series([0, 1, 1], list("bac"))]
)
def test_zeros_and_ones_are_a_mask(mask):
    assert_fits(fit(A, columns=mask), X[:, [0, 2]])


def test_numbers_are_positions_unless_they_name_other_columns():
    assert_fits(fit(pd.DataFrame(X), columns=[1, 2]), X[:, 1:])
    frame = pd.DataFrame(X, columns=[1, 2, 3])
    assert_fits(fit(frame, columns=[0, 1]), X[:, :2])
    assert_fits(fit(frame, columns=["1", "2"]), X[:, :2])
    with pytest.raises(SettingsError, match="names of others"):
        fit(frame, columns=[1, 2])


@pytest.mark.parametrize("name", ["id", "station"])
def test_weights_follow_a_column_of_whole_numbers(name):
    weights = pd.Series(np.arange(40) // 15 + 1, pd.Index(range(40), name=name))
    pca = fit(A.assign(**{name: range(39, -1, -1)}), weights, columns=list("abc"))
    assert_fits(pca, np.repeat(X, weights.to_numpy()[::-1], 0))


def test_large_ids_with_nulls_keep_their_digits():
    ids = [None, *range(2**60, 2**60 + 39)]
    frame = A.assign(user_id=pd.array(ids, "Int64"))
    frame.to_parquet("in.parquet")
    for number, data in enumerate((frame, "in.parquet")):
        fit(A).transform_to(data, f"{number}.parquet")
        assert pq.read_table(f"{number}.parquet")["user_id"].to_pylist() == ids
        fit(A).transform_to(data, f"{number}.h5")
        with h5py.File(f"{number}.h5") as file:
            assert list(map(int, file["user_id"][1:])) == ids[1:]


def test_a_partition_is_no_feature_after_a_filter():
    for year, frame in ((2000, A), (2020, B)):
        os.makedirs(f"q/y={year}")
        frame.to_parquet(f"q/y={year}/0.parquet")
    dataset = ds.dataset("q", partitioning="hive")
    for data in (dataset.filter(ds.field("a") > -99), dataset.scanner()):
        assert_fits(fit(data), np.r_[X, Y])


def test_scalar_places_are_compared():
    def at(level, units, **others):
        return grid().assign_coords(lev=((), level, {"units": units}), **others)

    at(500, "hPa", member=1).to_netcdf("500.nc")
    fit("500.nc").save("model.h5")
    pca = load("model.h5")
    assert pca.update(at(50000.0, "Pa", member=2)).n_samples_seen_ == 30
    with pytest.raises(InputError, match="850"):
        pca.transform(at(850, "hPa"))
    with pytest.raises(InputError, match="latitude"):
        fit([grid().isel(lat=0), grid().isel(lat=2)])


def test_paths_and_sources_stack():
    grid().to_netcdf("a.nc")
    grid().rename("pr").to_netcdf("pr.nc")
    both = ["a.nc", open_source("pr.nc", key="pr")]
    assert_fits(fit(both), np.r_[X, X].reshape(30, 8))
    assert fit(both[:1]).transform(both).shape == (30, 2)


def test_other_objects_are_read_or_named():
    cells = ad.AnnData(X)
    cells.raw = ad.AnnData(Y)
    assert_fits(fit(cells.raw), Y)
    others = {"dictionary": [{"x": X}], "pairs": [(row, 1) for row in X], "object": object()}
    for word, data in others.items():
        with pytest.raises(InputError, match=word):
            fit(data)


def test_inputs_need_share_only_the_columns_in_use():
    os.mkdir("d")
    A.assign(e=2.0).to_parquet("d/0.parquet")
    B.assign(d=1.0).to_parquet("d/1.parquet")
    assert_fits(fit("d", columns=list("abc")), np.r_[X, Y])
    assert_fits(fit(A).update("d/1.parquet"), np.r_[X, Y])
    with pytest.raises(InputError, match="lacks"):
        fit([A, B.assign(d=1.0)])
    with pytest.raises(InputError, match="whole rows"):
        fit(A, preprocess="l2").update("d/1.parquet")


def test_weights_are_needed_only_where_there_are_values():
    north = grid().where(grid().lat > 0)
    weights = xr.ones_like(north[0]).where(north.lat > 0)
    assert_fits(fit(north, feature_weight=weights), X.reshape(15, 8)[:, 4:])
    with pytest.raises(SettingsError, match="NaN"):
        fit(grid(), feature_weight=weights)
    pca = fit(A, columns=["c", "a"], feature_weight=pd.Series({"c": 3, "a": 1}))
    assert_fits(pca, X[:, [0, 2]] * [1, 3])


def test_cyclic_points_renumbered_stations_and_millibars_are_matched():
    cyclic = xr.DataArray(X.reshape(30, 4), {"time": range(30), "lon": [0.0, 120, 240, 360]})
    coords = {"station": range(3), "name": ("station", list("pqr"))}
    stations = xr.DataArray(X, coords, ("time", "station"))
    renumbered = stations[:, ::-1].assign_coords(station=range(3))
    for first, second in ((cyclic, cyclic[:, ::-1]), (stations, renumbered)):
        assert_allclose(fit(first).transform(second), fit(first.values).transform(first.values))
    assert fit([grid(units="mb"), grid(units="hPa")]).n_samples_seen_ == 30


def test_a_query_goes_with_each_request_to_a_zarr_store(tmp_path):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            return super().send_head() if self.path.endswith("?t=1") else self.send_error(403)

    grid().to_zarr("x.zarr", zarr_format=2)
    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            assert_fits(fit(f"http://127.0.0.1:{server.server_port}/x.zarr?t=1"), X.reshape(15, 8))
        finally:
            server.shutdown()


def test_the_line_that_converts_an_archive_works():
    np.savez("dense.npz", y=X[0], TRAIN=X)
    scipy.sparse.save_npz("sparse.npz", scipy.sparse.coo_matrix(X))
    for path, converted in (("dense.npz", "data.npy"), ("sparse.npz", "data.h5ad")):
        with pytest.raises(InputError) as refusal:
            fit(path)
        line = str(refusal.value).partition("with: ")[2]
        with ad.settings.override(allow_write_nullable_strings=True):
            exec(line, {"numpy": np, "scipy": scipy, "anndata": ad})
        assert_fits(fit(converted), X)


def test_a_column_whose_type_drifts():
    with pytest.raises(InputError, match=r"'c' holds numbers.*text"):
        fit([A.assign(c="x"), B])
    assert list(fit([A.assign(c=None), B], missing="mean").feature_names_in_) == list("abc")


@pytest.mark.parametrize("missing_value", [None, -1])
def test_absent_chunks_are_seen_among_some_of_a_10x_files_columns(missing_value):
    with h5py.File("counts.h5", "w") as file:
        matrix = file.create_group("matrix")
        matrix.create_dataset("data", (120,), "i4", chunks=(30,))[:60] = 1
        matrix["indices"], matrix["indptr"] = np.tile(range(3), 40), np.arange(0, 121, 3)
        matrix["shape"], matrix["barcodes"] = [3, 40], np.arange(40).astype("S")
        matrix["features/name"] = [b"a", b"b", b"c"]
        matrix["features/feature_type"] = [b"Gene Expression"] * 2 + [b"Antibody Capture"]
    with pytest.raises(InputError, match="never written"):
        open_source("counts.h5", missing_value=missing_value)


def test_absent_chunks_are_seen_in_one_block_of_a_pandas_store():
    A.astype({"c": "f4"}).to_hdf("frame.h5", key="frame")
    with h5py.File("frame.h5", "a") as file:
        values = file["frame"].pop("block0_values")
        half = file["frame"].create_dataset_like("block0_values", values, chunks=(10, 1))
        half[:20], half.attrs["transposed"] = values[:20], 1
    with pytest.raises(InputError, match="rows 20 to 39"):
        open_source("frame.h5")
    assert fit(open_source("frame.h5", unwritten="skip"), missing="drop").n_samples_seen_ == 20
