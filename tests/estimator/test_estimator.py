import pickle
import subprocess
import sys

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import score_error
from scipy import sparse
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator
from support import assert_exact, make_data, read_h5, write_h5

from streampca import InputError, ModelError, SettingsError, StreamingPCA, load, open_source

X = make_data()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("options", [{}, {"scale": True, "whiten": True, "missing": "mean"}])
def test_scikit_learn_checks(options):
    results = check_estimator(StreamingPCA(**options), on_fail=None)
    assert not [
        (one["check_name"], one["exception"]) for one in results if one["status"] == "failed"
    ]


@pytest.mark.parametrize("k", [1, 3, 6, 0.9, "mle"])
def test_agrees_with_scikit_learn(k):
    noisy = make_data(decay=0.3) + np.random.default_rng(1).standard_normal((200, 6))
    ours, theirs = StreamingPCA(k).fit(noisy), PCA(k, svd_solver="full").fit(noisy)
    for name in (
        "components_",
        "explained_variance_",
        "singular_values_",
        "mean_",
        "noise_variance_",
    ):
        assert_allclose(getattr(ours, name), getattr(theirs, name), 1e-9, 1e-12)
    for name in ("transform", "score_samples", "score"):
        assert_allclose(getattr(ours, name)(X), getattr(theirs, name)(X), 1e-9, 1e-10)
    assert_allclose(ours.get_covariance(), theirs.get_covariance())
    assert_allclose(ours.var_, noisy.var(0, ddof=1))


@pytest.mark.parametrize("seed", range(5))
def test_mle_agrees_with_scikit_learn(seed):
    random = np.random.default_rng(seed)
    data = random.standard_normal((150, 2 + seed)) @ random.standard_normal((2 + seed, 20))
    data += random.standard_normal(data.shape)
    assert StreamingPCA("mle").fit(data).n_components_ == PCA("mle").fit(data).n_components_


def test_in_a_pipeline_and_a_search():
    pipeline = make_pipeline(StreamingPCA(), LogisticRegression())
    search = GridSearchCV(pipeline, {"streamingpca__n_components": [1, 5]}, cv=2)
    assert search.fit(X, X[:, 0] > 3).best_params_ == {"streamingpca__n_components": 5}


@pytest.mark.parametrize("lazy", [False, True])
def test_pandas_output(lazy):
    frame = pd.DataFrame(X, columns=list("abcdef"), index=range(100, 300))
    pca = StreamingPCA(2).set_output(transform="pandas").fit(frame)
    scores = pca.transform(da.from_array(X, 50) if lazy else frame[list("fedcba")])
    assert list(scores.columns) == ["streamingpca0", "streamingpca1"]
    assert list(pca.feature_names_in_) == list("abcdef")
    assert scores.index[0] == (0 if lazy else 100)
    assert score_error(scores.to_numpy(), X, pca) <= 1
    assert isinstance(clone(pca).fit_transform(X), pd.DataFrame)


def test_dask_input_stays_lazy():
    pca, calls = StreamingPCA(3).fit(da.from_array(X, (30, 4))), []
    lazy = da.from_array(X, (30, 4)).map_blocks(lambda b: calls.append(1) or b, meta=X[:0])
    scores = pca.transform(lazy)
    assert (isinstance(scores, da.Array), calls) == (True, [])
    assert_allclose(scores.compute(), pca.transform(X))
    assert_allclose(
        pca.inverse_transform(scores).compute(), pca.inverse_transform(pca.transform(X))
    )


@pytest.mark.parametrize(
    ("dtype", "expected"), [("f4", "f4"), ("f2", "f4"), ("u1", "f4"), ("i4", "f8"), ("f8", "f8")]
)
def test_score_types(dtype, expected):
    data = (X + 50).astype(dtype)
    pca = StreamingPCA(3).fit(data)
    assert pca.transform(data).dtype == expected
    assert pca.components_.dtype == np.float64
    assert score_error(pca.transform(data), data, pca) <= 1


def test_iterators():
    pca = StreamingPCA(3).fit(iter(np.split(X, [0, 1, 50, 51])))
    assert_exact(pca, X)
    assert_allclose(pca.transform(iter(np.split(X, 4))), pca.transform(X))
    assert pca.transform(iter([])).shape == (0, 3)
    assert pca.summary_["rows_read"] == 200
    pca.transform_to(iter(np.split(X, 4)), "scores.h5")
    assert_allclose(read_h5("scores.h5", "scores"), pca.transform(X))
    batches = iter([X])
    with pytest.raises(InputError, match="iterator"):
        pca.fit_transform(batches)
    assert next(batches) is X


def test_a_bad_batch_is_named_by_its_place_in_the_stream():
    bad = X.copy()
    bad[120, 2] = np.inf
    with pytest.raises(InputError, match=r"batch 2.*row 20, column 2"):
        StreamingPCA().fit(iter(np.split(bad, 4)))


def test_many_single_rows_stay_exact():
    data, pca = make_data(5000, 3, offset=1e11), StreamingPCA(None)
    for row in data:
        pca.partial_fit(row[np.newaxis])
    assert pca.n_samples_seen_ == 5000
    assert_exact(pca, data)


