"""Damaged, hostile and foreign files each get a short message that names them."""

import json
import os
import pickle
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import anndata
import h5py
import hdf5plugin
import numcodecs
import numpy as np
import pandas as pd
import pytest
import zarr
from format_kit import assert_reads, cells, counts, field, save_cells, table, write_zarr
from scipy import sparse
from support import make_data, write_h5
from zarr.codecs import Crc32cCodec

from streampca import StreamingPCA

pytestmark = pytest.mark.filterwarnings("ignore")
X = make_data(200, 12, dtype="f4")


@pytest.fixture
def refused(cli):
    def check(path, cause, *options, status=2):
        message = cli.error("fit", path, "-o", "model.h5", "-k", 2, *options, status=status)
        error = message[message.index("Error:") :]
        assert path in error
        assert cause in error
        assert len(error) < 500
        assert not os.path.exists("model.h5")
        return error

    return check


def cut(path, count):
    os.truncate(path, os.path.getsize(path) - count)


def flip(path, offset):
    data = bytearray(Path(path).read_bytes())
    data[offset] ^= 0xFF
    Path(path).write_bytes(data)


WRITERS = {
    "x.h5": lambda path: write_h5(path, X),
    "x.npy": lambda path: np.save(path, X),
    "x.nc": field(X).to_netcdf,
    "classic.nc": lambda path: field(X).to_netcdf(path, format="NETCDF3_CLASSIC"),
    "records.nc": lambda path: field(X).to_netcdf(
        path, format="NETCDF3_64BIT", unlimited_dims=["time"]
    ),
    "x.parquet": table(X).to_parquet,
    "x.zip": lambda path: write_zarr(zarr.storage.ZipStore(path, mode="w"), X).close(),
}


@pytest.mark.parametrize("path", WRITERS)
def test_truncated_files(path, refused):
    WRITERS[path](path)
    assert_reads(path, X)
    for count in (4, 5000):
        cut(path, count)
        refused(path, "truncated", status=1)
    os.truncate(path, 0)
    refused(path, "empty", status=1)


@pytest.mark.parametrize(
    "filters",
    [{"compression": "gzip"}, {"fletcher32": True}, {"compression": "lzf", "fletcher32": True}],
)
def test_a_damaged_hdf5_chunk(filters, refused):
    with h5py.File(write_h5("x.h5", X, chunks=(50, 12), **filters)) as file:
        offset = file["X"].id.get_chunk_info(2).byte_offset
    flip("x.h5", offset + 100)
    refused("x.h5", "damaged")


@pytest.mark.parametrize("others", [{}, {"scaleoffset": 2}, {"shuffle": True}])
def test_an_hdf5_chunk_that_is_cut_short(others, refused):
    write_h5("x.h5", X, chunks=(50, 12), compression="gzip", **others)
    with h5py.File("x.h5", "r+") as file:
        file["X"].id.write_direct_chunk((50, 0), file["X"].id.read_direct_chunk((50, 0))[1][:99])
    refused("x.h5", "damaged")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compressors": None},
        {"shards": (50, 12)},
        {"zarr_format": 2, "compressors": {"id": "blosc"}},
        {"zarr_format": 2, "compressors": {"id": "blosc"}, "filters": [numcodecs.Shuffle(4)]},
    ],
)
def test_a_truncated_zarr_chunk(options, refused):
    write_zarr("x.zarr", X, chunks=(25, 12), **options)
    chunk = "x.zarr/1.0" if "zarr_format" in options else "x.zarr/c/1/0"
    for size in (os.path.getsize(chunk) - 9, 3, 0):
        os.truncate(chunk, size)
        refused("x.zarr", "damaged")


def test_failed_checksums(refused):
    write_zarr("x.zarr", X, compressors=Crc32cCodec())
    table(X).to_parquet("x.parquet", write_page_checksum=True, compression=None)
    flip("x.zarr/c/0/0", 100)
    flip("x.parquet", 100)
    refused("x.zarr", "checksum")
    refused("x.parquet", "checksum")


