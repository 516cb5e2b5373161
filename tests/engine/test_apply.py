"""Applying a model: accuracy, labelled scores, and the same results by every way in."""

import os
from fractions import Fraction

import anndata
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from format_kit import labels
from support import make_data, read_h5

from streampca import StreamingPCA
from streampca.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore")
X = make_data(60, 5).astype(float)


def missed_by(found, centred, pca):
    """The worst error, in units of what the Scores promise allows."""
    norms = np.linalg.norm(centred, axis=1, keepdims=True)
    allowed = np.maximum(1e-4 * np.sqrt(pca.explained_variance_), 1e-6 * norms)
    return (np.abs(found - centred @ pca.components_.T) / allowed).max()


def test_long_float32_rows_keep_the_promise():
    """Equal terms round alike, so the error of one long sum grows with its length."""
    rng, columns = np.random.default_rng(0), np.arange(16_400)
    patterns = np.array([columns * 0 + 1, columns % 2 * 2 - 1])
    data = (rng.normal(size=(130, 2)) @ patterns).astype(np.float32)
    pca = StreamingPCA(2, solver="gram").fit(data[:20])
    for distance in np.linspace(8, 20, 8):
        data[[64, 129]] = distance  # Each is the odd row at the end of a task.
        assert missed_by(pca.transform(data), data - pca.mean_, pca) < 1


@pytest.mark.parametrize("rows", [1, 200])
def test_a_huge_offset_is_removed_exactly(rows):
    data = 1e13 + np.random.default_rng(0).normal(size=(200, 4)) * [3, 2, 1, 0.5]
    means = [sum(map(Fraction, column)) / len(data) for column in data.T]
    exact = [
        [Fraction(value) - mean for value, mean in zip(row, means, strict=True)] for row in data
    ]
    centred, pca = np.array(exact, float)[:rows], StreamingPCA(2).fit(data)
    assert missed_by(pca.transform(data[:rows]), centred, pca) < 1
    residuals = centred - centred @ pca.components_.T @ pca.components_
    np.testing.assert_allclose(pca.outlier_scores(data[:rows])[:, 1], (residuals**2).sum(1), 1e-6)


def saved(scores, path):
    scores.to_parquet(path) if path.endswith(".parquet") else scores.to_netcdf(path)
    return path


def on_axis(scores, numbers):
    return xr.DataArray(scores, {"component": numbers}, ("sample", "component"), name="scores")


LABELLED = {
    "frame": lambda z: pd.DataFrame(z[:, [2, 1]], columns=["PC3", "PC2"]),
    "parquet": lambda z: saved(pd.DataFrame(z[:, 1:], columns=["PC2", "PC3"]), "z.parquet"),
    "with a gap": lambda z: pd.DataFrame({"PC3": z[:, 2], "age": 1.5, "PC2": z[:, 1]}),
    "set_output": lambda z: pd.DataFrame(z[:, 1:], columns=["streamingpca1", "streamingpca2"]),
    "from zero": lambda z: pd.DataFrame(z * [0, 1, 1], columns=["PC0", "PC1", "PC2"]),
    "xarray": lambda z: on_axis(z[:, [2, 1]], [3, 2]),
    "netcdf": lambda z: saved(on_axis(z[:, 1:], [2, 3]), "z.nc"),
}


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("kind", LABELLED)
def test_inverse_takes_the_components_that_scores_name(kind, whiten):
    pca = StreamingPCA(3, whiten=whiten).fit(X)
    kept = pca.components_[1:]
    expected = X.mean(0) + (X - X.mean(0)) @ kept.T @ kept
    np.testing.assert_allclose(pca.inverse_transform(LABELLED[kind](pca.transform(X))), expected)


