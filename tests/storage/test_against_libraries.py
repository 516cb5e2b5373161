"""Whatever a writer's options, our matrix is what the format's own library reads back."""

import ctypes
import io
import os
import subprocess
import sys

import fsspec
import h5py
import hdf5plugin
import netCDF4
import numcodecs
import numpy as np
import pytest
import zarr
from format_kit import assert_reads, counts, labels, read
from support import write_h5
from zarr import codecs

from streampca import InputError, open_source
from streampca.storage.containers.hdf5 import node_of, open_hdf5
from streampca.storage.locations import Location

pytestmark = pytest.mark.filterwarnings("ignore")
SEEDS = range(int(os.environ.get("STREAMPCA_SEEDS", "60")))
HDF5_FILTERS = [
    {},
    {"shuffle": True},
    {"fletcher32": True},
    {"compression": "gzip"},
    {"compression": "gzip", "shuffle": True, "fletcher32": True},
    {"compression": "lzf"},
    *(hdf5plugin.Blosc(name) for name in ("blosclz", "lz4hc", "snappy", "zlib", "zstd")),
    {**hdf5plugin.Zstd(), "shuffle": True},
    hdf5plugin.LZ4(),
    hdf5plugin.Bitshuffle(),
    hdf5plugin.BZip2(),
]


