"""What a user without streampca would write: loops over batches, in NumPy or with a peer."""

import h5py
import numpy as np
from scipy import linalg, sparse


def _prepared(block, options):
    if options.get("preprocess"):
        block = block.astype(np.float64)
        block = np.log1p(block * (1e4 / block.sum(1, keepdims=True)))
    return block[~np.isnan(block).any(1)] if options.get("missing") == "drop" else block


def numpy_fit(batches, k, options, weights=None):
    """Float64 sums about the first batch's mean. `batches` gives a new iterator at each call."""
    shift, total, start, sums, scatter = None, 0, 0, 0, 0
    if fill := options.get("missing") == "mean":
        parts = [(np.nansum(block, 0, np.float64), (block == block).sum(0)) for block in batches()]
        shift = np.divide(*np.sum(parts, 0))
    for block in batches():
        block = _prepared(block.toarray() if sparse.issparse(block) else block, options)
        shift = block.mean(0, dtype=np.float64) if shift is None else shift
        block = np.nan_to_num(block - shift, copy=False) if fill else block - shift
        own = np.ones(len(block)) if weights is None else weights[start : start + len(block)]
        sums, total, start = sums + own @ block, total + own.sum(), start + len(block)
        block = block if weights is None else block * np.sqrt(own)[:, np.newaxis]
        scatter = scatter + block.T @ block
    return decompose(scatter - np.outer(sums, sums) / total, k)[0] / (total - 1)


def decompose(scatter, k):
    some = (
        {"subset_by_index": (len(scatter) - k, len(scatter) - 1)}
        if isinstance(k, int)
        else {"driver": "evd"}
    )
    values, vectors = linalg.eigh(scatter, **some)
    return values[::-1], vectors[:, ::-1]


def gram_fit(batches, k, options, weights=None):
    """For few rows, which a user would load whole."""
    X = np.concatenate([_prepared(block, options) for block in batches()]).astype(np.float64)
    X -= X.mean(0)
    values, vectors = decompose(X @ X.T, k)
    np.linalg.qr(X.T @ vectors)
    return values / (len(X) - 1)


def peer_fit(batches, k, options, weights=None):
    from sklearnex.preview.decomposition import IncrementalPCA

    pca = IncrementalPCA(k if isinstance(k, int) else None)
    for block in batches():
        pca.partial_fit(_prepared(block, options))
    return pca.explained_variance_


def apply(operation, pca, batches, rows, out):
    """Scores, outlier scores or a reconstruction, written with the format's own library."""

    def result(block):
        dtype = np.float64 if block.dtype == np.float64 or operation == "outliers" else np.float32
        mean, components = pca.mean_.astype(dtype), pca.components_.astype(dtype)
        if operation == "inverse":
            return block @ components + mean
        if sparse.issparse(block) and operation == "transform":
            return block @ components.T - mean @ components.T
        centred = (block.toarray() if sparse.issparse(block) else block) - mean
        scores = centred @ components.T
        if operation == "transform":
            return scores
        return np.c_[
            scores**2 @ (1 / pca.explained_variance_),
            np.vecdot(centred, centred) - np.vecdot(scores, scores),
        ]

    _write(map(result, batches()), rows, out)


def _write(blocks, rows, out):
    array, start = None, 0
    for block in blocks:
        if array is None:
            file, array = _create(out, (rows, block.shape[1]), block)
        if out.endswith(".parquet"):
            file.write_table(_table(block))
        else:
            array[start : start + len(block)] = block
        start += len(block)
    if file:
        file.close()


def _table(block):
    import pyarrow as pa

    return pa.table({f"x{at}": column for at, column in enumerate(block.T.copy())})


def _create(out, shape, first):
    if out.endswith(".npy"):
        return None, np.lib.format.open_memmap(out, "w+", first.dtype, shape)
    if out.endswith(".zarr"):
        import zarr

        return None, zarr.create_array(
            out,
            shape=shape,
            dtype=first.dtype,
            chunks=first.shape,
            compressors=None,
            overwrite=True,
        )
    if out.endswith(".parquet"):
        import pyarrow.parquet as pq

        return pq.ParquetWriter(
            out, _table(first[:1]).schema, use_dictionary=False, compression="none"
        ), True
    if out.endswith(".nc"):
        import netCDF4

        file = netCDF4.Dataset(out, "w")
        dims = [file.createDimension(name, size) for name, size in zip("ij", shape, strict=True)]
        return file, file.createVariable("X", first.dtype, dims, fill_value=False)
    if out.endswith(".h5ad"):
        import anndata
        import pandas as pd

        anndata.AnnData(obs=pd.DataFrame(index=np.arange(shape[0]).astype(str))).write_h5ad(out)
    file = h5py.File(out, "a" if out.endswith(".h5ad") else "w")
    return file, file.create_dataset("obsm/X", shape, first.dtype)


def density_picture(batches, out):
    from matplotlib.figure import Figure

    counts, extent = 0, None
    for block in batches():
        extent = extent or [(2 * column.min(), 2 * column.max()) for column in block.T[:2]]
        counts = counts + np.histogram2d(*block.T[:2], 400, extent)[0]
    figure = Figure()
    figure.subplots().imshow(np.log1p(counts))
    figure.savefig(out)
