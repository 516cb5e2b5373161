"""The Exact promise, under generated splits and with every option, for every solver."""

from functools import reduce

import h5py
import numpy as np
import pandas as pd
import pytest
from campaign import LARGE_EVERY, check, draw, truth_of
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from oracle import score_error
from scipy import sparse
from support import assert_exact, make_data, write_h5

from streampca import InputError, SettingsError, StreamingPCA
from streampca.engine.execute import cuts

SOLVERS = ["covariance", "gram", "iterative"]


@pytest.mark.parametrize("seed", range(10 * LARGE_EVERY))
def test_a_slice_of_the_campaign(seed):
    case = draw(seed)
    assert max(check(case, *truth_of(case))[1].values()) <= 1, str(case)


@given(
    seed=st.integers(0, 2**16),
    offset=st.sampled_from([0, 1e3, 1e8, 1e12]),
    decay=st.sampled_from([1, 0.5, 0.02]),
    dtype=st.sampled_from(["f8", "f4", "i8"]),
    cuts=st.lists(st.integers(0, 120), max_size=6),
    weighted=st.booleans(),
    gaps=st.booleans(),
)
def test_the_merge_law(seed, offset, decay, dtype, cuts, weighted, gaps):
    """However the rows are split, and in whatever order the parts are joined."""
    random = np.random.default_rng(seed)
    X = make_data(120, 5, seed, decay, min(offset, 1e5) if dtype == "f4" else offset, dtype)
    if gaps and dtype != "i8":
        X[:, 1:][random.random((120, 4)) < 0.3] = np.nan
    weights = random.integers(0, 4, 120) * 1.0 if weighted else np.ones(120)
    splits = np.split(np.arange(120), sorted(cuts))
    random.shuffle(splits)
    parts, batches = [], StreamingPCA(None, missing="mean")
    for rows in splits:
        parts.append(StreamingPCA(None, missing="mean").partial_fit(X[rows], None, weights[rows]))
        batches.partial_fit(X[rows], sample_weight=weights[rows])
    for pca in (batches, reduce(StreamingPCA.merge, parts), parts[0].merge(*parts[1:])):
        assert_exact(pca, X, sample_weight=weights)


def preprocessed(X, steps):
    for step in steps:
        sizes = {"total=100": np.nansum(X, 1) / 100, "l2": np.sqrt(np.nansum(X**2, 1))}.get(step)
        X = getattr(np, step)(X) if sizes is None else X / np.where(sizes, sizes, 1)[:, None]
    return X


@given(
    seed=st.integers(0, 2**16),
    form=st.sampled_from([np.asarray, sparse.csr_array]),
    scale=st.booleans(),
    missing=st.sampled_from(["error", "drop", "mean"]),
    steps=st.sampled_from([(), ("total=100", "log1p"), ("sqrt", "l2")]),
    extras=st.sets(st.sampled_from(["rows", "features", "columns", "mask"])),
)
def test_the_solvers_agree_under_every_option(seed, form, scale, missing, steps, extras):
    random = np.random.default_rng(seed)
    X = random.poisson(random.gamma(0.3, 1, (90, 3)) @ random.gamma(0.5, 1, (3, 70))) * 1.0
    if missing != "error":
        X[random.random(X.shape) < 0.004] = np.nan
    if "mask" in extras:
        X[:, 3] = X[[0, 40]] = np.nan
    weights = random.integers(0, 4, 90) * 1.0 if "rows" in extras else None
    factors = random.uniform(0.5, 2, 70) if "features" in extras else None
    chosen = random.random(70) < 0.8 if "columns" in extras else np.ones(70, bool)

    rows, weighed = preprocessed(X, steps), np.ones(90, bool) if weights is None else weights > 0
    used = chosen & ~np.isnan(rows).all(0)
    gaps = np.isnan(rows[:, used])
    scored = ~(gaps.any(1) if missing == "drop" else gaps.all(1))
    rows, counted = np.where(used, rows, 0), scored & weighed
    options = {"scale": scale, "feature_weight": factors}
    for solver in SOLVERS:
        pca = StreamingPCA(
            4, solver=solver, missing=missing, preprocess=steps, columns=chosen, **options
        )
        scores = pca.fit_transform(form(X), sample_weight=weights)
        own = None if weights is None else weights[counted]
        assert_exact(pca, rows[counted], sample_weight=own, **options)
        assert (pca.summary_["solver"], pca.n_samples_seen_) == (solver, counted.sum())
        assert not pca.components_[:, ~used].any()
        assert np.isnan(scores[~scored]).all()
        assert score_error(scores[scored], rows[scored], pca) <= 1


@pytest.mark.parametrize("solver", SOLVERS)
def test_weights_are_frequencies(solver):
    X, counts = make_data(40), np.arange(40) % 4
    weighted = StreamingPCA(3, solver=solver, scale=True).fit(X, sample_weight=counts)
    assert_exact(weighted, X.repeat(counts, 0), scale=True)


