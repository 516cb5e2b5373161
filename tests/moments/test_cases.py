"""Small inputs of the kinds that break PCA tools."""

import os
from dataclasses import replace
from itertools import product

import h5py
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.linalg import hadamard
from sklearn.decomposition import PCA
from support import B, assert_exact, write_h5

from streampca import InputError, StreamingPCA, StreamPCAError, open_source
from streampca.moments.accumulator import Method
from streampca.moments.buffer import Rows
from streampca.moments.moments import merge
from streampca.moments.summariser import Summariser

VARIANCES = np.array([72, 32, 8]) / 7
nan = np.nan


def fit(X, k=None, **options):
    return StreamingPCA(k, **options).fit(X)


def variances(X, k=None, **options):
    return fit(X, k, **options).explained_variance_


def test_identity_far_from_zero():
    pca = fit((np.eye(2) + 10_000).astype(np.float32))
    assert_allclose(pca.explained_variance_, [1, 0], atol=1e-13)
    assert_allclose(pca.components_[0], np.array([1, -1]) / np.sqrt(2))


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_large_offset(form):
    assert_allclose(
        variances(form(np.tile(B, (128, 1)) + 1e9)), [9.008798, 4.003910, 1.000978], 1e-6
    )


@pytest.mark.parametrize("kind", ["binary", "counts"])
def test_rounding_errors_that_repeat(kind):
    random, shape = np.random.default_rng(0), (1_000_000, 10)
    X = random.random(shape) < 0.3 if kind == "binary" else random.poisson(2, shape)
    assert_exact(fit(X := X.astype(np.float32), 8), X)


def test_sorted_rows_at_a_huge_offset():
    X = np.sort(np.random.default_rng(0).standard_normal((100_000, 3)), 0) + 1e12
    assert_exact(fit(X), X)


def test_bytes():
    assert_allclose(variances((128 + 40 * B).astype(np.uint8)), [16457.14, 7314.29, 1828.57], 1e-6)


def test_counts_do_not_overflow():
    def summary(X):
        summariser = Summariser(3, Method("error"), 8)
        summariser.add(Rows(X, np.full(8, 5e8), 0))
        return replace(summariser.result(), rows=4 * 10**9)

    both = merge(summary(B), summary(B + np.array([2, 0, 0])), "error")
    assert both.rows == both.weight == 8 * 10**9
    assert_allclose(both.squares / both.weight, [10, 4, 1])


def test_whitening_past_the_rank():
    pca = fit(np.c_[B, B[:, 0] + B[:, 1]], whiten=True)
    assert_allclose(pca.explained_variance_, [23.78314, 5.931143, 1.142857, 0], 1e-6, 1e-12)
    assert not pca.transform(np.random.default_rng(0).random((5, 4)))[:, -1].any()


def test_constant_column_scaled():
    pca = fit(np.c_[np.tile(B, (125, 1)), np.full(1000, 0.1)], scale=True)
    assert_allclose(pca.explained_variance_, [1, 1, 1, 0], atol=1e-12)
    assert pca.summary_["constant_columns"] == [3]
    assert np.isfinite(pca.transform(np.ones((1, 4)))).all()


@pytest.mark.parametrize(
    ("whiten", "scale", "weight"), list(product([False, True], [False, True], [None, [1, 2, 0.5]]))
)
def test_inverse_returns_the_input(whiten, scale, weight):
    pca = fit(B + 5, whiten=whiten, scale=scale, feature_weight=weight)
    assert_allclose(pca.inverse_transform(pca.transform(B + 5)), B + 5)


def test_shares_are_of_the_total():
    assert_allclose(fit(B, 2).explained_variance_ratio_, [9 / 14, 4 / 14])


def test_fractions():
    shares = [0.6, 9 / 14, 0.9, 0.95, 1 - 1e-16]
    assert [fit(B, share).n_components_ for share in shares] == [1, 1, 2, 3, 3]


def test_empty_and_single_row_batches():
    pca = StreamingPCA(None)
    for batch in [[[-1, -1], [-2, -1], [-3, -2], [1, 1], [2, 1]], np.empty((0, 2)), [[3, 2]]]:
        pca.partial_fit(batch)
    assert_allclose(pca.explained_variance_, [7.939543, 0.060457], 1e-5)


