"""Each output format, opened by its own library."""

import os

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import xarray as xr
from format_kit import cells, counts, field, labels, save_cells, table, write_loom
from scipy import sparse
from support import make_data, read_h5, write_h5

from streampca import StreamingPCA, open_source
from streampca.errors import ModelError, OutputError

pytestmark = pytest.mark.filterwarnings("ignore")
X = counts()
SUFFIXES = [".h5", ".zarr", ".nc", ".npy", ".parquet", ".h5ad"]
TREES = SUFFIXES[:3]


def opened(path, name):
    if path.endswith(".npy"):
        return np.load(path)
    if path.endswith(".h5"):
        return read_h5(path, name)
    if path.endswith(".parquet"):
        return pd.read_parquet(path).filter(regex=r"^((PC|x|c|gene)\d+|T2|Q)$").to_numpy()
    if path.endswith(".h5ad"):
        data = anndata.read_h5ad(path)
        return data.X if name == "data" else data.obsm["X_pca" if name == "scores" else name]
    return xr.load_dataset(path)[name].values


def annotated():
    data = cells(sparse.csr_matrix(X))
    data.obs["kind"] = pd.Categorical(["B", "T", None, "T"] * 10)
    data.var["length"] = np.arange(12)
    return data


def saved_grid():
    field(X).transpose("lat", "time", "lon").to_netcdf("in.nc")
    return "in.nc"


def saved_table():
    days = pd.date_range("2020-01-01", periods=40, tz="Europe/Paris")
    extra = {"day": days, "kind": pd.Categorical(list("ab" * 20)), "note": [None, "é"] * 20}
    table(X).assign(**extra).to_parquet("in.parquet", row_group_size=9)
    return "in.parquet"


INPUTS = {
    "images": lambda: open_source(write_h5("in.h5", X.reshape(5, 12, 8)), sample_axes=(2, 0)),
    "grid": saved_grid,
    "pixels": lambda: open_source(field(X), sample_axes=("lat", "lon")),
    "cells": lambda: save_cells(annotated(), "in.zarr"),
    "table": saved_table,
}


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("kind", INPUTS)
def test_files_hold_what_memory_would(kind, suffix):
    data = INPUTS[kind]()
    pca = StreamingPCA(3).fit(data)
    pca.transform_to(data, f"scores{suffix}")
    pca.outlier_scores_to(data, f"outliers{suffix}")
    pca.inverse_transform_to(f"scores{suffix}", f"data{suffix}")
    scores = pca.transform(data)
    np.testing.assert_allclose(opened(f"scores{suffix}", "scores"), scores, atol=1e-5)
    np.testing.assert_allclose(opened(f"outliers{suffix}", "outliers"), pca.outlier_scores(data))
    found, layout = opened(f"data{suffix}", "data"), open_source(data).layout
    if suffix in TREES:
        assert found.shape == layout.shape
        found = found.transpose(layout.sample_axes + layout.feature_axes)
    expected = pca.inverse_transform(scores)
    np.testing.assert_allclose(found.reshape(expected.shape), expected, atol=1e-4)


@pytest.mark.parametrize("through", [*TREES, ".parquet"])
@pytest.mark.parametrize("axes", [["time"], ["lon", "time"]])
def test_a_reconstruction_is_on_its_grid_with_its_mask(axes, through):
    data = field(X).where(lambda one: one.lat < 10).transpose("lat", "time", "lon")
    source = open_source(data, sample_axes=axes)
    pca = StreamingPCA(None).fit(source)
    pca.transform_to(source, f"scores{through}")
    for out in ("data.nc", "data.zarr"):
        pca.inverse_transform_to(f"scores{through}", out)
        found = xr.load_dataset(out)["data"]
        xr.testing.assert_allclose(found, data, atol=1e-4)
        assert found.attrs["units"] == "K"
    pca.inverse_transform_to(f"scores{through}", "data.npy")
    np.testing.assert_allclose(np.load("data.npy"), data, atol=1e-4)


def test_several_scores_files_keep_the_inputs_axes():
    pca = StreamingPCA(None).fit(write_loom("x.loom", X))
    for shard, rows in enumerate([slice(15), slice(15, None)]):
        pca.transform_to(open_source("x.loom", rows=rows), f"scores{shard}.h5")
    pca.inverse_transform_to("scores?.h5", "data.h5")
    np.testing.assert_allclose(read_h5("data.h5", "data"), X.T, atol=1e-4)


@pytest.mark.parametrize("suffix", [one for one in SUFFIXES if one != ".npy"])
def test_labels_come_along_and_another_model_is_refused(suffix):
    data = annotated()
    StreamingPCA(3).fit(data).transform_to(data, f"scores{suffix}")
    assert labels(f"scores{suffix}")["obs_names"] == data.obs_names.tolist()
    with pytest.raises(ModelError, match="another model"):
        StreamingPCA(3).fit(2 * X).inverse_transform_to(f"scores{suffix}", "data.h5")


def test_parquet_labels_keep_their_types_and_nulls():
    StreamingPCA(3).fit(saved_table()).transform_to("in.parquet", "out.parquet")
    given, found = (pd.read_parquet(name) for name in ("in.parquet", "out.parquet"))
    assert found.columns.tolist() == ["day", "kind", "note", "PC1", "PC2", "PC3"]
    pd.testing.assert_frame_equal(found[["day", "note"]], given[["day", "note"]])


