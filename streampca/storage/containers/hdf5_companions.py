"""The other files behind a linked, external or virtual dataset. HDF5 reads lost bytes as zeros."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from streampca.arrays import MIB
from streampca.errors import InputError
from streampca.storage.containers.hdf5_files import open_file
from streampca.storage.containers.hdf5_filters import Vetting, load_filters
from streampca.storage.containers.hdf5_index import fill_of, written_in
from streampca.storage.containers.hdf5_virtual import backed_rows, first_axis, outruns
from streampca.storage.containers.written import Written
from streampca.storage.locations import Location

# HDF5 decodes a virtual dataset's chunks unseen. Vetting them all would be a second pass.
_VETTED_BYTES = 32 * MIB
_DEEPEST = 16


@dataclass(frozen=True)
class Sources:
    files: tuple[str, ...] = ()
    #: In a virtual dataset, the indices of the first axis that stored values lie behind.
    written: Written | None = None


def sources_of(dataset: h5py.Dataset, location: Location, place: str) -> Sources:
    """What lies behind a dataset, which is refused if a part of that is lost."""
    is_local = bool(location.path) and not location.is_remote
    if not is_local and dataset.file.driver == "fileobj":
        mappings = dataset.virtual_sources() if dataset.is_virtual else ()
        if dataset.external or any(mapping.file_name != "." for mapping in mappings):
            raise InputError(
                f"{place}: its values are in other files, which HDF5 reaches only on a local disk. "
                "Download them all into one folder, or give the source files themselves."
            )
    finder = _Finder(place)
    files = list(finder.behind(dataset))
    if is_local and not os.path.samefile(home := dataset.file.filename, location.path):
        files.insert(0, os.path.abspath(home))
    if not dataset.is_virtual or not dataset.shape:
        return Sources(tuple(files))
    rows = np.concatenate([np.arange(0), *finder.rows])
    places = np.zeros((len(rows), dataset.ndim), np.int64)
    places[:, 0] = rows
    fill = fill_of(dataset) if finder.fill is None else finder.fill
    return Sources(tuple(files), Written.of(dataset.shape, (1, *dataset.shape[1:]), places, fill))


class _Finder:
    def __init__(self, place: str) -> None:
        self.place, self.room = place, _VETTED_BYTES
        #: What each mapping of the outermost dataset backs, and the fill of a source with gaps.
        self.rows: list[Any] = []
        self.fill: Any = None

    def behind(self, dataset: h5py.Dataset, depth: int = 0) -> Iterator[str]:
        if not (dataset.is_virtual or dataset.external):
            return
        folder = os.path.dirname(os.path.abspath(dataset.file.filename))
        yield from self._external(dataset, folder)
        if depth > _DEEPEST:
            raise InputError(f"{self.place}: the virtual dataset is its own source. Make it again.")
        length = (dataset.shape or (1,))[0]
        by_source: dict[tuple[str, str], list[Any]] = {}
        for mapping in dataset.virtual_sources() if dataset.is_virtual else ():
            by_source.setdefault((mapping.file_name, mapping.dset_name), []).append(mapping)
        for (name, key), mappings in by_source.items():
            if "%b" in name + key:  # A pattern, which HDF5 follows as far as its files exist.
                self.rows += [first_axis(one.vspace, length) for one in mappings if not depth]
                continue
            path = None if name == "." else os.path.abspath(_find_source(name, folder))
            with self._source(dataset, path, key.replace("%%", "%")) as source:
                self._check(source, mappings, f"{name}:{key}")
                if not depth:
                    self._note_rows(source, mappings, length)
                if path:
                    yield os.path.abspath(source.file.filename)  # A link may have led further.
                    yield path
                yield from self.behind(source, depth + 1)

    def _check(self, source: h5py.Dataset, mappings: list[Any], name: str) -> None:
        if any(outruns(mapping, source) for mapping in mappings):
            raise InputError(
                f"{self.place}: the virtual dataset's source {name} has the shape {source.shape}, "
                "which is shorter than its mapping. Finish writing it, or give the source files."
            )
        self._vet(source)

    def _note_rows(self, source: h5py.Dataset, mappings: list[Any], length: int) -> None:
        written = written_in(source)
        for mapping in mappings:
            rows, fill = backed_rows(mapping, length, source, written)
            self.rows.append(rows)
            self.fill = self.fill if fill is None else fill

    def _external(self, dataset: h5py.Dataset, home: str) -> Iterator[str]:
        folder, left = _prefix("HDF5_EXTFILE_PREFIX", home), dataset.nbytes
        for name, offset, size in dataset.external or ():
            path, size = os.path.abspath(os.path.join(folder, name)), min(size, left)
            if not os.path.isfile(path) or os.path.getsize(path) < offset + size:
                raise InputError(
                    f"{self.place}: its external file {path} is gone or truncated. Restore it, or "
                    "name its folder in HDF5_EXTFILE_PREFIX."
                )
            yield path
            if not (left := left - size):
                return

    @contextmanager
    def _source(self, virtual: h5py.Dataset, path: str | None, key: str) -> Iterator[h5py.Dataset]:
        if path is None or os.path.exists(path):
            with open_file(Location.of(path)) if path else nullcontext(virtual.file) as file:
                if isinstance(dataset := file.get(key), h5py.Dataset):
                    yield dataset
                    return
        raise InputError(
            f"{self.place}: the virtual dataset's source {path or '.'}:{key} is gone. Restore it."
        )

    def _vet(self, dataset: h5py.Dataset) -> None:
        if load_filters(dataset, self.place) and dataset.id.get_storage_size() <= self.room:
            self.room -= dataset.id.get_storage_size()
            Vetting(dataset).everything()


def _prefix(variable: str, home: str) -> str:
    return os.environ.get(variable, "").replace("${ORIGIN}", home)


def _find_source(name: str, home: str) -> str:
    """Look where HDF5 looks for the source of a virtual dataset."""
    name = name.replace("%%", "%")
    folders = (*_prefix("HDF5_VDS_PREFIX", home).split(os.pathsep), home, "")
    relative = os.path.basename(name) if os.path.isabs(name) else name
    places = [os.path.join(folder, relative) for folder in folders]
    return next(filter(os.path.exists, [os.path.join(home, name), *places]), name)