@pytest.mark.parametrize("chunks", [(8, 1), (3, 2), (1, 3), (3, 1, 2)])
def test_chunkings(chunks):
    X = B[:, ::-1].reshape(8, *[1] * (len(chunks) - 2), 3)
    zarr.create_array("x.zarr", data=X, chunks=chunks)
    for path in ("x.zarr", write_h5("x.h5", X, chunks=chunks, compression="gzip")):
        assert_allclose(variances(path), VARIANCES)


def test_merging_parts_whose_means_differ():
    first, second = fit([[0, 0], [0, 2]]), fit([[10, 0], [10, 2]])
    for both in (first.merge(second), second.merge(first)):
        assert_allclose(both.explained_variance_, [100 / 3, 4 / 3])
        assert_allclose(both.components_, np.eye(2), atol=1e-15)


def test_very_wide():
    X = np.zeros((8, 200_000))
    X[:, [5, 100_000, 199_999]] = B
    assert_allclose(variances(X, memory="400MB"), [*VARIANCES, 0, 0, 0, 0, 0], atol=1e-12)


def test_absent_chunk_is_reported():
    zarr.create_array("x.zarr", data=B + 10, chunks=(2, 3))
    os.remove("x.zarr/c/1/0")
    with pytest.raises(InputError, match="never written, in rows 2 to 3"):
        fit("x.zarr")
    assert open_source("x.zarr", unwritten="fill").first.absent_chunks == 1


def test_sparse_scaled_in_one_pass():
    pca = fit(sparse.csr_array(B + np.array([3, 2, 1])), scale=True)
    assert_allclose(pca.explained_variance_, [1, 1, 1])
    assert pca.summary_["passes"] == 1


@pytest.mark.parametrize("solver", ["covariance", "gram", "iterative"])
def test_scattered_gaps(solver):
    X = [[1, 1, nan], [-1, -1, nan], [nan, 1, 1], [nan, -1, -1], [1, nan, -1], [-1, nan, 1]]
    with pytest.raises(InputError, match="row 0, column 2"):
        fit(X, solver=solver)
    assert_allclose(variances(X, missing="mean", solver=solver), [1.2, 1.2, 0], atol=1e-13)
    with pytest.raises(InputError, match="no rows are left"):
        fit(X, missing="drop", solver=solver)


def test_outlier_scores():
    assert_allclose(fit(B, 2).outlier_scores(B), [[1.75, 1]] * 8)
    assert_allclose(fit(B, 2).outlier_scores([[0, 0, 10]]), [[0, 100]], atol=1e-12)


def test_stored_arrays_reproduce_the_scores():
    pca = fit(B + 5, scale=True, feature_weight=[3, 2, 1])
    pca.save("model.h5")
    with h5py.File("model.h5") as file:
        scores = ((B + 5 - file["mean"]) / file["scale"]) @ file["components"][...].T
    assert_allclose(scores, pca.transform(B + 5), atol=1e-14)


@pytest.mark.parametrize(
    ("X", "k", "message"),
    [
        (B[:1], None, "only one row"),
        (np.full((5, 3), 0.1), None, "rows are equal"),
        (B, 0, "n_components is 0"),
        (B, True, "n_components is True"),
        (B, 4, "at most 3 components"),
    ],
)
def test_clear_errors(X, k, message):
    with pytest.raises(StreamPCAError, match=message) as caught:
        fit(X, k)
    assert isinstance(caught.value, ValueError)


def test_mle_on_equal_variances():
    """Exact ties leave the evidence without a maximum, so only near ties decide a count."""
    noise = hadamard(64)[:, 1:9] * 1.0
    pca = fit(noise, "mle")
    assert pca.n_components_ < 8
    assert_allclose([*pca.explained_variance_, pca.noise_variance_], 64 / 63)
    nearly = noise * np.linspace(1, 1.05, 8)
    assert fit(nearly, "mle").n_components_ == PCA("mle").fit(nearly).n_components_
