"""What every pass and every way of adding rows must do alike."""

from collections import Counter

import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support import assert_exact, make_data

from streampca import InputError, SettingsError, StreamingPCA
from streampca.engine.execute import cuts, passes

X = make_data(4800, 6)


@pytest.fixture
def computed(monkeypatch):
    """A Dask array of X in 24 blocks and as many tasks, and how often each block is computed."""
    monkeypatch.setattr(cuts, "_LEAST_TASK", 400)
    counts = Counter()

    def counting(block, block_id=None):
        counts[block_id] += 1
        return block

    return da.from_array(X, (200, 6)).map_blocks(counting, meta=X[:0]), counts


def test_a_shared_mean_is_computed_once(computed):
    lazy, counts = computed
    assert_exact(StreamingPCA(3).fit(lazy - lazy.mean(0)), X)
    assert set(counts.values()) == {2}  # Once for the mean, and once for the pass.


def test_one_shared_result_may_need_another(computed):
    lazy, counts = computed
    centred = lazy - lazy.mean(0)
    assert_exact(StreamingPCA(3).fit(centred / abs(centred).max(0)), X / abs(X - X.mean(0)).max(0))
    assert set(counts.values()) == {3}


def test_a_climatology_is_computed_once(computed):
    lazy, counts = computed
    times = {"time": pd.date_range("2000", periods=len(X))}

    def anomalies(values):
        months = xr.DataArray(values, times, ("time", "x")).groupby("time.month")
        return months - months.mean()

    assert_exact(StreamingPCA(3).fit(anomalies(lazy)), anomalies(X).values)
    assert max(counts.values()) == 2


def test_shared_results_that_do_not_fit_are_computed_again(computed, monkeypatch):
    monkeypatch.setattr(passes, "_UPSTREAM_SHARE", 0)
    lazy, counts = computed
    assert_exact(StreamingPCA(3).fit(lazy - lazy.mean(0)), X)
    assert min(counts.values()) > 2


@pytest.mark.parametrize("count", [5, 200_000])
@pytest.mark.parametrize("first", ["fit", "partial_fit"])
def test_a_late_column_never_drops_the_rows_that_are_held(first, count):
    held = np.column_stack([X, np.full(len(X), np.nan)])
    pca = getattr(StreamingPCA(2, missing="drop"), first)(held)
    with pytest.raises(InputError, match="column 6 has values, but is missing"):
        pca.partial_fit(make_data(count, 7))
    assert pca.n_samples_seen_ == len(X)


@pytest.mark.parametrize("count", [5, 100_000])
def test_later_frames_are_weighted_by_the_same_column(count):
    values = make_data(100 + count, 6)
    weights = np.arange(len(values)) % 3 + 1.0
    frame = pd.DataFrame(values, columns=list("abcdef")).assign(w=weights)
    pca = StreamingPCA(3).fit(frame[:100], sample_weight="w").partial_fit(frame[100:])
    assert_exact(pca, values, sample_weight=weights)
    with pytest.raises(InputError, match="no array 'w'"):
        pca.partial_fit(frame[:5].drop(columns="w"))


def test_a_list_of_wide_arrays_takes_the_solver_of_one():
    wide = make_data(40, 20_000)
    pca = StreamingPCA(3, memory="400MB").fit([wide[:15], wide[15:]])
    assert pca.summary_["solver"] == "gram"
    assert_exact(pca, wide)


def test_a_checkpoint_needs_files():
    for data in X, iter([X]):
        with pytest.raises(SettingsError, match="checkpoint"):
            StreamingPCA(checkpoint="progress").fit(data)


@pytest.mark.parametrize("solver", ["covariance", "gram", "iterative"])
@pytest.mark.parametrize("rows", [2, 3, 30])
def test_a_model_holds_no_row(solver, rows):
    values = make_data(rows, 50)
    values[:, ::7] = np.nan
    StreamingPCA(1, solver=solver).fit(values).save("m.h5")
    with h5py.File("m.h5") as file:
        assert not np.isin(file["sums/origin"][...], values).any()


@pytest.mark.parametrize("count", [5, 200_000])
def test_a_batch_that_would_overflow_is_refused_at_once(count):
    pca = StreamingPCA(2).partial_fit(X)
    with pytest.raises(InputError, match="overflow"):
        pca.partial_fit(make_data(count, 6) * 1e200)
    assert_exact(pca, X)
