"""Data on which a solver could miss a promise without noticing."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from support import assert_exact, make_data

from streampca import StreamingPCA, load
from streampca.solvers import krylov


def with_variances(variances, axes):
    rows = np.sqrt(variances)[:, np.newaxis] * axes
    return np.vstack([rows, -rows])


@pytest.mark.parametrize("solver", ["covariance", "iterative"])
@pytest.mark.parametrize(("levels", "copies"), [(3, 1), (10, 2), (150, 2)])
def test_many_equal_sparse_values_add_up(levels, copies, solver):
    one_hot = sparse.eye_array(levels, format="csr")[
        np.random.default_rng(0).integers(levels, size=300_000)
    ]
    X = sparse.hstack([one_hot * np.log(2)] * copies + [one_hot * 0] * (levels < 10) * 9, "csr")
    X.eliminate_zeros()
    # The scatter of indicators follows from their counts, with no long sum.
    counts = one_hot.sum(0)
    scatter = (np.diag(counts) - np.outer(counts, counts) / 300_000) * copies * np.log(2) ** 2
    true = np.pad(np.linalg.eigvalsh(scatter)[::-1], (0, X.shape[1] - levels)) / 299_999
    found = StreamingPCA(min(X.shape[1], 300 if solver == "covariance" else 20), solver=solver)
    variances = found.fit(X).explained_variance_
    assert_allclose(variances, true[: len(variances)], 1e-6, 1e-13 * true[0])


@pytest.mark.parametrize("solver", ["covariance", "iterative"])
def test_a_component_orthogonal_to_another_fits_start_is_found(monkeypatch, solver):
    blocks, advance = [], krylov.advance

    def watched(search, *rest):
        blocks.append(search.block.copy())
        return advance(search, *rest)

    monkeypatch.setattr(krylov, "advance", watched)
    StreamingPCA(1, solver=solver).fit(make_data(40, 520))
    hidden = np.linalg.qr(blocks[0].T, "complete").Q[:, -1]
    axes = np.linalg.qr(np.c_[hidden, np.random.default_rng(1).standard_normal((520, 519))]).Q.T
    X = with_variances(np.r_[1.01, 1, 0.1 * np.linspace(1, 0, 518)], axes)
    assert_exact(first := StreamingPCA(1, solver=solver).fit(X), X)
    assert (StreamingPCA(1, solver=solver).fit(X).components_ == first.components_).all()


def test_a_variance_just_above_a_wide_plateau_is_found():
    variances = np.r_[1 + 2e-6, np.ones(30_000), 1e-4 * np.random.default_rng(0).random(1000)]
    axes = sparse.diags_array(np.sqrt(variances))
    X = sparse.vstack([axes, -axes], "csr")
    found = StreamingPCA(1, solver="iterative", workers=1).fit(X).explained_variance_
    assert_allclose(found, 2 * variances[0] / (X.shape[0] - 1), 1e-6)


@pytest.mark.parametrize("ratio", [1e6, 1e10, 1e15])
@pytest.mark.parametrize("order", [[0, 1, 2, 3], [2, 3, 0, 1], [3, 2, 1, 0]])
def test_whitening_beside_a_much_larger_column(ratio, order):
    X = (make_data(500, 4) * [ratio, 1, 0.5, ratio**0.5])[:, order]
    pca = StreamingPCA(4, whiten=True).fit(X)
    assert_exact(pca, X)
    assert_allclose(np.cov(pca.transform(X).T), np.eye(4), atol=1e-6)
    pca.save("m.h5")
    assert_allclose(load("m.h5").transform(X), pca.transform(X), atol=1e-9)
    assert_allclose(pca.with_components(3).transform(X), pca.transform(X)[:, :3], atol=1e-9)


def test_whitening_still_gives_zero_past_the_rank():
    X = make_data(500, 3) * [1e7, 1, 1]
    X = np.c_[X, 3 * X[:, 0], X[:, 1] - X[:, 2], np.full(500, 0.1)]
    pca = StreamingPCA(6, whiten=True).fit(X)
    assert_exact(pca, X)
    assert_allclose(pca.transform(X).var(0, ddof=1), [1, 1, 1, 0, 0, 0], atol=1e-6)


@pytest.mark.parametrize("solver", ["gram", "iterative"])
def test_no_solver_divides_by_a_variance_that_it_has_not_resolved(solver):
    X = make_data(100, 3) * [1e9, 1, 1]
    scores = StreamingPCA(3, whiten=True, solver=solver).fit_transform(X)
    assert_allclose(scores.var(0, ddof=1), scores.any(0), atol=1e-4)