@pytest.mark.parametrize("suffix", [".nc", ".zarr", ".h5"])
def test_our_own_scores_with_a_component_taken_out(suffix):
    pca = StreamingPCA(3).fit(X)
    pca.transform_to(X, f"z{suffix}")
    scores = xr.load_dataset(f"z{suffix}", engine="zarr" if suffix == ".zarr" else "netcdf4")
    scores.isel(component=[0, 2]).drop_encoding().to_netcdf("some.nc")
    pca.inverse_transform_to("some.nc", "data.npy")
    np.testing.assert_allclose(
        np.load("data.npy"), pca.inverse_transform(pca.transform(X) * [1, 0, 1])
    )


@pytest.mark.parametrize("numbers", [[2, 4], [2, 2], [0, 2]])
def test_components_that_cannot_be_placed_are_refused(numbers):
    with pytest.raises(InputError, match="component"):
        StreamingPCA(3).fit(X).inverse_transform(on_axis(X[:, :2], numbers))


@pytest.mark.parametrize("method", ["transform", "outlier_scores", "score_samples"])
def test_every_way_in_gives_the_same_results(method):
    apply = getattr(StreamingPCA(3).fit(X), method)
    whole = apply(X)
    np.testing.assert_allclose(apply(X[:1]), whole[:1])
    np.testing.assert_allclose(apply(iter(np.split(X, [7, 50]))), whole)
    np.testing.assert_allclose(apply(da.from_array(X, (25, 5))).compute(), whole)


def test_a_stream_of_outliers_has_the_summary_of_an_array():
    pca = StreamingPCA(2).fit(X)
    whole = pca.outlier_scores_to(X, "whole.npy")
    stream = pca.outlier_scores_to(iter(np.split(X, [7])), "stream.npy")
    assert whole["retained"] == pytest.approx(pca.explained_variance_ratio_.sum())
    for name in ("retained", "mean_t2", "mean_q", "rows_dropped"):
        assert stream[name] == pytest.approx(whole[name])


def test_tasks_write_their_own_rows_and_leave_the_input_alone():
    data = make_data(70_001, 64).astype(np.float32) + 100
    before = data.copy()
    np.save("x.npy", data)
    pca = StreamingPCA(4, workers=3).fit(data)
    for given, out in ((data, "held.h5"), ("x.npy", "read.h5")):
        pca.transform_to(given, out)
        assert missed_by(read_h5(out, "scores"), before - before.mean(0, float), pca) < 1
    np.testing.assert_array_equal(data, before)


@pytest.mark.parametrize("suffix", [".h5", ".nc", ".zarr", ".parquet", ".h5ad"])
def test_repetitive_text_takes_little_room(suffix):
    names, data = ["a.npy", f"b-{'é' * 60}.npy"], make_data(20_000, 3)
    for name, half in zip(names, np.split(data, 2), strict=True):
        np.save(name, half)
    pca = StreamingPCA(2).fit(data)
    pca.transform_to(names, f"named{suffix}")
    pca.transform_to(data, f"bare{suffix}")

    def size(path):
        inside = [f"{folder}/{file}" for folder, _, files in os.walk(path) for file in files]
        return sum(map(os.path.getsize, inside or [path]))

    assert size(f"named{suffix}") - size(f"bare{suffix}") < 3 * len(data)
    expected = np.repeat(names, 10_000).tolist()
    if suffix != ".h5ad":
        assert labels(f"named{suffix}")["file"] == expected
    if suffix == ".h5ad":
        found = anndata.read_h5ad("named.h5ad").obs
    elif suffix == ".parquet":
        found = pd.read_parquet("named.parquet")
    else:
        found = xr.load_dataset(f"named{suffix}", engine="zarr" if suffix == ".zarr" else "netcdf4")
    assert found["file"].values.tolist() == expected


def test_the_hooks_that_scikit_learn_and_notebooks_call():
    pca = StreamingPCA(2)
    assert "StreamingPCA" in pca._repr_mimebundle_()["text/html"]
    assert "2 components retain" in pca.fit(X)._repr_mimebundle_()["text/html"]
    assert pca.get_feature_names_out().tolist() == ["streamingpca0", "streamingpca1"]
