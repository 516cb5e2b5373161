"""The independent reference for the tests and benchmarks: a full float64 SVD, in plain NumPy."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Truth:
    #: The rows as they are decomposed: centred, scaled, and weighted by row and column.
    centred: np.ndarray
    divisor: float
    variances: np.ndarray
    components: np.ndarray

    @property
    def shares(self):
        return self.variances / self.variances.sum()

    def along(self, components):
        """The true variance along each of some directions."""
        return np.square(self.centred @ np.asarray(components).T).sum(0) / self.divisor


def as_rows(X):
    X = np.asarray(X.toarray() if hasattr(X, "toarray") else X, np.float64)
    return X.reshape(len(X), -1)


def centre(X, weights=None):
    """About the exact mean. Each NaN becomes 0, as if it were its column's mean."""
    X = as_rows(X)
    present = ~np.isnan(X)
    X = np.where(present.any(0), X, 0)
    X = np.where(present, X - (np.median if present.all() else np.nanmedian)(X, 0), 0)
    shares = present * (1 if weights is None else np.asarray(weights)[:, np.newaxis])
    for _ in range(2):
        X -= present * ((X * shares).sum(0) / np.maximum(shares.sum(0), 1e-300))
    return X


def exact_mean(X, weights=None):
    """In two parts, whose sum one float64 cannot hold. NaN is left out."""
    X = as_rows(X)
    present = ~np.isnan(X)
    origin = np.nanmedian(np.where(present.any(0), X, 0), 0)
    shares = present * (1 if weights is None else np.asarray(weights)[:, np.newaxis])
    moved = np.where(present, X - origin, 0) * shares
    # Along a contiguous axis, NumPy adds in pairs and not in one long chain.
    return origin, np.ascontiguousarray(moved.T).sum(1) / np.maximum(shares.sum(0), 1e-300)


def truth(X, *, scale=False, sample_weight=None, feature_weight=None):
    centred = centre(X, sample_weight)
    divisor = (len(centred) if sample_weight is None else np.sum(sample_weight)) - 1
    if sample_weight is not None:
        centred *= np.sqrt(sample_weight)[:, np.newaxis]
    if scale:
        deviations = np.sqrt(np.square(centred).sum(0) / divisor)
        centred /= np.where(deviations > 0, deviations, 1)
    if feature_weight is not None:
        centred *= np.ravel(feature_weight)
    tall = len(centred) > 2 * centred.shape[1]
    reduced = np.linalg.qr(centred, mode="r") if tall else centred
    _, values, components = np.linalg.svd(reduced, full_matrices=False)
    return Truth(centred, float(divisor), values**2 / divisor, components)


def exact_error(variances, components, true):
    """The worst error of some variances and components, as a share of what is promised."""
    wanted = np.pad(true.variances, (0, len(variances)))[: len(variances)]
    allowed = 1e-6 * wanted + 1e-13 * wanted[0]
    errors = np.maximum(np.abs(variances - wanted), np.abs(true.along(components) - wanted))
    skew = np.abs(components @ components.T - np.eye(len(components))).max()
    return max((errors / allowed).max(), skew / 1e-10)


def score_error(scores, X, pca, mean=None):
    """The worst error of unwhitened scores of preprocessed rows, as a share of what is promised.

    `mean` is the training rows' `exact_mean`. Without it, the model's rounded mean is trusted.
    """
    origin, offset = mean or (pca.mean_, 0)
    rows = np.nan_to_num((as_rows(X) - origin - offset) / pca.scale_)
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    allowed = np.maximum(1e-4 * np.sqrt(pca.explained_variance_), 1e-6 * norms)
    return (np.abs(scores - rows @ pca.components_.T) / np.maximum(allowed, 1e-300)).max()