def test_a_missing_filter_or_codec(refused):
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("X", X.shape, "f4", compression=399, allow_unknown_filter=True)
    refused("x.h5", "filter 399")
    zarr.create_group("x.zarr", zarr_format=2).create_array("X", data=X)
    edit_json("x.zarr/X/.zarray", compressor={"id": "unheard_of"})
    refused("x.zarr", "unheard_of")


def write_virtual(path, source, shape):
    layout = h5py.VirtualLayout(shape, "f4")
    layout[...] = h5py.VirtualSource(source, "X", shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("X", layout)
    return path


def test_lost_sources(refused):
    refused(write_virtual("virtual.h5", "gone.h5", X.shape), "gone.h5:X is gone")
    write_virtual("other.h5", "loop.h5", X.shape)
    refused(write_virtual("loop.h5", "other.h5", X.shape), "its own source")
    write_h5("external.h5", X, external=[("x.bin", 0, h5py.h5f.UNLIMITED)])
    cut("x.bin", 8)
    refused("external.h5", "x.bin is gone or truncated")


@pytest.mark.parametrize("form", [sparse.csr_matrix, sparse.csc_matrix])
@pytest.mark.parametrize("member", ["indices", "indptr"])
@pytest.mark.parametrize("value", [-1, 10**9])
def test_a_broken_sparse_index(form, member, value, refused):
    with h5py.File(save_cells(cells(form(counts())), "x.h5ad"), "r+") as file:
        file["X"][member][3] = value
    refused("x.h5ad", "sparse")


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (np.ones(5), "two or more dimensions"),
        (np.float64(1), "two or more dimensions"),
        (np.ones((5, 0)), "0 columns"),
        (np.ones((5, 3), complex), "complex"),
        (np.full((5, 3), b"a"), "text"),
        (np.zeros((5, 3), "f4,i4"), "records"),
    ],
)
def test_arrays_that_are_no_matrix(values, cause, refused):
    np.save("x.npy", values)
    refused("x.npy", cause)
    refused(write_h5("x.h5", values), cause, "--key", "X")


def test_paths_that_give_nothing(refused):
    refused("absent.h5", "no such file", status=1)
    refused("absent/*.h5", "no file matches", status=1)
    os.mkdir("folder")
    refused("folder", "give a pattern", status=1)


@pytest.mark.parametrize(("name", "write"), [("My Data.CSV", "to_csv"), ("x.json", "to_json")])
def test_a_foreign_file_gets_a_line_that_brings_it_in(name, write, refused):
    getattr(table(counts()), write)(name, index=write == "to_json")
    exec(refused(name, "does not read").partition("with: ")[2], {"pandas": pd})
    assert_reads("data.parquet", counts())


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def make_pickled(array):
    edit_json(f"{array}/.zarray", compressor={"id": "pickle"})
    for chunk in Path(array).glob("0*"):
        chunk.write_bytes(pickle.dumps(Payload()))


def test_no_file_runs_code(refused):
    np.save("x.npy", np.array([[Payload()]]), allow_pickle=True)
    refused("x.npy", "objects")
    make_pickled(write_zarr("x.zarr", X, zarr_format=2))
    refused("x.zarr", "pickle")
    table(X).to_hdf("x.h5", key="frame", format="table")
    with h5py.File("x.h5", "r+") as file:
        for name in ("non_index_axes", "levels", "info"):
            file["frame"].attrs[name] = np.bytes_(pickle.dumps(Payload(), 0))
    assert_reads("x.h5", X)
    assert not os.path.exists("ran")


def test_copying_obs_runs_no_code(cli):
    data = cells(X)
    data.obs["age"] = np.arange(len(X))
    anndata.io.write_elem(zarr.create_group("x.zarr", zarr_format=2), "/", data)
    make_pickled("x.zarr/obs/age")
    StreamingPCA(2).fit("x.zarr").save("model.h5")
    assert "pickle" in cli.error("transform", "model.h5", "x.zarr", "-o", "scores.h5ad")
    assert not os.path.exists("ran")


@pytest.mark.parametrize("version", [2, 3])
def test_names_that_claim_to_be_many_more(version, refused):
    anndata.io.write_elem(root := zarr.create_group("x.zarr", zarr_format=version), "/", cells(X))
    options = {"shape": (12,), "dtype": str, "compressors": None, "overwrite": True}
    root.create_array("var/_index", **options)[:] = list("abcdefghijkl")
    flip("x.zarr/var/_index/" + ("0" if version == 2 else "c/0"), 2)
    refused("x.zarr", "far larger")