def test_scanpy_takes_our_h5ad_as_it_is():
    data = annotated()
    parts = [save_cells(data[:15].copy(), "a.h5ad"), save_cells(data[15:].copy(), "b.zarr")]
    StreamingPCA(5).fit(parts).transform_to(parts, "scores.h5ad")
    found = sc.read_h5ad("scores.h5ad")
    assert found.X is None
    assert found.obs["kind"].tolist()[:2] == ["B", "T"]
    assert found.obs_names.tolist() == data.obs_names.tolist()
    assert found.var["length"].tolist() == list(range(12))
    sc.pp.neighbors(found, 5, use_rep="X_pca", method="gauss")
    assert found.obsp["distances"].shape == (40, 40)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_no_rows_batches_and_float16(suffix):
    pca = StreamingPCA(3).fit(X)
    for name, empty in {"cells": annotated()[:0], "grid": field(X[:0]), "none": iter([])}.items():
        pca.transform_to(empty, f"{name}{suffix}")
        assert opened(f"{name}{suffix}", "scores").shape == (0, 3)
    pca.inverse_transform_to(f"grid{suffix}", f"data{suffix}")
    assert opened(f"data{suffix}", "data").shape == (0, 12)
    pca.transform_to(iter(np.split(X, [0, 9])), f"batches{suffix}")
    np.testing.assert_allclose(opened(f"batches{suffix}", "scores"), pca.transform(X), atol=1e-5)
    if suffix == ".nc":
        with pytest.raises(OutputError, match="no float16"):
            pca.transform_to(X, "half.nc", dtype="float16")
    else:
        pca.transform_to(X, f"half{suffix}", dtype="float16")
        assert opened(f"half{suffix}", "scores").dtype == np.float16


@pytest.mark.parametrize("suffix", [one for one in SUFFIXES if one != ".npy"])
def test_hostile_names_stay_text(suffix):
    names = ["../up", "/", "", ".", "a b", "_index", "zarr.json", "scores", "component", "sample"]
    names += ["PC1", "<b>", "é" * 300, "名" * 300, "a\0b", "__x"]
    texts = [f"=cmd|<script>{at}" for at in range(len(X))]
    frame = table(X).assign(**dict.fromkeys(names, texts))
    pca = StreamingPCA(3).fit(frame)
    pca.transform_to(frame, f"scores{suffix}")
    assert os.listdir() == [f"scores{suffix}"]
    np.testing.assert_allclose(opened(f"scores{suffix}", "scores"), pca.transform(X), atol=1e-5)
    if suffix == ".h5ad":
        carried = anndata.read_h5ad("scores.h5ad").obs.to_dict("list")
    else:
        carried = labels(f"scores{suffix}")
    assert list(carried.values()) == [texts] * len(names)


@pytest.mark.parametrize("suffix", TREES)
@pytest.mark.parametrize("dims", [("../up", "a/b"), ("component", "data"), ("scores", "sample")])
def test_hostile_axis_names(dims, suffix):
    data = xr.DataArray(X, {dims[0]: np.arange(40) * 2, dims[1]: np.arange(12)}, dims)
    pca = StreamingPCA(None).fit(data)
    pca.transform_to(data, f"scores{suffix}")
    pca.inverse_transform_to(f"scores{suffix}", f"data{suffix}")
    assert sorted(os.listdir()) == [f"data{suffix}", f"scores{suffix}"]
    np.testing.assert_allclose(opened(f"data{suffix}", "data"), X, atol=1e-4)
    assert list(labels(f"data{suffix}").values()) == [list(range(0, 80, 2))]


def test_repeated_gene_names_make_a_readable_table():
    data = cells(X)
    data.var_names = ["a", "b"] * 6
    pca = StreamingPCA(3).fit(data)
    pca.inverse_transform_to(pca.transform(data), "data.parquet")
    assert pd.read_parquet("data.parquet").columns[:4].tolist() == ["a", "b", "a_1", "b_1"]


def test_hdf5_output_opens_in_xarray_too():
    StreamingPCA(3).fit(field(X)).transform_to(field(X), "scores.h5")
    found = xr.load_dataset("scores.h5", engine="netcdf4")
    np.testing.assert_array_equal(found.time, field(X).time)
    with h5py.File("scores.h5") as file:
        assert file["scores"].attrs["model_id"] == file.attrs["model_id"]


@pytest.mark.parametrize("suffix", [".zarr", ".nc", ".parquet"])
def test_labels_and_rows_stay_in_step_over_many_tasks(suffix):
    values = make_data(150_000, 12)
    data = xr.DataArray(
        values.reshape(300, 500, 12), {"y": range(300), "x": range(500)}, list("yxv")
    )
    source = open_source(data, sample_axes=("x", "y"))
    pca = StreamingPCA(None).fit(source)
    pca.transform_to(source, f"scores{suffix}")
    pca.inverse_transform_to(f"scores{suffix}", "data.zarr")
    xr.testing.assert_allclose(xr.load_dataset("data.zarr")["data"], data)


@pytest.mark.parametrize("suffix", [".h5", ".nc", ".h5ad"])
def test_null_and_binary_labels_become_text(suffix):
    frame = table(X).assign(obs_names=[b"a\0b", pd.NA] * 20)
    StreamingPCA(3).fit(frame).transform_to(frame, f"scores{suffix}")
    assert labels(f"scores{suffix}") == {"obs_names": ["a\ufffdb", ""] * 20}
