"""The choice of solver, and the two solvers for wide data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from support import assert_exact, make_data, write_h5

from streampca import BudgetError, ConvergenceError, ModelError, SettingsError, StreamingPCA
from streampca.engine.fit import costs, covariance
from streampca.moments import blas
from streampca.solvers.eigen import REPEATABLE_SIZE

WIDE = make_data(60, 30_000, decay=0.9, dtype=np.float32)


@pytest.fixture
def plans(monkeypatch):
    """The plan of each pass that summed rows for the covariance solver."""
    seen, sum_rows = [], covariance.sum_rows

    def watched(one_pass, fit, *rest):
        seen.append(fit.plan)
        return sum_rows(one_pass, fit, *rest)

    monkeypatch.setattr(covariance, "sum_rows", watched)
    return seen


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_covariance_past_the_repeatable_size(plans, form):
    X = make_data(150, REPEATABLE_SIZE + 4)
    X = form(X * (np.arange(X.shape[1]) % 16 == 3))
    pca = StreamingPCA(4, solver="covariance", workers=1).fit(X)
    assert [plan.solver for plan in plans] == ["covariance"]
    assert_exact(pca, X)


@pytest.mark.parametrize("chunks", [None, (1, 30_000), (60, 100)])
@pytest.mark.parametrize("k", [5, 0.99, None])
def test_few_rows_take_the_gram_solver(chunks, k):
    pca = StreamingPCA(k).fit(write_h5("x.h5", WIDE, chunks=chunks, compression=chunks and 1))
    assert pca.summary_["solver"] == "gram"
    assert "covariance solver would" in pca.summary_["reason"]
    assert_exact(pca, WIDE)


def test_one_file_for_each_row():
    for number, row in enumerate(WIDE):
        np.save(f"{number:02}.npy", row[np.newaxis])
    pca = StreamingPCA(5).fit("*.npy")
    assert (pca.summary_["solver"], pca.summary_["passes"]) == ("gram", 1)
    assert_exact(pca, WIDE)


def test_rereads_under_a_small_budget_are_planned_and_counted(cli):
    X = make_data(200, 100_000, dtype=np.float32)
    command = [
        "fit",
        write_h5("x.h5", X, chunks=(1, 100_000)),
        "-o",
        "m.h5",
        "-k",
        2,
        "--memory",
        "230MB",
    ]
    plan, summary = cli.json(*command, "--dry-run"), cli.json(*command)
    assert summary["solver"] == "gram"
    assert plan["passes"] == summary["passes"] > 2
    assert_allclose(summary["explained_variance"], StreamingPCA(2).fit(X).explained_variance_)


@pytest.fixture(scope="module")
def counts():
    random = np.random.default_rng(0)
    rates = (
        random.gamma(0.1, 1, (1500, 12)) * 0.8 ** np.arange(12) @ random.gamma(0.1, 1, (12, 1200))
    )
    return sparse.csr_array(random.poisson(rates).astype(np.float32))


@pytest.mark.parametrize("k", [8, 0.9])
def test_iterative_on_sparse_counts(counts, k):
    pca = StreamingPCA(k, solver="iterative").fit(counts)
    assert pca.summary_["solver"] == "iterative"
    assert pca.summary_["passes"] > 3
    assert_exact(pca, counts)
    assert pca.n_components_ == StreamingPCA(k).fit(counts).n_components_


def test_iterative_finds_repeated_variances():
    axes = np.linalg.qr(np.random.default_rng(0).standard_normal((400, 300))).Q
    X = np.vstack([axes, -axes]) * np.r_[[5] * 20, np.linspace(2, 1, 280)]
    pca = StreamingPCA(22, solver="iterative").fit(X)
    assert pca.summary_["solver"] == "iterative"
    assert_exact(pca, X)


def test_iterative_says_when_it_cannot_converge(monkeypatch):
    monkeypatch.setattr(costs, "MOST_PASSES", 4)
    with pytest.raises(ConvergenceError, match="not converged"):
        StreamingPCA(5, solver="iterative").fit(np.random.default_rng(0).random((600, 500)))


def test_a_share_that_cannot_fit_is_refused_early():
    noise = sparse.random_array((20_000, 20_000), density=1e-4, rng=0, format="csr")
    with pytest.raises(BudgetError, match="takes at least"):
        StreamingPCA(0.99, memory="500MB").fit(noise)


@pytest.mark.parametrize("solver", ["gram", "iterative"])
def test_models_without_sums_say_what_to_run(solver):
    X = make_data(50, 40)
    pca = StreamingPCA(3, solver=solver).fit(X)
    assert_exact(pca.with_components(2), X)
    for action in (lambda: pca.update(X), lambda: pca.merge(pca), lambda: pca.with_components(9)):
        with pytest.raises(ModelError, match="--solver covariance"):
            action()
    with pytest.raises(SettingsError, match="keeps no sums"):
        StreamingPCA(solver=solver).partial_fit(X)


def test_sums_that_cannot_fit_are_refused_before_reading(cli, tmp_path):
    path = write_h5("x.h5", np.full((3, 100_000), np.inf, np.float32))
    for command in (["fit", path, "-o", "m.h5", "--partial"], ["update", "m.h5", path]):
        assert "the memory budget is 1 GB" in cli.error(*command, "--memory", "1GB")
    with pytest.raises(BudgetError, match="80"):
        StreamingPCA(memory="1GB").partial_fit(np.ones((2, 100_000)))
    assert [file.name for file in tmp_path.iterdir()] == ["x.h5"]


def test_one_accumulator_where_copies_would_not_fit(plans):
    X = make_data(3000, 1500, decay=0.9)
    assert_exact(StreamingPCA(5, memory="235MB").fit(X[:2000]).update(X[2000:]), X)
    assert {plan.in_place for plan in plans} == {True}


def test_sums_are_kept_when_a_share_needs_more_than_fits(cli):
    np.save("x.npy", np.random.default_rng(0).random((1600, 1500), np.float32))
    message = cli.error("fit", "x.npy", "-o", "m.h5", "--solver", "covariance", "--memory", "135MB")
    assert "sums are kept" in message
    assert cli.json("merge", "m.h5", "-o", "solved.h5")["retained"] >= 0.99


@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_product_too_wide_for_one_call_is_made_in_bands(monkeypatch, outer, dtype):
    monkeypatch.setattr(blas, "_WIDEST_SYRK", 7)
    rows = make_data(23, 17).astype(dtype)
    product = rows @ rows.T if outer else rows.T @ rows
    out, called, routine = np.ones_like(product), [], blas._routine
    monkeypatch.setattr(blas, "_routine", lambda name: called.append(name[1:]) or routine(name))
    blas.syrk(rows, out, factor=2, keep=3, outer=outer)
    assert "gemm" in called
    error = np.tril(out - 2 * product - 3)
    assert np.abs(error).max() < 1e-5 * product.max()