def zlib_bomb(size):
    """Each flushed block stands alone, so one can be repeated."""
    packer = zlib.compressobj(9)
    first, block = (packer.compress(bytes(2**20)) + packer.flush(zlib.Z_FULL_FLUSH) for _ in "12")
    return first + block * (size // 2**20)


def zstd_bomb(size):
    """A frame that does not declare its size, of blocks that each repeat one byte."""
    block = (2**17 << 3 | 2).to_bytes(3, "little") + b"\0"
    return bytes.fromhex("28b52ffd0058") + block * (size // 2**17) + bytes.fromhex("010000")


def write_bombs():
    """The names of small files that would each take gigabytes."""
    deflated, zstd, shape = zlib_bomb(2 * 10**9), zstd_bomb(2 * 10**9), (1000, 500)
    header = (2 * 10**9).to_bytes(8, "big") + bytes(40)
    hdf5 = {
        "gzip.h5": ({"compression": "gzip"}, deflated),
        "scaled.h5": ({"compression": "gzip", "scaleoffset": 2}, deflated),
        "zstd.h5": (hdf5plugin.Zstd(), zstd),
        "lz4.h5": (hdf5plugin.LZ4(), header),
    }
    for path, (filters, bomb) in hdf5.items():
        with h5py.File(path, "w") as file:
            dataset = file.create_dataset("X", shape, "f4", chunks=shape, **filters)
            dataset.id.write_direct_chunk((0, 0), bomb)
    write_virtual("virtual.h5", "gzip.h5", shape)
    stores = {
        "zstd.zarr": ({}, "c/0/0", zstd),
        "checked.zarr": ({"compressors": [Crc32cCodec(), zarr.codecs.ZstdCodec()]}, "c/0/0", zstd),
        "delta.zarr": ({"zarr_format": 2, "filters": [numcodecs.Delta("f4")]}, "0.0", zstd),
        "filter.zarr": ({"zarr_format": 2, "filters": [numcodecs.Zlib()]}, "0.0", zstd),
    }
    for path, (options, chunk, bomb) in stores.items():
        Path(write_zarr(path, X, **options), chunk).write_bytes(bomb)
    shapes = {"wide": (9, 10**12), "billion": (9, 10**9), "tall": (10**15, 9)}
    for name, declared in shapes.items():
        with h5py.File(f"{name}.h5", "w") as file:
            file.create_dataset("X", declared, "f4", chunks=(1, 9))
    zarr.create_array("chunks.zarr", shape=(9, 9), dtype="f4", chunks=(10**6, 10**6))
    for path in ("names.h5ad", "inflating.h5ad"):
        with h5py.File(save_cells(cells(X), path), "r+") as file:
            del file["var/_index"]
            size = 10**9 if path == "names.h5ad" else 12
            chunking = {"chunks": (10**4,), "maxshape": (None,), "compression": 1}
            names = file.create_dataset("var/_index", (size,), "S9", **chunking)
            names.id.write_direct_chunk((0,), deflated)
    with zipfile.ZipFile("chunk.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write("zstd.zarr/zarr.json", "zarr.json")
        archive.writestr("c/0/0", bytes(10**7))
    return sorted(os.listdir())


UNDER_A_CAP = """
import resource, sys
from streampca.cli import run
resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))
for path in sys.argv[1:]:
    print(path, run(f"fit {path} -o model-{path}.h5 -k 2 --memory 1GB --workers 1".split()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
def test_small_files_that_declare_or_inflate_to_gigabytes():
    paths = write_bombs()
    command = [sys.executable, "-c", UNDER_A_CAP, *paths]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert done.stdout.splitlines() == [f"{path} 2" for path in paths], done.stderr
    errors = [line for line in done.stderr.splitlines() if line.startswith("Error")]
    for path, error in zip(paths, errors, strict=True):
        assert path in error
        assert any(cause in error for cause in ("declare", "inflate", "budget", "too small")), error
