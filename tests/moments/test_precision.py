"""Float32 products: used where they are safe, and never trusted beyond that."""

import os

import numpy as np
import pytest
from oracle import score_error
from scipy.linalg import hadamard
from support import assert_exact, make_data, write_h5

from streampca import PrecisionError, StreamingPCA, load
from streampca.moments.accumulator import Method
from streampca.moments.buffer import Rows
from streampca.moments.kernel.shape import vector_bytes
from streampca.moments.rounding import column_errors, rounding_error
from streampca.moments.summariser import Summariser


@pytest.fixture(scope="module")
def large():
    return make_data(140_000, 64, decay=0.85, offset=100, dtype=np.float32)


def test_used_for_a_few_components_of_large_data(large):
    pca = StreamingPCA(4).fit(large)
    assert (pca.summary_["precision"], pca.summary_["passes"]) == ("float32", 1)
    assert_exact(pca, large)
    assert score_error(pca.transform(large), large, pca) <= 1


def test_used_for_the_default_share(large):
    pca = StreamingPCA().fit(large)
    assert (pca.summary_["precision"], pca.summary_["passes"]) == ("float32", 1)
    assert_exact(pca, large)


def test_a_larger_k_reads_an_array_again(large):
    pca = StreamingPCA(4).fit(X := large.copy())
    more = pca.with_components(64)
    assert (more.summary_["precision"], more.summary_["rows_read_again"]) == ("float64", len(X))
    assert_exact(more, X)
    X[5, 5] += 1000
    with pytest.raises(PrecisionError, match="gone or have changed"):
        pca.with_components(64)
    del X
    with pytest.raises(PrecisionError, match='precision="float64"'):
        pca.with_components(64)


def test_a_larger_k_reads_the_files_again(cli, large):
    more = make_data(100, 64, seed=1)
    assert cli.json("fit", write_h5("a.h5", large), "-o", "m.h5", "-k", 4)["precision"] == "float32"
    os.rename("a.h5", "moved.h5")
    with pytest.raises(PrecisionError, match=r"gone or have changed: .*a\.h5.* run update"):
        load("m.h5").with_components(64)
    summary = cli.json("update", "m.h5", "moved.h5", write_h5("b.h5", more), "-k", 64)
    assert (summary["precision"], summary["rows_read_again"]) == ("float64", len(large) + 100)
    assert_exact(load("m.h5"), np.vstack([large, more]))


def test_a_changed_file_is_not_read_again(large):
    pca = StreamingPCA(4).fit(write_h5("a.h5", large))
    write_h5("a.h5", np.vstack([large[:-1], large[:1]]))
    with pytest.raises(PrecisionError, match="gone or have changed"):
        pca.with_components(64)


@pytest.mark.parametrize(
    "fit",
    [
        lambda X: StreamingPCA(4, precision="float64").fit(X),
        lambda X: StreamingPCA(60).fit(X),
        lambda X: StreamingPCA(4).partial_fit(X),
        lambda X: StreamingPCA(4).fit(iter([X])),
        lambda X: StreamingPCA(4).fit(X.astype(np.float64)),
    ],
    ids=["asked", "small components", "partial_fit", "iterator", "float64 data"],
)
def test_not_used(large, fit):
    pca = fit(large)
    assert (pca.summary_["precision"], pca.summary_["passes"]) == ("float64", 1)
    assert_exact(pca.with_components(None), large)


def _one_direction_takes_over(X):
    X[80_000:] += 3000 * np.random.default_rng(1).standard_normal((60_000, 1), np.float32)


def _outlier(X):
    X[70_001] = 1e7


def _overflow(X):
    X[80_000:] *= np.float32(1e25)


def _underflow(X):
    X[20_000:] = (X[20_000:] - 100) * np.float32(1e-25)


@pytest.mark.parametrize("change", [_one_direction_takes_over, _outlier, _overflow, _underflow])
def test_data_that_changes_after_the_first_look(large, change):
    change(X := large.copy())
    pca = StreamingPCA(4).fit(X)
    assert_exact(pca, X)
    assert score_error(pca.transform(X), X, pca) <= 1


