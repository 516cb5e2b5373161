"""Each tool, used as its own manual says. A fit returns its variances."""

from contextlib import contextmanager
from functools import cache

import h5py
import numpy as np


@contextmanager
def opened(path):
    """Something that gives rows when it is sliced, through the format's own library."""
    if path.endswith(".zarr"):
        import zarr

        yield zarr.open_array(path, mode="r")
    elif path.endswith(".npy"):
        yield np.load(path, "r")
    elif path.endswith(".nc"):
        import netCDF4

        with netCDF4.Dataset(path) as file:
            file.set_auto_mask(False)
            yield file["X"]
    else:
        with h5py.File(path) as file:
            if isinstance(file["X"], h5py.Group):
                import anndata

                yield anndata.io.sparse_dataset(file["X"])
            else:
                yield file["X"]


def batches(path, rows):
    if path.endswith(".parquet"):
        import pyarrow.parquet as pq

        for batch in pq.ParquetFile(path).iter_batches(rows):
            lists = batch.schema.names == ["X"]
            yield (
                batch[0].flatten().to_numpy().reshape(len(batch), -1)
                if lists
                else np.asarray(batch.to_tensor())
            )
        return
    with opened(path) as array:
        rows = _whole_chunks(array, rows)
        for start in range(0, array.shape[0], rows):
            block = array[start : start + rows]
            yield block if block.ndim == 2 else block.reshape(len(block), -1)


def _whole_chunks(array, rows):
    chunks = array.chunking() if hasattr(array, "chunking") else getattr(array, "chunks", None)
    chunk = chunks[0] if isinstance(chunks, tuple | list) else 1
    return max(1, round(rows / chunk)) * chunk


@contextmanager
def _lazy(path, rows):
    import dask.array as da

    with opened(path) as array:
        if path.endswith(".h5ad"):
            from anndata.experimental import read_elem_lazy

            yield read_elem_lazy(array.group, chunks=(rows, -1))
        else:
            yield da.from_array(array, (_whole_chunks(array, rows), -1), name=False)


def streampca(path, k):
    from streampca import StreamingPCA

    pca = StreamingPCA(k).fit(path)
    return {"variances": pca.explained_variance_, "passes": pca.summary_["passes"]}


def streampca_update(path, k):
    from streampca import StreamingPCA

    return StreamingPCA(k).update(path).explained_variance_


def in_memory(path, k):
    from sklearn.decomposition import PCA

    whole = (
        np.concatenate(list(batches(path, 2**16)))
        if path.endswith(".parquet")
        else next(batches(path, 2**40))
    )
    return PCA(k, copy=False, random_state=0).fit(whole).explained_variance_


def incremental(path, k, rows):
    from sklearn.decomposition import IncrementalPCA

    return _in_batches(IncrementalPCA(k), batches(path, rows))


def sklearnex(path, k, rows):
    from sklearnex.preview.decomposition import IncrementalPCA

    return _in_batches(IncrementalPCA(k), batches(path, rows))


def _in_batches(pca, blocks):
    for block in blocks:
        pca.partial_fit(block)
    return pca.explained_variance_


def dask_ml(path, k, rows):
    from dask_ml.decomposition import PCA

    with _lazy(path, rows) as array:
        solver = "full" if array.shape[0] > 100 * array.shape[1] else "randomized"
        return PCA(k, svd_solver=solver, random_state=0).fit(array).explained_variance_


def scanpy(path, k, rows):
    """The solver behind `pp.pca`, which would also spend seconds on a name for each row."""
    from scanpy.preprocessing._pca._dask import PCAEighDask

    with _lazy(path, rows) as array:
        return PCAEighDask(k).fit(array).explained_variance_


def xeofs(path, k, rows):
    import xarray as xr
    from xeofs.single import EOF

    def fit(array):
        return EOF(k, random_state=0).fit(array, "time").explained_variance().values

    if path.endswith(".nc"):
        with xr.open_dataarray(path, chunks={"time": rows}) as array:
            return fit(array)
    with _lazy(path, rows) as lazy:
        return fit(xr.DataArray(lazy, {"time": range(lazy.shape[0]), "x": range(lazy.shape[1])}))


@cache
def _fitted(kind, path, k):
    return kind(k).fit(next(batches(path, 50_000)))


def _score_error(pca, path, out):
    """The worst error in the last scores, in standard deviations."""
    with opened(path) as rows, h5py.File(out) as file:
        true = (rows[-64:].astype(float) - pca.mean_) @ pca.components_.T.astype(float)
        return {
            "error": (np.abs(file["scores"][-64:] - true) / np.sqrt(pca.explained_variance_)).max()
        }


def streampca_project(path, k):
    from streampca import StreamingPCA

    pca = _fitted(StreamingPCA, path, k)
    pca.transform_to(path, out := f"{path}.scores.h5", overwrite=True)
    return _score_error(pca, path, out)


def loop_project(path, k, rows):
    from sklearn.decomposition import PCA

    pca, start = _fitted(PCA, path, k), 0
    with opened(path) as array, h5py.File(out := f"{path}.scores.h5", "w") as file:
        scores = file.create_dataset("scores", (len(array), k), np.float32)
        for start in range(0, len(array), rows):
            scores[start : start + rows] = pca.transform(array[start : start + rows])
    return _score_error(pca, path, out)
