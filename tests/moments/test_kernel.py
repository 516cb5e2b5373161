"""The kernel writes raw memory, so it is held to NumPy with guards around all that it touches."""

import ctypes
import mmap

import numpy as np
import pytest
from support import assert_exact, make_data

from streampca import InputError, StreamingPCA
from streampca.engine.fit import costs
from streampca.moments import product
from streampca.moments.kernel import shape as rows_of
from streampca.moments.kernel.shape import vector_bytes
from streampca.moments.product import Product

pytestmark = pytest.mark.skipif(not vector_bytes(), reason="the kernel needs AVX2")
DEPTH = 16
TYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]


@pytest.fixture(params=[32, 64])
def vectors(request, monkeypatch):
    if request.param > vector_bytes():
        pytest.skip("this processor has no AVX-512")
    monkeypatch.setattr(product, "vector_bytes", lambda: request.param)
    return request.param


def guarded(shape, dtype=np.float64, at_start=False):
    """Zeros that end, or start, at a page which any access to would crash."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    inner = -(-max(1, size) // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
    for offset in 0, mmap.PAGESIZE + inner:
        address = ctypes.c_void_p(pages.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = mmap.PAGESIZE + (0 if at_start else inner - size)
    return pages[start : start + size].view(dtype).reshape(shape)


@pytest.fixture(autouse=True)
def _guard_the_kernels_own_buffers(monkeypatch):
    from streampca.moments.kernel import compiler

    for module, name in (product, "aligned_zeros"), (compiler, "aligned_zeros"):
        monkeypatch.setattr(module, name, guarded)
    monkeypatch.setattr(compiler, "aligned_empty", guarded)


def held(values, at_start=False):
    copy = guarded(values.shape, values.dtype, at_start)
    copy[...] = values
    copy.flags.writeable = False
    return copy


def check(block, real, weighted=False, compiled=True, threads=1):
    """Small whole numbers make every step exact, so the results must be equal."""
    count, width = block.shape
    random = np.random.default_rng(count)
    far, near, dither = random.integers(-2, 3, (3, width)) * [[1], [real == "f"], [real == "f"]]
    noise, factors = random.integers(-2, 3, count), random.integers(1, 3, count) ** weighted
    found, scatter = Product(width, real, DEPTH, compiled, threads), guarded((width, width))
    found.settings[...] = far, near, dither, np.full(width, np.inf)
    per_row = held(noise.astype(real)), held(factors.astype(real)) if weighted else None
    assert found.add_rows(block, scatter, *per_row) == count
    packed = (block.astype(float) - far - near - np.outer(noise, dither)) * factors[:, np.newaxis]
    np.testing.assert_array_equal(np.tril(scatter), np.tril(packed.T @ packed))
    np.testing.assert_array_equal(found.totals[rows_of.SUMS], factors @ packed)
    np.testing.assert_array_equal(found.totals[rows_of.SQUARES], np.square(packed).sum(0))
    if real == "f":
        np.testing.assert_array_equal(found.totals[rows_of.NOISE_SUMS], noise * factors @ packed)


def whole_numbers(count, width, dtype="f4"):
    low, high = {"b": (0, 2), "u": (0, 9)}.get(np.dtype(dtype).kind, (-8, 9))
    return np.random.default_rng(width).integers(low, high, (count, width)).astype(dtype)


@pytest.mark.parametrize("real", "fd")
def test_every_size_around_the_tiles(vectors, real):
    lanes = vectors // np.dtype(real).itemsize
    edges = {4, 8, lanes, 2 * lanes, 3 * lanes, 4 * lanes, 6 * lanes}
    for width in sorted({1, 2, *(edge + step for edge in edges for step in (-1, 0, 1))}):
        for count in 1, 2, DEPTH - 1, DEPTH, DEPTH + 1, 3 * DEPTH + 5:
            check(held(whole_numbers(count, width), at_start=count % 2 == 0), real)


@pytest.mark.parametrize("dtype", TYPES)
def test_every_stored_type_with_weights(vectors, dtype):
    for real in "fd" if np.can_cast(dtype, "f4") else "d":
        check(held(whole_numbers(37, 27, dtype)), real, weighted=True)


@pytest.mark.parametrize("real", "fd")
def test_strided_and_unaligned_rows(vectors, real):
    values = held(whole_numbers(80, 66))
    unaligned = held(np.frombuffer(b"\0" + values.tobytes(), "u1"))[1:].view("f4").reshape(80, 66)
    repeated = np.broadcast_to(values[-1, :33], (40, 33))
    for block in (
        values[::2, 33:],
        values[::-1, :33],
        values[:, ::2],
        values[:33].T,
        values[:, :32:-1],
        unaligned[:, 33:],
        repeated,
    ):
        check(block, real)
    check(values[:, :33].astype(">f4"), real)


@pytest.mark.parametrize("real", "fd")
@pytest.mark.parametrize("compiled", [True, False])
def test_threads_and_blas_give_the_same(real, compiled):
    for threads in 1, 3:
        check(held(whole_numbers(70, 301)), real, True, compiled, threads)


@pytest.mark.parametrize("dtype", ["i8", "u8"])
def test_the_last_digits_of_large_integers(vectors, dtype):
    small, found = whole_numbers(20, 5, "u1"), Product(5, "d", DEPTH, True, 1)
    found.settings[rows_of.FAR], found.settings[rows_of.LIMIT] = 2**62, np.inf
    found.add_rows(small.astype(dtype) + 2**62, scatter := np.zeros((5, 5)))
    np.testing.assert_array_equal(np.tril(scatter), np.tril(small.T.astype(float) @ small))


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("wrong", [np.nan, np.inf, 1e3, 1e30])
def test_it_stops_before_a_run_that_is_not_within_limits(compiled, wrong):
    block, found = whole_numbers(60, 21), Product(21, "f", DEPTH, compiled, 1)
    block[2 * DEPTH + 3, 20], found.settings[rows_of.LIMIT] = wrong, 1e5
    scatter = np.zeros((21, 21))
    assert found.add_rows(block, scatter, np.zeros(60)) == 2 * DEPTH
    taken = block[: 2 * DEPTH]
    np.testing.assert_array_equal(np.tril(scatter), np.tril(taken.T @ taken))


def test_arrays_of_the_wrong_size_are_refused():
    found, block = Product(5, "f", DEPTH, True, 1), whole_numbers(9, 5)
    for scatter, noise in [(np.zeros((4, 4)), np.zeros(9)), (np.zeros((5, 5)), np.zeros(8))]:
        with pytest.raises(TypeError):
            found.add_rows(block, scatter, noise)


@pytest.fixture
def _at_any_size(monkeypatch):
    monkeypatch.setattr(costs, "LEAST_COMPILED_VALUES", 0)
    monkeypatch.setattr(costs, "LEAST_FLOAT32_VALUES", 0)


@pytest.mark.usefixtures("_at_any_size")
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_bad_values_give_the_same_errors(dtype):
    for value, message in (np.nan, "is missing"), (-np.inf, "holds infinity"):
        X = make_data(30_000, 33, dtype=dtype)
        X[20_001, 32] = value
        with pytest.raises(InputError, match=f"row 20001, column 32 {message}"):
            StreamingPCA(2).fit(X)
    assert_exact(
        StreamingPCA(2, missing="drop").fit(np.where(X < -1e30, np.nan, X)), np.delete(X, 20_001, 0)
    )
    with pytest.raises(InputError, match="overflow"):
        StreamingPCA(2).fit(make_data(3000, 33) * 1e160)


@pytest.mark.usefixtures("_at_any_size")
def test_weights_that_differ_wildly_far_from_zero():
    X, weights = make_data(20_000, 33, offset=1e9), np.full(20_000, 1e-6)
    X[15_000:] += 1e4
    weights[15_000:15_100] = 1e6
    assert_exact(StreamingPCA(None).fit(X, sample_weight=weights), X, sample_weight=weights)