@pytest.mark.parametrize("wrong", [-1, np.nan, np.inf])
def test_bad_weights(wrong):
    with pytest.raises(InputError, match="row 2 has the sample weight"):
        StreamingPCA().fit(make_data(4), sample_weight=[1, 1, wrong, 1])


@pytest.mark.parametrize("unit", [1e-15, 1e-140, 1e140])
@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("solver", SOLVERS)
def test_no_absolute_threshold(unit, scale, solver):
    X = make_data(60, 40)
    pca = StreamingPCA(3, scale=scale, whiten=True, solver=solver).fit(X * unit)
    plain = StreamingPCA(3, scale=scale, whiten=True).fit(X)
    assert_allclose(pca.transform(X * unit), plain.transform(X), atol=1e-3)


@pytest.mark.parametrize("unit", [1e-170, 1e170])
@pytest.mark.parametrize("solver", SOLVERS)
def test_squares_outside_float64_are_refused(unit, solver):
    with pytest.raises(InputError, match="Rescale"):
        StreamingPCA(2, solver=solver).fit(make_data() * unit)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("missing", ["error", "drop", "mean"])
def test_infinity_is_always_an_error(solver, missing):
    X = make_data()
    X[150, 4] = -np.inf
    with pytest.raises(InputError, match=r"x\.h5:X: row 150, column 4 holds infinity"):
        StreamingPCA(2, solver=solver, missing=missing).fit(write_h5("x.h5", X))


def test_a_column_that_starts_late():
    X = make_data(600_000, 3)
    X[:400_000, 1] = np.nan
    with pytest.raises(InputError, match=r"row [0-3]\d*, column 1 is missing"):
        StreamingPCA().fit(X)
    dropped = StreamingPCA(None, missing="drop").fit(X)
    assert_exact(dropped, X[400_000:])
    assert dropped.summary_["rows_dropped"] == 400_000
    assert_exact(StreamingPCA(None, missing="mean").fit(X), X)


def test_columns_by_name_index_and_mask():
    frame = pd.DataFrame(make_data(), columns=list("abcdef"))
    fits = [
        StreamingPCA(2, columns=columns).fit(frame)
        for columns in (["e", "a", "c"], [0, 2, -2], [True, False] * 3)
    ]
    for pca in fits:
        assert_exact(pca, frame * [1, 0, 1, 0, 1, 0])
        assert_array_equal(pca.transform(frame[list("eca")]), fits[0].transform(frame))
    with pytest.raises(SettingsError, match="'z'"):
        StreamingPCA(columns=["a", "z"]).fit(frame)
    with pytest.raises(InputError, match="'c'"):
        fits[0].transform(frame[["a", "e"]])


def test_inverse_undoes_what_it_can():
    X = np.abs(make_data())
    pca = StreamingPCA(None, preprocess=("sqrt", "log1p")).fit(X)
    assert_allclose(pca.inverse_transform(pca.transform(X)), X, atol=1e-10)
    pca = StreamingPCA(None, preprocess=("total=10", "log1p")).fit(X)
    with pytest.warns(UserWarning, match="cannot be undone"):
        assert_allclose(pca.inverse_transform(pca.transform(X)).sum(1), 10)


def test_signs_break_ties_by_position():
    X = np.outer(np.arange(10), [-1, 1 + 1e-8, 0.5])
    assert StreamingPCA(1).fit(X).components_[0, 0] > 0


@pytest.mark.parametrize("missing", ["drop", "mean"])
def test_small_batches_with_gaps_wait_and_still_count_rightly(missing):
    X = make_data(600, 5)
    X[np.random.default_rng(0).random(X.shape) < 0.05] = np.nan
    X[:10], X[77] = make_data(10, 5), np.nan
    pca = StreamingPCA(3, missing=missing)
    for stop in range(10, 601, 10):
        pca.partial_fit(X[stop - 10 : stop])
        gaps = np.isnan(X[:stop])
        assert pca.n_samples_seen_ == (~(gaps.any(1) if missing == "drop" else gaps.all(1))).sum()
    whole = StreamingPCA(3, missing=missing).fit(X)
    assert_allclose(pca.explained_variance_, whole.explained_variance_, rtol=1e-10)


def test_rows_stored_in_one_band_are_read_once(tmp_path, monkeypatch):
    monkeypatch.setattr(cuts, "_LEAST_TASK", 2000)
    X, path = make_data(9000, 12), tmp_path / "x.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("X", data=X, chunks=(9000, 1))
    weights = np.random.default_rng(0).integers(0, 3, len(X))
    one, two = (StreamingPCA(4, workers=n).fit(path, sample_weight=weights) for n in (1, 2))
    assert_exact(one, X, sample_weight=weights)
    assert one.summary_["passes"] == 1
    assert one.components_.tobytes() == two.components_.tobytes()
    assert_exact(one, np.repeat(X, weights, 0))
    assert StreamingPCA(4).update(path).update(path).n_samples_seen_ == len(X)