def test_results_asked_for_midway_change_nothing():
    quiet, curious = StreamingPCA(2), StreamingPCA(2)
    for batch in np.split(X, 10):
        quiet.partial_fit(batch)
        assert curious.partial_fit(batch).components_.shape == (2, 6)
    assert_array_equal(quiet.components_, curious.components_)


def test_one_row_can_wait_in_a_file():
    StreamingPCA(2).partial_fit(X[:1]).save("part.h5")
    pca = load("part.h5")
    assert_array_equal(pca.mean_, X[0])
    assert_exact(pca.partial_fit(X[1:]), X)


@pytest.mark.parametrize(
    "bad", [np.full((2, 6), np.inf), np.ones((2, 5)), X[:2] * [1, 1, np.nan, 1, 1, 1]]
)
def test_a_refused_batch_changes_nothing(bad):
    pca = StreamingPCA(3).partial_fit(X[:100])
    with pytest.raises(InputError):
        pca.partial_fit(iter([X[100:], bad]))
    assert_exact(pca.partial_fit(X[100:]), X)


def test_changed_settings_are_refused():
    with pytest.raises(SettingsError, match="scale"):
        StreamingPCA().fit(X).set_params(scale=True).partial_fit(X)
    with pytest.raises(SettingsError, match="scale"):
        StreamingPCA().fit(X).merge(StreamingPCA(scale=True).fit(X))


def test_merge_leaves_its_parts_as_they_were():
    parts = [StreamingPCA(3).fit(part) for part in np.split(X, 4)]
    assert_exact(parts[0].merge(*parts[1:]), X)
    for pca, part in zip(parts, np.split(X, 4), strict=True):
        assert_exact(pca.with_components(6), part)


def test_another_k_needs_no_data(tmp_path):
    StreamingPCA(2).fit(write_h5("x.h5", X)).save("model.h5")
    (tmp_path / "x.h5").unlink()
    pca = load("model.h5")
    for k, expected in [(1, 1), (5, 5), (None, 6), (0.9, 4)]:
        other = pca.with_components(k)
        assert (other.n_components, other.n_components_) == (k, expected)
        assert_exact(other, X)
    assert pca.n_components_ == 2


def test_pickle_outlives_the_model_file(tmp_path):
    wide = make_data(30, 1100)
    StreamingPCA(2).fit(wide[:20]).save("model.h5")
    pickled, stale = pickle.dumps(load("model.h5")), load("model.h5")
    StreamingPCA(2).fit(wide).save("model.h5", overwrite=True)
    assert_exact(pickle.loads(pickled).update(wide[20:]), wide)
    with pytest.raises(ModelError, match="changed since"):
        stale.update(wide[20:])


def test_sources_pickle_and_slice():
    source = pickle.loads(pickle.dumps(open_source(write_h5("x.h5", X), rows=slice(50, 150))))
    assert_exact(StreamingPCA(3).fit(source), X[50:150])


def test_outlier_scores_of_sparse_rows():
    pca = StreamingPCA(2, scale=True).fit(X)
    scores = pca.transform(X)
    residuals = (X - pca.inverse_transform(scores)) / pca.scale_
    expected = np.c_[(scores**2 / pca.explained_variance_).sum(1), (residuals**2).sum(1)]
    for form in (np.asarray, sparse.csr_array):
        assert_allclose(pca.outlier_scores(form(X)), expected)


def test_unfitted():
    with pytest.raises(NotFittedError):
        StreamingPCA().transform(X)
    assert not hasattr(StreamingPCA(), "components_")


def test_notebook_display_keeps_names_as_text():
    assert "StreamingPCA" in StreamingPCA()._repr_mimebundle_()["text/html"]
    assert "1 rows" in StreamingPCA().partial_fit(X[:1])._repr_html_()
    pca = StreamingPCA(2).fit(pd.DataFrame(X[:, :2], columns=["<script>", "b"]))
    page = pca._repr_mimebundle_()["text/html"]
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


def test_importing_and_fitting_change_no_global_state():
    script = """
import logging, os, signal, warnings, dask, numpy, sklearn.base, h5py, scipy.linalg, threadpoolctl
def snapshot():
    threads = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
    return repr((dict(os.environ), warnings.filters, numpy.geterr(), dask.config.config, threads,
        logging.root.handlers, signal.getsignal(signal.SIGTERM), numpy.random.get_state()[1].sum()))
before = snapshot()
import streampca
streampca.StreamingPCA(2).fit_transform(numpy.eye(5))
assert snapshot() == before
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_few_rows_score_as_they_do_among_many(dtype):
    X = make_data(200, 6).astype(dtype)
    pca = StreamingPCA(3, scale=True, whiten=True).fit(X)
    assert pca.transform(X[:1]).dtype == dtype
    assert_allclose(pca.transform(X[:3]), pca.transform(X)[:3], atol=1e-4)
    X[1, 4] = np.nan
    with pytest.raises(InputError, match="row 1, column 4"):
        pca.transform(X[:3])
