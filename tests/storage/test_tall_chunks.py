"""Tall, narrow chunks are put together a block at a time."""

import h5py
import numpy as np
import pytest
import zarr

from streampca.sources.layout import Layout
from streampca.sources.matrix import DenseMatrix
from streampca.storage.containers import chunks, hdf5_arrays, zarr_arrays
from streampca.storage.locations import Location


def _stored(path, kind, values, chunk):
    """The last chunks of each row are never written."""
    options = {"shape": values.shape, "dtype": values.dtype, "chunks": chunk}
    if kind == "hdf5":
        with h5py.File(path, "w") as file:
            dataset = file.create_dataset("X", **options, shuffle=True, compression="gzip")
            dataset[:, :20] = values[:, :20]
        with h5py.File(path) as file:
            return hdf5_arrays.describe(file["X"], Location(str(path), "x"), "X")
    array = zarr.create_array(path, **options, zarr_format=2, order=kind, fill_value=0)
    array[:, :20] = values[:, :20]
    return zarr_arrays.describe(array, Location(str(path), "x"))


@pytest.mark.parametrize("kind", ["hdf5", "C", "F"])
@pytest.mark.parametrize(("dtype", "width"), [("<f4", 4), (">i2", 3), ("u1", 1), ("<f8", 10)])
def test_any_rows_and_columns_read_as_written(tmp_path, monkeypatch, kind, dtype, width):
    monkeypatch.setattr(chunks, "TILE_BYTES", 1500)
    random = np.random.default_rng(width)
    values = random.integers(1, 200, (173, 27)).astype(dtype)
    values[:, 20:] = 0
    matrix = DenseMatrix.of(_stored(tmp_path / "x", kind, values, (40, width)), Layout((173, 27)))
    for _ in range(12):
        rows = range(random.integers(60), random.integers(100, 174))
        columns = range(random.integers(13), random.integers(13, 28))
        blocks = [block.copy() for block in matrix.blocks(rows, columns, 17)]
        assert max(map(len, blocks)) <= 17
        np.testing.assert_array_equal(np.vstack(blocks), values[np.ix_(rows, columns)])
