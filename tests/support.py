"""Data and checks that many tests share."""

import h5py
import numpy as np
from oracle import exact_error, truth
from scipy.linalg import hadamard

#: Its components are the axes, and its variances 72/7, 32/7 and 8/7.
B = hadamard(8)[:, 1:4] * np.array([3.0, 2.0, 1.0])


def make_data(rows=200, columns=6, seed=0, decay=0.7, offset=3.0, dtype=np.float64):
    """Correlated columns whose deviations along the components fall by `decay` each."""
    random = np.random.default_rng(seed)
    rank = min(columns, 256)
    axes = np.linalg.qr(np.random.default_rng(columns).standard_normal((columns, rank))).Q
    scores = random.standard_normal((rows, rank)) * 10 * decay ** np.arange(rank)
    return (scores @ axes.T + offset).astype(dtype)


def write_h5(path, values, key="X", **options):
    with h5py.File(path, "w") as file:
        file.create_dataset(key, data=values, **options)
    return str(path)


def read_h5(path, key):
    with h5py.File(path) as file:
        return file[key][...]


def assert_exact(pca, X, **options):
    """The accuracy promise, against a float64 SVD. The options are `oracle.truth`'s."""
    true = truth(X, **options)
    assert exact_error(pca.explained_variance_, pca.components_, true) <= 1
    shares = np.pad(true.shares, (0, pca.n_components_))[: pca.n_components_]
    np.testing.assert_allclose(pca.explained_variance_ratio_, shares, rtol=3e-6, atol=1e-12)


def model_bytes(path):
    names = ("mean", "scale", "components", "explained_variance", "explained_variance_ratio")
    return [read_h5(path, name).tobytes() for name in names]
