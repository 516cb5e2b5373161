"""Finding files, telling their formats by their content, and opening them."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

from streampca.containers.base import Node
from streampca.containers.hdf5 import open_hdf5
from streampca.containers.netcdf3 import open_netcdf3
from streampca.containers.raw import open_npy
from streampca.errors import InputError
from streampca.locations import Location, expand, retrying
from streampca.locations import reading as reading_errors
from streampca.sources.conventions import convention_of, read_tree
from streampca.sources.conventions.plain import leaves, plain_input, summary
from streampca.sources.input import Input, Origin, Reading, stamp_of

_HDF5 = b"\x89HDF\r\n\x1a\n"
_SIGNATURES = {
    _HDF5: "hdf5",
    b"\x93NUMPY": "npy",
    b"PAR1": "parquet",
    b"CDF\x01": "netcdf3",
    b"CDF\x02": "netcdf3",
    b"CDF\x05": "netcdf3",
    b"PK\x03\x04": "zip",
}
_FORMAT_NAMES = {
    "hdf5": "HDF5",
    "npy": "NumPy array",
    "parquet": "Parquet",
    "netcdf3": "NetCDF 3",
    "zarr": "Zarr",
    "zip": "zipped Zarr",
}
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
    (".npz",): ("a NumPy archive", "numpy.save('data.npy', numpy.load(IN)['arr_0'])"),
    (".pkl", ".pickle", ".joblib", ".pt"): ("a pickle", "numpy.save('data.npy', the_array)"),
    (".gz", ".bz2", ".xz", ".zst", ".tar"): ("a compressed archive", "its own tool, to unpack it"),
}


def find_files(
    patterns: Any, reading: Reading, unless_named: Location | None = None
) -> list[Location]:
    """The files that some paths, globs and URLs name. A folder of Parquet files is its files."""
    several = patterns if isinstance(patterns, list | tuple) else [patterns]
    options = reading.storage_options
    matches = [match for pattern in several for match in expand(pattern, options, unless_named)]
    return [file for match in matches for file in retrying(match, partial(_members, match))]


def _members(location: Location) -> list[Location]:
    if not location.is_folder() or _is_zarr(location):
        return [location]
    files = [
        replace(file, within=location)
        for file in location.files()
        if file.suffix in (".parquet", ".parq", ".pq")
        # Writers keep unfinished and bookkeeping files under such names.
        and not any(part[:1] in "._" for part in file.path[len(location.path) + 1 :].split("/"))
    ]
    if not files:
        raise InputError(
            f"{location}: this folder is not a Zarr store and holds no Parquet files. "
            f"To read the files in it, give a pattern such as '{location / '*.h5'}'."
        )
    return files


def _is_zarr(folder: Location) -> bool:
    if folder.is_remote and folder.suffix == ".zarr":
        return True
    return any((folder / name).exists() for name in ("zarr.json", ".zgroup", ".zarray"))


def format_of(location: Location) -> str:
    if location.is_folder():
        return "zarr"
    name = os.path.basename(location.shown).lower()
    with location.open() as file:
        start = file.read(8)
        found = next((kind for sign, kind in _SIGNATURES.items() if start.startswith(sign)), None)
        if found and not name.endswith((".xlsx", ".ods", ".npz", ".pt")):
            return found
        # HDF5's signature may follow a user block, whose size is a power of two from 512.
        size, offset = file.seek(0, os.SEEK_END), 512
        while offset < size:
            file.seek(offset)
            if file.read(8) == _HDF5:
                return "hdf5"
            offset *= 2
    raise InputError(f"{location}: {_foreign(name, size).replace('IN', repr(str(location)))}")


def _foreign(name: str, size: int) -> str:
    if not size:
        return "the file is empty. Copy or write it again."
    for suffixes, (kind, line) in _FOREIGN.items():
        if name.endswith(suffixes):
            return f"this is {kind}, which streampca does not read. Convert it with: {line}"
    return (
        "this is not HDF5, Zarr, NetCDF, Parquet or .npy. If it should be, it is damaged; "
        "if not, load it and convert it with: numpy.save('data.npy', the_array)"
    )


def tree_opener(kind: str) -> Callable[[Location], AbstractContextManager[Node]] | None:
    """How to open a format that holds a tree of arrays."""
    if kind in ("zarr", "zip"):
        from streampca.containers.zarr import open_zarr

        return partial(open_zarr, zipped=kind == "zip")
    return {"hdf5": open_hdf5, "netcdf3": open_netcdf3}.get(kind)


def arrays_in(location: Location) -> tuple[str, list[dict[str, Any]]]:
    """The name of a file's format, and the key, shape and type of each of its arrays."""
    with reading_errors(location):
        kind = format_of(location)
        if not (open_tree := tree_opener(kind)):
            return _FORMAT_NAMES[kind], []
        with open_tree(location) as root:
            arrays = [
                {"key": node.key, "shape": node.shape, "description": summary(node)}
                for node in leaves(root)
            ]
            return f"{_FORMAT_NAMES[kind]}, {convention_of(root).name}", arrays


def open_file(location: Location, reading: Reading) -> Input:
    return retrying(location, partial(_open_file, location, reading))


def _open_file(location: Location, reading: Reading) -> Input:
    # Stamped first, so that a change from here on cannot go unseen.
    stamp, kind = location.stamp(), format_of(location)
    flushed = False
    if open_tree := tree_opener(kind):
        with open_tree(location) as root:
            opened, key = read_tree(root, reading)
            flushed = root.is_being_written  # Opening it has then changed its stamp.
    elif kind == "parquet":
        from streampca.sources.tables.parquet import open_parquet

        opened, key = open_parquet(location, reading)
    else:
        opened, key = plain_input(str(location), open_npy(location), reading), ""
    companions = tuple(dict.fromkeys(opened.matrix.companions))
    if companions or flushed:
        stamp = stamp_of(location, companions)
    return replace(opened, origin=Origin(location, key, stamp, companions, reading.key is None))
