"""Seeded data, written a block at a time in each format."""

import json
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
from scipy import linalg, sparse


@dataclass(frozen=True)
class Dense:
    """Correlated columns about a mean of 5. The variances fall as 1/i^decay, over some noise."""

    rows: int
    columns: int
    dtype: str = "f4"
    decay: float = 1
    seed: int = 0
    gaps: float = 0
    rank: int = 256

    @property
    def shape(self):
        return self.rows, self.columns

    def blocks(self):
        random, rank = np.random.default_rng(self.seed), min(self.columns, self.rank)
        axes = np.linalg.qr(random.standard_normal((self.columns, rank))).Q.T
        axes = (axes * np.arange(1, rank + 1)[:, None] ** (-self.decay / 2)).astype(np.float32)
        step, gain = max(1, 2**23 // self.columns), 10 * np.sqrt(self.columns)
        for start in range(0, self.rows, step):
            count = min(step, self.rows - start)
            block = random.standard_normal((count, rank), np.float32) @ axes
            if self.columns > rank:
                block += random.random(block.shape, np.float32) * np.float32(
                    0.1 * rank ** (-self.decay / 2)
                )
            block = (block * gain + 128).clip(0, 255) if self.dtype[0] in "iu" else block + 5
            if self.gaps:
                block[random.random(block.shape, np.float32) < self.gaps] = np.nan
            yield start, block.astype(self.dtype)

    def whole(self):
        return np.concatenate([block for _, block in self.blocks()])


@dataclass(frozen=True)
class Sparse:
    """Log counts of cells of 200 types, each with its own active genes and its own frequency."""

    rows: int
    columns: int
    fill: float
    seed: int = 0
    dtype = "f4"

    @property
    def shape(self):
        return self.rows, self.columns

    def blocks(self):
        random = np.random.default_rng(self.seed)
        rates = random.gamma(2, 1, self.columns) * random.gamma(0.7, 1, (200, self.columns))
        rates = (rates * self.fill / rates.mean()).astype(np.float32)
        frequencies, step = np.arange(1, 201) ** -0.38, max(1, 2**23 // self.columns)
        for start in range(0, self.rows, step):
            types = random.choice(
                200, min(step, self.rows - start), p=frequencies / frequencies.sum()
            )
            block = sparse.csr_array(
                random.random((len(types), self.columns), np.float32) < rates[types]
            )
            counts = np.log1p(random.geometric(0.6, block.nnz), dtype=np.float32)
            yield start, sparse.csr_array((counts, block.indices, block.indptr), block.shape)

    def whole(self):
        return sparse.csr_matrix(sparse.vstack([block for _, block in self.blocks()], "csr"))


def write(data, path, **options):
    """The suffix picks the format. A file that is there already is kept."""
    path = Path(path).absolute()
    if not path.exists():
        draft = path.with_name(f"draft-{path.name}")
        _WRITERS[path.suffix](data, draft, **options)
        draft.rename(path)
    return str(path)


def _fill(array, data, rows=None):
    """Whole bands of chunks at a time, so that none is compressed twice."""
    rows, held, first = rows or (array.chunks or [1])[0], [], 0
    for start, block in data.blocks():
        held.append(block)
        stop = start + len(block)
        if (edge := stop if stop == data.rows else stop - stop % rows) > first:
            values = np.concatenate(held)
            array[first:edge] = values[: edge - first].reshape(-1, *array.shape[1:])
            held, first = [values[edge - first :]], edge


def _write_hdf5(data, path, **options):
    with h5py.File(path, "w") as file:
        _fill(file.create_dataset("X", data.shape, data.dtype, **options), data)


def _write_zarr(data, path, **options):
    import zarr

    array = zarr.create_array(path, shape=data.shape, dtype=data.dtype, overwrite=True, **options)
    _fill(array, data, (array.shards or array.chunks)[0])


def _write_npy(data, path, **options):
    _fill(np.lib.format.open_memmap(path, "w+", data.dtype, data.shape, **options), data, 1)


def _write_netcdf(data, path, grid=None, format="NETCDF4", **options):
    import netCDF4

    with netCDF4.Dataset(path, "w", format=format) as file:
        sizes = dict(
            zip(("time", "lat", "lon"), (data.rows, *(grid or (1, data.columns))), strict=True)
        )
        for name, size in sizes.items():
            file.createDimension(name, size)
            file.createVariable(name, "f8", (name,))[:] = np.arange(size)
        _fill(file.createVariable("X", data.dtype, tuple(sizes), **options), data, 1)


def _write_parquet(data, path, lists=False):
    import pyarrow as pa
    import pyarrow.parquet as pq

    def table(block):
        if lists:
            return pa.table({"X": pa.FixedSizeListArray.from_arrays(block.ravel(), data.columns)})
        return pa.table({f"x{at}": column for at, column in enumerate(block.T.copy())})

    writer = None
    for _, block in data.blocks():
        found = table(block)
        (writer := writer or pq.ParquetWriter(path, found.schema)).write_table(found)
    writer.close()


def _write_h5ad(data, path, by_column=False):
    import anndata

    anndata.AnnData(data.whole().tocsc() if by_column else data.whole()).write_h5ad(path)


_WRITERS = {
    ".h5": _write_hdf5,
    ".zarr": _write_zarr,
    ".npy": _write_npy,
    ".nc": _write_netcdf,
    ".parquet": _write_parquet,
    ".h5ad": _write_h5ad,
}


def true_variances(data, path, count):
    """From a float64 SVD of the centred rows. They are kept beside the data."""
    kept = Path(f"{path}.json")
    if not kept.exists():
        kept.write_text(json.dumps((_singular_values(data, count) ** 2 / (data.rows - 1)).tolist()))
    return np.array(json.loads(kept.read_text())[:count])


def _singular_values(data, count):
    mean = sum(block.sum(0, dtype=np.float64) for _, block in data.blocks()) / data.rows
    if isinstance(data, Sparse):
        from sklearn.decomposition import PCA

        return PCA(count, svd_solver="arpack").fit(data.whole().astype(np.float64)).singular_values_
    if data.rows < data.columns:
        return linalg.svdvals((data.whole() - mean).T, overwrite_a=True)
    triangle, held = np.empty((0, data.columns)), []
    for start, block in data.blocks():
        held.append(block - mean)
        if sum(map(len, held)) > 6 * data.columns or start + len(block) == data.rows:
            triangle, held = np.linalg.qr(np.vstack([triangle, *held]), mode="r"), []
    return linalg.svdvals(triangle)