class Draw:
    """An array, its chunks, and the boxes of it that get written."""

    def __init__(self, seed, types=("u1", "i2", "i8", "f4", "f8")):
        self.random = np.random.default_rng(seed)
        self.shape = tuple(self.random.integers(4, 14, self.pick(2, 2, 3)).tolist())
        self.chunks = tuple(int(self.random.integers(size // 3, size + 1)) for size in self.shape)
        self.dtype = np.dtype(self.pick("<", ">") + self.pick(*types))
        self.values = self.random.integers(10, 100, self.shape).astype(self.dtype)
        self.boxes = self.pick([...], [self._box(), self._box()])

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def _box(self):
        ends = (sorted(self.random.choice(size + 1, 2, replace=False)) for size in self.shape)
        return tuple(slice(int(start), int(stop)) for start, stop in ends)

    def write(self, array):
        for box in self.boxes:
            array[box] = self.values[box]

    def assert_reads(self, data, expected, has_chunks=True):
        axis = int(self.random.integers(len(self.shape)))
        source = open_source(data, sample_axes=axis, unwritten="fill")
        assert_reads(source, np.moveaxis(expected, axis, 0))
        if has_chunks:
            touched = np.zeros(self.shape, bool)
            for box in self.boxes:
                touched[box] = True
            stored = {tuple(place) for place in np.argwhere(touched) // self.chunks}
            total = np.prod(-(-np.array(self.shape) // self.chunks))
            assert source.first.absent_chunks == total - len(stored)


def with_unfiltered_edges(dataset):
    """The dataset made again. h5py has no name for this option, so it is set in HDF5 itself."""
    properties, file = dataset.id.get_create_plist(), dataset.file
    assert ctypes.CDLL(h5py.h5p.__file__).H5Pset_chunk_opts(ctypes.c_int64(properties.id), 2) == 0
    kind, space = dataset.id.get_type(), dataset.id.get_space()
    del file["X"]
    return h5py.Dataset(h5py.h5d.create(file.id, b"X", kind, space, properties))


@pytest.mark.parametrize("seed", SEEDS)
def test_hdf5(seed):
    draw = Draw(seed)
    options = {"chunks": draw.chunks, "fillvalue": draw.pick(None, 7), **draw.pick(*HDF5_FILTERS)}
    options["maxshape"] = tuple(draw.pick(size, size + 9, None) for size in draw.shape)
    options["fill_time"] = draw.pick(None, None, "never")
    libver, user_block = draw.pick("earliest", "v108", "v110", "latest"), draw.pick(0, 0, 1024)
    with h5py.File("x.h5", "w", libver=(libver, "latest"), userblock_size=user_block) as file:
        dataset = file.create_dataset("X", draw.shape, draw.dtype, **options)
        plain_edges = draw.pick(True, False, False) and sys.platform != "win32"
        draw.write(with_unfiltered_edges(dataset) if plain_edges else dataset)
    with h5py.File("x.h5") as file:
        expected = file["X"][...]
    draw.assert_reads("x.h5", expected)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("rows", [128, 256])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_dataset_that_grows_by_columns(libver, rows, compression):
    X, options = counts(256, 300), {"maxshape": (256, None), "compression": compression}
    X[rows:] = 0
    with h5py.File("x.h5", "w", libver=libver) as file:
        file.create_dataset("X", X.shape, "f4", chunks=(64, 100), **options)[:rows] = X[:rows]
    source = open_source("x.h5", unwritten="fill")
    assert_reads(source, X)
    assert source.first.absent_chunks == (256 - rows) // 64 * 3


def zarr_options(draw):
    if draw.pick(True, False):
        compressor = draw.pick(None, *({"id": name} for name in ("zlib", "gzip", "blosc", "bz2")))
        return {
            "zarr_format": 2,
            "order": draw.pick("C", "F"),
            "compressors": compressor,
            "filters": draw.pick(None, None, [numcodecs.Shuffle(1)]),
            "chunk_key_encoding": {"name": "v2", "separator": draw.pick(".", "/")},
        }
    zipping = draw.pick(codecs.ZstdCodec(checksum=True), codecs.GzipCodec(), codecs.BloscCodec())
    transpose = codecs.TransposeCodec(order=draw.random.permutation(len(draw.shape)).tolist())
    shape = tuple(size * draw.pick(1, 2) for size in draw.chunks)
    return {
        "compressors": draw.pick(None, zipping, [zipping, codecs.Crc32cCodec()]),
        "filters": draw.pick([], [transpose]),
        "serializer": codecs.BytesCodec(endian=draw.pick("big", "little")),
        "shards": draw.pick(None, {"shape": shape, "index_location": draw.pick("start", "end")}),
        "chunk_key_encoding": {
            "name": draw.pick("default", "v2"),
            "separator": draw.pick(".", "/"),
        },
    }


@pytest.mark.parametrize("seed", SEEDS)
def test_zarr(seed, tmp_path):
    draw = Draw(seed)
    path = draw.pick("x.zarr", "x.zarr", f"memory://{tmp_path.name}/x.zarr")
    options = {"chunks": draw.chunks, "fill_value": draw.pick(0, 7), **zarr_options(draw)}
    draw.write(zarr.create_array(path, shape=draw.shape, dtype=draw.dtype, **options))
    draw.assert_reads(path, zarr.open_array(path, mode="r")[...])


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_npy(seed):
    draw = Draw(seed, ("?", "u1", "i2", "f2", "f8"))
    with open("x.npy", "wb") as file:
        values = np.asarray(draw.values, order=draw.pick("C", "F"))
        np.lib.format.write_array(file, values, (draw.pick(1, 2, 3), 0))
    draw.assert_reads("x.npy", np.load("x.npy"), has_chunks=False)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_netcdf3_whole_and_cut(seed):
    draw = Draw(seed, ("i2", "i4", "f4", "f8"))
    form = draw.pick("NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA")
    dims = ("a", "b", "c")[: len(draw.shape)]
    with netCDF4.Dataset("x.nc", "w", format=form) as file:
        file.history = "é" * draw.pick(1, 1000)
        for dim, size in zip(dims, (draw.pick(None, draw.shape[0]), *draw.shape[1:]), strict=True):
            file.createDimension(dim, size)
        if draw.pick(True, False):
            file.createVariable("flag", "i1", dims[:1])[:] = np.ones(draw.shape[0])
        draw.write(file.createVariable("X", draw.dtype.str[1:], dims))
        file.history = "Shorter, which leaves room at the end of the header."
    with netCDF4.Dataset("x.nc") as file:
        expected = file["X"][...].astype(float).filled(np.nan)
    draw.assert_reads("x.nc", expected, has_chunks=False)
    os.truncate("x.nc", os.path.getsize("x.nc") - 4)
    with pytest.raises(InputError, match="truncated"):
        open_source("x.nc")


@pytest.mark.parametrize("records", [0, 7, 10])
def test_a_netcdf4_variable_with_fewer_records_than_its_dimension(records):
    with netCDF4.Dataset("x.nc", "w") as file:
        file.createDimension("x", 12)
        file.createDimension("time", None)
        file.createVariable("time", "i4", ["time"])[:] = np.arange(10)
        file.createVariable("X", "f4", ["x", "time"])[:, :records] = counts(records).T
    with netCDF4.Dataset("x.nc") as file:
        assert file["X"].shape == (12, 10)
    assert_reads("x.nc", np.vstack([counts(records), np.full((10 - records, 12), np.nan)]))
    assert labels("x.nc")["time"] == list(range(10))


SWMR_WRITER = """
import h5py, numpy, sys
with h5py.File("x.h5", "w", libver="latest") as file:
    dataset = file.create_dataset("X", data=numpy.load("x.npy"), maxshape=(None, 12), compression=1)
    file.swmr_mode = True
    dataset.flush()
    print(flush=True)
    sys.stdin.read()
"""


def test_a_file_with_a_single_writer_and_many_readers():
    np.save("x.npy", counts())
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SWMR_WRITER], **pipes) as writer:
        writer.stdout.readline()
        assert_reads("x.h5", counts())
    with h5py.File("x.h5", "r+", libver="latest") as file:
        file.swmr_mode = True
        assert_reads("x.h5", counts())


def write_virtual(source, part=..., rows=40):
    layout = h5py.VirtualLayout((rows, 12), "f4")
    layout[:40] = h5py.VirtualSource(source, "X", (40, 12))[part]
    with h5py.File("virtual.h5", "a") as file:
        file.create_virtual_dataset("V", layout)
    return "virtual.h5"


@pytest.mark.parametrize("part", [..., np.s_[0:40, 0:12]])
def test_a_virtual_source_that_is_shorter_than_its_mapping(part):
    path = write_virtual(write_h5("x.h5", counts(30), maxshape=(None, 12)), part)
    with pytest.raises(InputError, match="shorter than its mapping"):
        open_source(path)


def test_virtual_rows_with_nothing_behind_them():
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("X", (40, 12), "f4", chunks=(10, 12))[:30] = counts(30)
    with pytest.raises(InputError, match="rows 30 to 49"):
        open_source(path := write_virtual("x.h5", rows=50))
    expected = np.vstack([counts(30), np.full((20, 12), np.nan)])
    assert_reads(open_source(path, unwritten="skip"), expected)


def test_a_growing_virtual_source_that_lags_behind_the_others():
    layout = h5py.VirtualLayout((40, 12), "f4", maxshape=(None, 12))
    for part, rows in enumerate((20, 18)):
        path = write_h5(f"{part}.h5", counts()[part::2][:rows], maxshape=(None, 12))
        source = h5py.VirtualSource(path, "X", (rows, 12), maxshape=(None, 12))
        layout[part : h5py.h5s.UNLIMITED : 2] = source[0 : h5py.h5s.UNLIMITED]
    with h5py.File("x.h5", "w") as file:
        file.create_virtual_dataset("X", layout)
    with pytest.raises(InputError, match="rows 37 to 37, so"):
        open_source("x.h5")


def uploaded(folder):
    fsspec.filesystem("memory").put(str(folder), f"/{folder.name}", recursive=True)
    return f"memory://{folder.name}"


def test_links_and_virtual_datasets_at_a_url(tmp_path):
    write_virtual(write_h5("x.h5", counts(), compression=1))
    with h5py.File("links.h5", "w") as file:
        file["entry/linked"] = h5py.ExternalLink("x.h5", "/X")
        file["entry/soft"] = h5py.SoftLink("/entry/linked")
        file["entry/lost"] = h5py.ExternalLink("gone.h5", "/X")
        file["entry/circle"] = h5py.SoftLink("/entry/circle")
    url = uploaded(tmp_path)
    for path in ("links.h5", f"{url}/links.h5"):
        for key in ("entry/linked", "entry/soft"):
            assert_reads(open_source(path, key=key), counts())
        assert open_source(path, key=key).first.origin.companions[0].endswith("/x.h5")
        with open_hdf5(Location.of(path)) as root:
            assert sorted(root["entry"].unreadable()) == ["circle", "lost"]
    with pytest.raises(InputError, match="other files"):
        open_source(f"{url}/virtual.h5")


def test_a_virtual_dataset_within_one_file_at_a_url(tmp_path):
    write_h5("virtual.h5", counts())
    write_virtual(".")
    assert_reads(open_source(f"{uploaded(tmp_path)}/virtual.h5", key="V"), counts())


def test_an_open_file_with_no_path():
    with h5py.File(io.BytesIO(), "w") as file:
        file.create_dataset("X", (40, 12), "f4", chunks=(10, 12))[:30] = counts(30)
        with node_of(file["X"]).reopen() as root:
            stored, out = root["X"].stored(), np.empty((30, 12), "f4")
        with stored.open() as read_box:
            read_box((slice(0, 30), slice(0, 12)), out)
    np.testing.assert_array_equal(out, counts(30))
    assert stored.written.absent == 1


def test_a_chunk_that_links_to_nothing_is_not_absent():
    zarr.create_array("x.zarr", data=counts(), chunks=(40, 6))
    os.remove("x.zarr/c/0/1")
    os.symlink("gone", "x.zarr/c/0/1")
    with pytest.raises(InputError):
        read("x.zarr")
