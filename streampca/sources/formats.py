"""The table of formats: how each is recognised, and how it is opened."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import IO

from streampca.errors import InputError
from streampca.sources.conventions.plain import plain_input
from streampca.sources.input import Input, Reading
from streampca.storage.containers.base import Node
from streampca.storage.containers.hdf5 import open_hdf5
from streampca.storage.containers.netcdf3 import open_netcdf3
from streampca.storage.containers.raw import open_npy
from streampca.storage.locations import Location

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# Enough for every signature.
_START_BYTES = 16


@dataclass(frozen=True)
class Specimen:
    """What a format is recognised by. A folder has no file, and so no bytes."""

    location: Location
    file: IO[bytes] | None = None
    start: bytes = b""


@dataclass(frozen=True)
class Format:
    """A format has `open_tree` if it holds a tree of arrays, and else `open`."""

    name: str
    sniff: Callable[[Specimen], bool]
    #: The usual ones. They only spare a look at each file of a folder: the content decides.
    suffixes: tuple[str, ...]
    #: Gives the input, and the key that was read.
    open: Callable[[Location, Reading], tuple[Input, str]] | None = None
    open_tree: Callable[[Location], AbstractContextManager[Node]] | None = None
    #: Whether a folder of such files is one table.
    comes_in_folders: bool = False


def _starts_with(*signatures: bytes) -> Callable[[Specimen], bool]:
    return lambda specimen: specimen.start.startswith(signatures)


def _is_zarr(specimen: Specimen) -> bool:
    return specimen.file is None and specimen.location.is_zarr()


def _is_zipped_zarr(specimen: Specimen) -> bool:
    is_zip = specimen.start.startswith(b"PK\x03\x04")
    return is_zip and specimen.location.suffix not in (".xlsx", ".ods", ".npz", ".pt")


def _is_hdf5(specimen: Specimen) -> bool:
    if (file := specimen.file) is None or specimen.start.startswith(_HDF5_SIGNATURE):
        return file is not None
    # The signature may follow a user block, whose size is a power of two from 512.
    size, offset = file.seek(0, os.SEEK_END), 512
    while offset < size:
        file.seek(offset)
        if file.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE:
            return True
        offset *= 2
    return False


def _open_npy(location: Location, reading: Reading) -> tuple[Input, str]:
    return plain_input(str(location), open_npy(location), reading), ""


def _open_parquet(location: Location, reading: Reading) -> tuple[Input, str]:
    from streampca.sources.tables.parquet import open_parquet

    return open_parquet(location, reading)


def _open_zarr(location: Location, zipped: bool = False) -> AbstractContextManager[Node]:
    from streampca.storage.containers.zarr import open_zarr

    return open_zarr(location, zipped)


HDF5 = Format(
    "HDF5",
    _is_hdf5,
    (".h5", ".hdf5", ".h5ad", ".h5mu", ".loom", ".nc", ".nc4", ".nxs", ".hspy"),
    open_tree=open_hdf5,
)
#: The first that recognises a file reads it. HDF5 is last, since it has to search the file.
FORMATS = (
    Format("NumPy array", _starts_with(b"\x93NUMPY"), (".npy",), _open_npy),
    Format(
        "Parquet",
        _starts_with(b"PAR1"),
        (".parquet", ".parq", ".pq"),
        _open_parquet,
        comes_in_folders=True,
    ),
    Format(
        "NetCDF 3",
        _starts_with(b"CDF\x01", b"CDF\x02", b"CDF\x05"),
        (".nc", ".cdf"),
        open_tree=open_netcdf3,
    ),
    Format("Zarr", _is_zarr, (".zarr",), open_tree=_open_zarr),
    Format("zipped Zarr", _is_zipped_zarr, (), open_tree=partial(_open_zarr, zipped=True)),
    HDF5,
)

_NOT_READ = "this is {}, which streampca does not read. Convert it with: {}"
_TO_PARQUET = "pandas.{}.to_parquet('data.parquet')"
# What other files are, and the line that brings each in. IN stands for the file.
_FOREIGN = {
    (".csv", ".txt", ".csv.gz"): ("a text table", _TO_PARQUET.format("read_csv(IN)")),
    (".tsv", ".tsv.gz"): ("a text table", _TO_PARQUET.format("read_table(IN)")),
    (".xlsx", ".xls", ".ods"): ("a spreadsheet", _TO_PARQUET.format("read_excel(IN)")),
    (".json",): ("JSON", _TO_PARQUET.format("read_json(IN)")),
    (".jsonl", ".ndjson"): ("JSON lines", _TO_PARQUET.format("read_json(IN, lines=True)")),
    (".feather", ".arrow"): ("an Arrow file", _TO_PARQUET.format("read_feather(IN)")),
    (".mat",): ("a MATLAB file from before 7.3", "save('data.mat', 'X', '-v7.3') in MATLAB"),
    (".mtx", ".mtx.gz"): ("Matrix Market", "anndata.io.read_mtx(IN).write_h5ad('data.h5ad')"),
    (".grib", ".grb", ".grib2"): ("GRIB", "xarray.open_dataset(IN).to_netcdf('data.nc')"),
    (".tif", ".tiff"): ("a TIFF image", "numpy.save('data.npy', tifffile.imread(IN))"),
    (".hdf", ".h4"): ("HDF4", "h4toh5 IN data.h5"),
    (".rds", ".rdata", ".rda"): ("an R file", "arrow::write_parquet(frame, 'data.parquet') in R"),
    (".pkl", ".pickle", ".joblib", ".pt"): ("a pickle", "numpy.save('data.npy', the_array)"),
    (".gz", ".bz2", ".xz", ".zst", ".tar"): ("a compressed archive", "its own tool, to unpack it"),
}


def sniffed(location: Location) -> Format | None:
    """The format that a file's or a folder's content shows."""
    if location.is_folder():
        return _first_to_recognise(Specimen(location))
    with location.open() as file:
        return _first_to_recognise(Specimen(location, file, file.read(_START_BYTES)))


def _first_to_recognise(specimen: Specimen) -> Format | None:
    return next((kind for kind in FORMATS if kind.sniff(specimen)), None)


def suggested_by(suffix: str) -> Format | None:
    return next((kind for kind in FORMATS if suffix in kind.suffixes), None)


def format_of(location: Location) -> Format:
    if kind := sniffed(location):
        return kind
    raise InputError(f"{location}: {_why_unread(location)}")


def _why_unread(location: Location) -> str:
    if location.is_folder():
        return "this folder is not a Zarr store. Give the store, or a file."
    with location.open() as file:
        if not file.read(1):
            return "the file is empty. Copy or write it again."
        if location.suffix == ".npz":
            return _NOT_READ.format("a NumPy archive", _line_for_archive(file, str(location)))
    for suffixes, (kind, line) in _FOREIGN.items():
        if location.name.lower().endswith(suffixes):
            return _NOT_READ.format(kind, line.replace("IN", repr(str(location))))
    return (
        "this is not HDF5, Zarr, NetCDF, Parquet or .npy. If it should be, it is damaged; "
        "if not, load it and convert it with: numpy.save('data.npy', the_array)"
    )


def _line_for_archive(file: IO[bytes], path: str) -> str:
    """The line that converts a sparse matrix, or else the largest array."""
    import zipfile

    members = zipfile.ZipFile(file).infolist() if zipfile.is_zipfile(file) else []
    sizes = {member.filename.removesuffix(".npy"): member.file_size for member in members}
    if {"format", "shape", "data"} <= sizes.keys():
        return f"anndata.AnnData(scipy.sparse.load_npz({path!r}).tocsr()).write_h5ad('data.h5ad')"
    largest = max(sizes, key=sizes.__getitem__, default="arr_0")
    return f"numpy.save('data.npy', numpy.load({path!r})[{largest!r}])"
