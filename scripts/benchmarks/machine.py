"""What this machine can do at best."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

import numpy as np
from dask.system import CPU_COUNT
from threadpoolctl import threadpool_info

from benchmarks.measure import best_seconds

_PACKAGES = ("numpy", "scikit-learn", "scikit-learn-intelex", "scanpy", "dask-ml", "xeofs", "dask")


def describe():
    versions = {one.name.replace("_", "-"): one.version for one in distributions()}
    kernels = {pool.get("architecture") for pool in threadpool_info()} - {None}
    return (
        f"{CPU_COUNT} cores, BLAS kernel {', '.join(kernels)}, "
        f"sgemm {sgemm_rate() / 1e9:.0f} GFLOP/s; Python {platform.python_version()}, "
        + ", ".join(f"{name} {versions[name]}" for name in _PACKAGES if name in versions)
    )


@cache
def sgemm_rate():
    matrix, out = np.ones((2, 3072, 3072), np.float32)
    return 2 * 3072**3 / best_seconds(lambda: np.matmul(matrix, matrix, out=out), 5)


def read_seconds(path):
    """To read a cached input on every core, and to inflate it with the fastest library."""
    path = Path(path)
    if path.suffix == ".zarr":
        from numcodecs import Zstd

        jobs, size = [(file, 0, file.stat().st_size) for file in path.glob("c/*/*")], None
        inflate = Zstd().decode
    elif "gzip" in path.name:
        import deflate
        import h5py

        with h5py.File(path) as file:
            jobs, size = [], int(np.prod(file["X"].chunks)) * 4
            file["X"].id.chunk_iter(
                lambda chunk: jobs.append((path, chunk.byte_offset, chunk.size))
            )
        inflate = lambda data: deflate.zlib_decompress(data, size)  # noqa: E731
    else:
        jobs, inflate = [(path, at, 2**19) for at in range(0, os.path.getsize(path), 2**19)], len

    def read(share):
        buffer = memoryview(bytearray(max(job[2] for job in jobs)))
        for name, offset, length in jobs[share::CPU_COUNT]:
            with open(name, "rb", 0) as file:
                file.seek(offset)
                inflate(buffer[: file.readinto(buffer[:length])])

    with ThreadPoolExecutor(CPU_COUNT) as pool:
        return best_seconds(lambda: list(pool.map(read, range(CPU_COUNT))), 3)
