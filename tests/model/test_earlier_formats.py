"""Files of format 1, as its release wrote them from `rows` in /data, and pickles."""

import pickle
import pickletools
import shutil
from pathlib import Path

import h5py
import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import assert_exact, read_h5, write_h5

from streampca import ModelError, StreamingPCA, load


def rows(count, width):
    angles = np.arange(1, count + 1)[:, np.newaxis] * np.arange(1, width + 1) * 0.37
    return np.sin(angles) * 0.8 ** np.arange(width) * 10 + 3


X = rows(40, 5)


@pytest.fixture(autouse=True)
def _frozen_files(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "frozen", tmp_path, dirs_exist_ok=True)


def test_a_covariance_model_goes_on(cli):
    assert read_h5("covariance-v1.h5", "components").shape == (2, 5)
    assert_exact(load("covariance-v1.h5").with_components(4), X, scale=True)
    assert cli.json("update", "covariance-v1.h5", write_h5("copy.h5", X))["rows_added"] == 0
    cli.json("update", "covariance-v1.h5", write_h5("new.h5", X**2))
    assert_exact(load("covariance-v1.h5"), np.vstack([X, X**2]), scale=True)


def test_a_gram_model():
    wide = rows(8, 30)
    load("gram-v1.h5").save("again.h5")
    for pca in map(load, ("gram-v1.h5", "again.h5")):
        assert_exact(pca, wide)
        assert_allclose(pca.transform(wide), (wide - wide.mean(0)) @ pca.components_.T, atol=1e-9)


def test_a_part_merges_with_a_new_one(cli):
    cli.json("fit", write_h5("new.h5", X**2), "-o", "new.part", "--partial")
    cli.json("merge", "part-v1.h5", "new.part", "-o", "m.h5")
    assert_exact(load("m.h5"), np.vstack([X, X**2]))


def test_shards_merge(cli):
    assert "1/2" in cli.error("merge", "shard0-v1.h5", "-o", "m.h5")
    cli.json("merge", "shard*-v1.h5", "-o", "m.h5")
    assert_exact(load("m.h5"), X)


@pytest.mark.parametrize("scores", ["scores-v1.h5", "scores-v1.zarr"])
def test_scores_are_inverted_and_replaced(cli, scores):
    (pca := load("covariance-v1.h5")).save("again.h5")
    cli.json("inverse", "again.h5", scores, "-o", "back.npy")
    assert_allclose(np.load("back.npy"), pca.inverse_transform(pca.transform(X)))
    assert pca.transform_to(X[:5], scores, overwrite=True)["shape"] == [5, 2]


def test_a_model_needs_no_global_heap():
    (pca := StreamingPCA(2).fit(X)).save("m.h5")
    data = Path("m.h5").read_bytes()
    start = data.index(b"GCOL")
    # Without its signature, any look at the heap fails at once, and cannot hang.
    Path("m.h5").write_bytes(data[:start] + bytes(512) + data[start + 512 :])
    assert load("m.h5").summary_["model_id"] == pca.summary_["model_id"]
    assert_exact(load("m.h5").with_components(4), X)


def test_a_damaged_id_is_noticed():
    (pca := StreamingPCA(2).fit(X)).save("m.h5")
    own = pca.summary_["model_id"].encode()
    Path("m.h5").write_bytes(Path("m.h5").read_bytes().replace(own, b"0" * len(own)))
    with pytest.raises(ModelError, match="checksum"):
        load("m.h5")


def test_a_pickle_holds_the_model_file_and_only_the_public_class():
    pca = load("covariance-v1.h5")
    items = [item for _, item, _ in pickletools.genops(pickle.dumps(pca))]
    modules = [one for one in items if isinstance(one, str) and one.startswith("streampca")]
    assert modules == [StreamingPCA.__module__]
    Path("m.h5").write_bytes(next(one for one in items if isinstance(one, bytes)))
    assert h5py.is_hdf5("m.h5")
    assert_array_equal(load("m.h5").components_, pca.components_)


@pytest.mark.parametrize("mmap_mode", [None, "r"])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_joblib_gives_back_an_estimator_that_goes_on(method, mmap_mode):
    joblib.dump(getattr(StreamingPCA(2), method)(X), "pca.joblib")
    pca = joblib.load("pca.joblib", mmap_mode=mmap_mode)
    assert_exact(pca.with_components(4), X)
    assert_exact(pca.update(X**2), np.vstack([X, X**2]))
