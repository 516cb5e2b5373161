"""The ways in which the sweep stores its data, the awkward ones among them."""

import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain

import h5py
import numpy as np

from benchmarks.contenders import batches
from benchmarks.data import Sparse, write

_SLOW_S3 = """
import logging, time
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
logging.disable(logging.INFO)
app = DomainDispatcherApplication(create_backend_app)
delayed = lambda *request: time.sleep(0.02) or app(*request)
server = make_server("127.0.0.1", 0, delayed, threaded=True)
print(server.port, flush=True)
server.serve_forever()
"""


@dataclass(frozen=True)
class Stored:
    #: What streampca is given, and the same rows in batches of a size from the format's library.
    given: object
    batches: object


def _file(name, **options):
    def store(data, folder, random):
        settings = {
            key: value(data, random) if callable(value) else value for key, value in options.items()
        }
        path = write(data, folder / name, **settings)
        return Stored(path, lambda rows: batches(path, rows))

    return store


def _any_chunks(data, random):
    columns = int(data.columns ** random.uniform(0.5, 1.3)) if data.columns > 3 else 3
    columns = min(columns, data.columns)
    return min(data.rows, max(1, int(2 ** random.uniform(14, 20)) // columns)), columns


def _in_memory(order):
    def store(data, folder, random):
        X = np.asarray(data.whole(), order=order)
        return Stored(X, lambda rows: (X[at : at + rows] for at in range(0, len(X), rows)))

    return store


def _small_files(data, folder, random):
    names = [str(folder / f"{number:04}.h5") for number in range(min(5000, data.rows))]
    for name, block in zip(names, np.array_split(data.whole(), len(names)), strict=True):
        with h5py.File(name, "w") as file:
            file["X"] = block

    def grouped(rows):
        each = max(1, rows * len(names) // data.rows)
        for at in range(0, len(names), each):
            yield np.concatenate([*chain(*(batches(name, rows) for name in names[at : at + each]))])

    return Stored(str(folder / "????.h5"), grouped)


def _sparse(by_column):
    def store(data, folder, random):
        counts = Sparse(data.rows, data.columns, random.uniform(0.01, 0.12), data.seed)
        return _file("x.h5ad", by_column=by_column)(counts, folder, random)

    return store


def _on_s3(name, **options):
    def store(data, folder, random):
        import s3fs
        import zarr

        local, files = _file(name, **options)(data, folder, random).given, s3fs.S3FileSystem()
        files.put(local, url := f"s3://sweep/{data.seed}/{name}", recursive=True)

        def remote_batches(rows):
            array = (
                zarr.open_array(url, mode="r")
                if name.endswith(".zarr")
                else h5py.File(files.open(url))["X"]
            )
            step = max(1, rows // (chunk := (array.chunks or [1])[0])) * chunk
            return (array[at : at + step] for at in range(0, data.rows, step))

        return Stored(url, remote_batches)

    return store


@contextmanager
def slow_s3():
    """An S3 server on loopback that waits 20 ms before each answer."""
    import s3fs

    with subprocess.Popen(
        [sys.executable, "-c", _SLOW_S3], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            os.environ.update(
                AWS_ENDPOINT_URL=f"http://127.0.0.1:{int(server.stdout.readline())}",
                AWS_ACCESS_KEY_ID="dummy",
                AWS_SECRET_ACCESS_KEY="dummy",
                AWS_EC2_METADATA_DISABLED="true",
            )
            s3fs.S3FileSystem().mkdir("sweep")
            yield
        finally:
            server.kill()


def _band(data, random):
    return max(1, min(data.rows, 2**20 // data.columns)), data.columns


STORES = {
    "array": _in_memory("C"),
    "array, F order": _in_memory("F"),
    "HDF5": _file("x.h5"),
    "HDF5, own chunks": _file("x.h5", chunks=True),
    "HDF5, gzip": _file("x.h5", chunks=_any_chunks, compression=1, shuffle=True),
    "HDF5, LZF": _file("x.h5", chunks=_any_chunks, compression="lzf"),
    "HDF5, one-row chunks": _file("x.h5", chunks=lambda data, _: (1, data.columns)),
    "HDF5, one-column chunks": _file("x.h5", chunks=lambda data, _: (data.rows, 1)),
    "Zarr, own chunks": _file("x.zarr"),
    "Zarr 2, F order": _file("x.zarr", chunks=_any_chunks, zarr_format=2, order="F"),
    "Zarr, shards": _file(
        "x.zarr",
        chunks=lambda data, _: (256, data.columns),
        shards=lambda data, _: (4096, data.columns),
    ),
    "Zarr, one huge chunk": _file("x.zarr", chunks=lambda data, _: data.shape),
    "npy": _file("x.npy"),
    "npy, F order": _file("x.npy", fortran_order=True),
    "NetCDF 4, zlib": _file("x.nc", compression="zlib", complevel=1),
    "NetCDF 3": _file("x.nc", format="NETCDF3_64BIT_DATA"),
    "Parquet, columns": _file("x.parquet"),
    "Parquet, lists": _file("x.parquet", lists=True),
    "h5ad, CSR": _sparse(by_column=False),
    "h5ad, CSC": _sparse(by_column=True),
    "5,000 files": _small_files,
    "S3, Zarr": _on_s3("x.zarr", chunks=_band),
    "S3, HDF5": _on_s3("x.h5"),
}
