"""Decomposing a matrix in memory: each way of doing it, its memory and its threads."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import make_data

from streampca import BudgetError, StreamingPCA
from streampca.moments.blas import blas_threads
from streampca.solvers import eigen
from streampca.solvers.rank import Wanted

SIZE = 600


def problem(decay=0.97):
    """A read-only matrix with nothing of use above its diagonal, its factors, and the answer."""
    rows = make_data(700, SIZE, decay=decay, offset=0)
    scatter, factors = rows.T @ rows, np.linspace(1, 2, SIZE)
    _, values, vectors = np.linalg.svd(scatter * np.outer(factors, factors))
    scatter[np.triu_indices(SIZE, 1)] = np.nan
    scatter.flags.writeable = False
    return scatter, factors, values, vectors


@pytest.mark.parametrize(
    ("rank", "room", "way"),
    [
        (5, 1e9, "iterate"),
        (0.9999, 1e9, "whole"),
        (200, 1e9, "whole"),
        (200, 7e6, "subset"),
        (0.9999, 7e6, "subset"),
        (60, 3.5e6, "in_batches"),
        (0.97, 3.4e6, "in_batches"),
    ],
)
def test_each_way_agrees_with_an_svd_within_its_room(monkeypatch, rank, room, way):
    scatter, factors, values, vectors = problem()
    wanted, calls, original = Wanted(rank, values.sum(), 700, SIZE), [], getattr(eigen, way)
    monkeypatch.setattr(eigen, way, lambda *a, **k: calls.append(way) or original(*a, **k))
    if way == "iterate":
        monkeypatch.delattr(eigen, "whole")
    with blas_threads(1):  # Loading BLAS is not part of the solve's memory.
        tracemalloc.start()
        found = eigen.leading(scatter, factors, wanted, room)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    count = wanted.count(values)
    assert calls
    assert peak <= room
    assert_allclose(found.values[:count], values[:count], 1e-8)
    assert_allclose(np.abs(np.vecdot(found.vectors, vectors[:count])), 1, 1e-6)


def test_batches_go_on_past_the_rank():
    scatter, factors, values, _ = problem(decay=0.5)
    found = eigen.leading(scatter, factors, Wanted(100, values.sum(), 700, SIZE), 3.5e6)
    assert_allclose(found.values[:100], values[:100], 1e-6, 1e-13 * values[0])
    assert_allclose(found.vectors @ found.vectors.T, np.eye(100), atol=1e-12)


@pytest.mark.parametrize("rank", [400, "mle"])
def test_what_cannot_fit_is_refused(rank):
    with pytest.raises(BudgetError, match="Raise memory"):
        eigen.leading(np.eye(SIZE), np.ones(SIZE), Wanted(rank, SIZE, 700, SIZE), 3e6)


@pytest.mark.parametrize("rank", [5, 200])
def test_threads_solving_at_once_get_the_same_bytes(rank):
    scatter, factors, values, _ = problem()
    wanted = Wanted(rank, values.sum(), 700, SIZE)

    def solved(workers):
        return eigen.leading(scatter, factors, wanted, 1e9, workers=workers).vectors.tobytes()

    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(solved, [1, 2, 5]))) == 1


@pytest.mark.parametrize("size", [10, 2000, 4096, 5000])
def test_one_worker_is_one_thread(size):
    assert eigen.solve_threads(size, 1) == 1


@pytest.mark.parametrize("k", [4, 300])
def test_a_fit_has_the_same_bytes_for_any_workers(k):
    X = np.random.default_rng(0).random((400, 1100)) * 0.99 ** np.arange(1100)
    one, three = (StreamingPCA(k, workers=workers).fit(X) for workers in (1, 3))
    assert one.components_.tobytes() == three.components_.tobytes()
