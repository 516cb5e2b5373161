"""The sparse product against NumPy, whichever way its columns are multiplied."""

import numpy as np
import pytest
from scipy import sparse

from streampca.moments.sparse import add_sparse_product
from streampca.moments.sparse_panels import full_columns


def _product(dense, weights, threads=1):
    scatter = np.zeros((dense.shape[1],) * 2)
    shift, _ = add_sparse_product(scatter, sparse.csr_array(dense), weights, threads)
    return scatter, shift


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("rows", "fills", "has_panels"),
    [
        (700, np.full(600, 0.005), False),
        (1025, np.full(191, 0.7), True),
        (1024, np.full(33, 0.05), False),
        (2100, np.linspace(0, 1, 533) ** 2, True),
    ],
)
def test_it_matches_numpy_with_the_same_bytes_on_any_threads(rows, fills, has_panels, dtype):
    random = np.random.default_rng(rows)
    is_stored = random.random((rows, len(fills))) < random.permutation(fills)
    dense = (random.normal(3, 1, is_stored.shape) * is_stored).astype(dtype)
    weights = random.random(rows)
    assert bool(len(full_columns(is_stored.sum(0), rows))) == has_panels

    scatter, shift = _product(dense, weights)
    shifted = dense - shift
    np.testing.assert_allclose(scatter, np.tril(shifted.T * weights @ shifted), 1e-12, 1e-10)
    for threads in (2, 3, 64):
        assert _product(dense, weights, threads)[0].tobytes() == scatter.tobytes()


def test_equal_values_in_panels_do_not_pile_up_rounding():
    is_stored = np.random.default_rng(0).random((20_000, 192)) < 0.6
    assert len(full_columns(is_stored.sum(0), len(is_stored)))
    pairs = is_stored.T.astype(float) @ is_stored
    np.testing.assert_allclose(_product(is_stored * 0.1, None)[0], np.tril(pairs) * 0.01, 2e-14)
