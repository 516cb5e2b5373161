"""What later calls add to a model, or change, is never silently lost."""

import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from streampca import StreamingPCA, load
from streampca.errors import InputError, SettingsError

X = np.random.default_rng(0).normal(size=(60, 4)) * [1, 2, 3, 4]
FRAME = pd.DataFrame(X, columns=list("abcd"))


@pytest.mark.parametrize("missing", ["mean", "drop"])
def test_a_column_that_starts_with_none_is_a_feature(missing):
    records = FRAME.assign(note=None).to_dict("records")
    records[0]["c"] = records[1]["c"] = None
    pca = StreamingPCA(2, missing=missing)
    for record in records:
        pca.partial_fit(pd.DataFrame([record]))
    rows = X.copy()
    rows[:2, 2] = X[2:, 2].mean()
    expected = np.linalg.eigvalsh(np.cov((rows if missing == "mean" else X[2:]).T))[:1:-1]
    assert list(pca.feature_names_in_) == list("abcd")
    np.testing.assert_allclose(pca.explained_variance_, expected)


def test_a_column_that_was_blank_in_a_file_is_refused_once_it_has_numbers(tmp_path):
    FRAME[:30].assign(c=None).to_parquet(first := tmp_path / "a.parquet")
    FRAME[30:].to_parquet(second := tmp_path / "b.parquet")
    StreamingPCA(2, missing="mean").fit(first).save(tmp_path / "model.h5")
    with pytest.raises(InputError, match="has numbers in 'c'"):
        load(tmp_path / "model.h5").update(second)


@pytest.mark.parametrize(
    "change", [{"whiten": True}, {"scale": True}, {"columns": [0, 2, 3]}, {"preprocess": ["l2"]}]
)
def test_a_parameter_that_changes_after_the_fit_is_refused(change):
    pca = StreamingPCA(2).fit(X)
    pca.transform(X)
    pca.set_params(**change)
    for method in (pca.transform, pca.outlier_scores):
        with pytest.raises(SettingsError, match=next(iter(change))):
            method(X)
    assert pca.fit(X).transform(X).shape == (60, 2)


def test_units_are_learnt_from_an_update(tmp_path):
    def measured(units):
        return xr.DataArray(X, dims=["time", "x"], attrs={"units": units})

    pca = StreamingPCA(2).fit(X).update(measured("K"))
    pca.save(tmp_path / "model.h5")
    for one in (pca, load(tmp_path / "model.h5"), pickle.loads(pickle.dumps(pca))):
        with pytest.raises(InputError, match="degC"):
            one.update(measured("degC"))


def test_names_are_learnt_from_an_update():
    pca = StreamingPCA(2).fit(X[:20]).update(FRAME[20:40]).update(FRAME[40:][list("dcba")])
    np.testing.assert_allclose(pca.explained_variance_, np.linalg.eigvalsh(np.cov(X.T))[:1:-1])
    np.testing.assert_allclose(pca.transform(FRAME[list("dcba")]), pca.transform(X))