def test_a_repeated_pass_is_counted(large):
    _one_direction_takes_over(X := large.copy())
    summary = StreamingPCA(4).fit(X).summary_
    assert (summary["precision"], summary["passes"], summary["rows_read"]) == ("float64", 2, len(X))


def test_bytes_multiply_exactly():
    X = np.random.default_rng(0).choice(np.array([0, 255], np.uint8), (70_000, 130), p=[0.9, 0.1])
    X[:, 1] = X[:, 0]
    assert_exact(StreamingPCA(None).fit(X), X)


@pytest.mark.parametrize("k", [4, None])
def test_same_bytes_for_any_number_of_workers(large, k):
    fits = [StreamingPCA(k, workers=workers).fit(large) for workers in (1, 2, 5)]
    assert len({(pca.components_.tobytes(), pca.transform(large).tobytes()) for pca in fits}) == 1


@pytest.mark.parametrize("compiled", [False, True][: 1 + bool(vector_bytes())])
@pytest.mark.parametrize("width", [4, 64])
@pytest.mark.parametrize("kind", ["rare", "periodic", "runs", "counts", "tenths", "equal"])
def test_the_estimate_covers_values_whose_rounding_recurs(kind, width, compiled):
    random, step = np.random.default_rng(0), 2**18 // width
    rows = 12 * step + 13
    X = {
        "rare": lambda: random.random((rows, width)) < np.logspace(-1, -2.5, width),
        "periodic": lambda: np.resize(random.standard_normal((448, width)), (rows, width)),
        "runs": lambda: random.standard_normal((rows // 300 + 1, width)).repeat(300, 0)[:rows],
        "counts": lambda: np.log1p(random.poisson(np.logspace(-1, 1, width), (rows, width))),
        "tenths": lambda: 1000 + random.integers(3, size=(rows, width)) / 10,
        "equal": lambda: np.resize(
            hadamard(128)[:, 1 : width + 1] @ (np.eye(width) + 1), (rows, width)
        ),
    }[kind]().astype(np.float32)
    summariser = Summariser(width, Method("error", rounded=True, compiled=compiled), step)
    for start in range(0, rows, step):
        summariser.add(Rows(X[start : start + step], None, start))
    found = summariser.result()
    values, vectors = np.linalg.eigh(found.scatter, "L")
    values, vectors = values[::-1], vectors.T[::-1]
    true = np.linalg.svd(X - X.mean(0, np.float64), compute_uv=False) ** 2
    errors = column_errors(found.rounding, found.bias)
    bound = rounding_error(values, vectors, errors, found.squares, np.ones(width), False)
    assert found.rounding.any()
    assert (np.abs(values - true) <= bound).all()


def _whitening_error(X):
    scores = StreamingPCA(X.shape[1], whiten=True).fit_transform(X).astype(np.float64)
    return np.abs(scores[:, scores.any(0)].var(0, ddof=1) - 1).max()


def test_whitening_divides_by_no_variance_that_rounding_has_blurred():
    for seed in range(40):
        random = np.random.default_rng(seed)
        axes = np.linalg.qr(random.standard_normal((4, 4))).Q
        X = random.standard_normal((2000, 4)) * [1, 0.5, 6e-6, 1.1e-6] @ axes
        assert _whitening_error(X) < 1e-4


def test_whitening_asks_more_of_float32():
    X = np.random.default_rng(0).standard_normal((500_000, 20), np.float32)
    X[:, 3:] = 0
    X[:, 1] *= 3e-4
    X[:, 2] = X[:, 1] + 8e-6 * X[:, 2]
    assert StreamingPCA(3).fit(X).summary_["precision"] == "float32"
    assert StreamingPCA(3, whiten=True).fit(X).summary_["precision"] == "float64"
    assert _whitening_error(X) < 1e-4
